"""The losses from `raysft score` show the worst records, and let `where` make a store without them."""

import json
import os
import re
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import raysft
from raysft.cli.main import main
from raysft.errors import RaysftError
from raysft.inspecting.report.page import report_html
from raysft.preparing.prepare import prepare_store
from tests.support import chat, write_jsonl

WORDS = ["river", "<b>music</b>", "bread and bread", "the sea", "mountains", "zzz"]


@pytest.fixture
def prepare(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    write_jsonl(tmp_path / "a.jsonl", [chat(f"What is {number}?", word) for number, word in enumerate(WORDS)])

    def run(out, **source):
        recipe = raysft.load_recipe(sources=[{"path": "a.jsonl", **source}], model=tiny_model, out=out, max_length=64)
        return prepare_store(recipe, prefer_here=True)

    return run


def test_where_selects_by_scores_until_the_file_changes(prepare, tmp_path):
    prepare("all")
    main(["score", "all", "--ifd", "--to", "losses.parquet"])
    table = pq.read_table("losses.parquet")
    assert table.column_names == ["source", "line", "trained_tokens", "loss", "ifd"]
    bound = sorted(table["loss"].to_pylist())[3]
    keys = {"scores": "losses.parquet", "where": f"loss < {bound} and ifd > 0"}
    kept = {row["line"] for row in table.to_pylist() if row["loss"] < bound}
    assert {sample.line for sample in prepare("best", **keys).samples()} == kept and len(kept) == 3
    with (tmp_path / "a.jsonl").open("a") as file:
        file.write("\n")
    with pytest.raises(RaysftError, match=r"a\.jsonl has changed since"):
        prepare("best", **keys)
    main(["score", "all", "--to", "losses.parquet"])  # of the store, which is of the file as it was
    with pytest.raises(RaysftError, match="is not among the files that were scored"):
        prepare("best", **keys | {"where": "loss < 9"})


def test_inspect_and_the_report_shade_the_worst_records_tokens(prepare, capsys):
    store = prepare("all")
    main(["score", "all", "--to", "losses.parquet"])
    worst = max(pq.read_table("losses.parquet").to_pylist(), key=lambda row: row["loss"])
    assert capsys.readouterr().out.splitlines()[1].endswith(f"a.jsonl:{worst['line']}")
    main(["inspect", "all", "--worst", "1"])
    shown = capsys.readouterr().out
    assert f"a.jsonl:{worst['line']}  loss {worst['loss']:.2f}" in shown
    assert "".join(re.findall(r"⟦\d+: (.*?)⟧", shown)) == WORDS[worst["line"] - 1] + "<|im_end|>"
    section = report_html(store).partition('id="worst"')[2].partition("</section>")[0]
    assert section.count('<span class="surprise') == store.counts["trained_tokens"] and "<b>" not in section


@pytest.mark.parametrize("name", ["x.jsonl", "x.jsonl.gz", "x.JSONL.zst"])
def test_json_lines_have_the_rows_of_the_parquet_table_and_are_refused_as_scores_with_a_remedy(prepare, name):
    prepare("all")
    main(["score", "all", "--ifd", "--to", name])
    with pytest.raises(RaysftError, match=r"raysft score STORE --to FILE\.parquet"):
        prepare("best", scores=name, where="loss > 0")
    main(["score", "all", "--ifd", "--to", "x.parquet"])
    assert prepare("best", scores="x.parquet", where="loss > 0").counts["kept"] == len(WORDS)
    lines = pa.input_stream(name).read().splitlines()  # it decompresses by the name
    assert [json.loads(line) for line in lines] == pq.read_table("x.parquet").to_pylist()


@pytest.mark.parametrize("name", ["x.csv", "x.json", "x", "x.parquet.gz", "x.csv.gz", "x.jsonl.bz2", "-", "a.jsonl"])
def test_another_type_or_an_input_is_refused_before_any_scoring(prepare, tmp_path, name, capsys):
    prepare("all")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    with pytest.raises(SystemExit) as exited:
        main(["score", "all", "--model", "no/such/folder", "--to", name])
    assert exited.value.code == 2 and "ive --to a" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


@pytest.mark.parametrize("swap", ["link to the file", "link to its folder", "moved folder"])
def test_scores_are_not_applied_to_an_older_file_that_took_the_name(prepare, tmp_path, monkeypatch, swap, capsys):
    monkeypatch.setattr("raysft.preparing.plan._ctime_of", lambda file: 0)  # as if both were written in one tick
    for folder, words in (("one", WORDS), ("two", WORDS[::-1])):
        Path(folder).mkdir()
        write_jsonl(Path(folder, "a.jsonl"), [chat("What?", word) for word in words])
        modified = 10**9 + (swap == "moved folder" and folder == "two")
        os.utime(Path(folder, "a.jsonl"), (modified, modified))

    def name_data(folder):
        if swap == "moved folder":
            shutil.rmtree("data", ignore_errors=True)
            Path(folder).rename("data")
            return
        link = Path("data/a.jsonl" if swap == "link to the file" else "data")
        link.parent.mkdir(exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(tmp_path.joinpath(folder, *link.parts[1:]))

    keys = {"path": "data/a.jsonl", "scores": "losses.parquet", "where": "trained_tokens > 10"}
    name_data("one")
    prepare("all", path="data/a.jsonl")
    main(["score", "all", "--to", "losses.parquet"])
    assert [sample.line for sample in prepare("best", **keys).samples()] == [2]

    name_data("two")
    with pytest.raises(RaysftError, match="has changed since it was scored"):
        prepare("best", **keys)
    main(["score", "all", "--to", "losses.parquet"])
    assert "run the store's `raysft prepare` again" in capsys.readouterr().err
    with pytest.raises(RaysftError, match="is not among the files that were scored"):
        prepare("best", **keys)

    prepare("all", path="data/a.jsonl")
    main(["score", "all", "--to", "losses.parquet"])
    assert [sample.line for sample in prepare("best", **keys).samples()] == [5]


def test_new_scores_under_the_same_name_select_anew(prepare):
    prepare("all")
    main(["score", "all", "--to", "losses.parquet"])
    table = pq.read_table("losses.parquet")
    for best_line in (2, 5):
        losses = pa.array([float(line != best_line) for line in table["line"].to_pylist()])
        pq.write_table(table.set_column(table.column_names.index("loss"), "loss", losses), "losses.parquet")
        store = prepare("best", scores="losses.parquet", where="loss < 0.5")
        assert [sample.line for sample in store.samples()] == [best_line]


def test_a_file_that_keeps_no_record_or_was_touched_does_not_bar_the_scores(prepare):
    Path("data").mkdir()
    shutil.copy("a.jsonl", "data")
    Path("data/empty.jsonl").touch()
    prepare("all", path="data")
    for name in ("stamped.parquet", "touched.parquet"):
        main(["score", "all", "--to", name])
        assert prepare("best", path="data", scores=name, where="loss > 0").counts["kept"] == len(WORDS)
        Path("data/a.jsonl").touch()


def test_score_does_not_run_a_store_s_transform(prepare, capsys):
    Path("marking.py").write_text("def mark(row):\n    open('ran', 'w').close()\n    return row\n")
    prepare("all", transform="marking.py:mark")
    Path("ran").unlink()
    Path("marking.py").write_text("open('ran', 'w').close()")
    Path("a.jsonl").touch()
    main(["score", "all", "--to", "losses.parquet"])
    assert "run the store's `raysft prepare` again" in capsys.readouterr().err and not Path("ran").exists()


def is_refused(*command):
    with pytest.raises(SystemExit) as exited:
        main(list(command))
    return exited.value.code == 2


def test_the_table_that_a_source_selects_by_is_not_replaced(prepare, monkeypatch):
    prepare("all")
    main(["score", "all", "--to", "losses.parquet"])
    prepare("best", scores="losses.parquet", where="trained_tokens > 5")
    before = Path("losses.parquet").read_bytes()
    assert is_refused("score", "best", "--to", "losses.parquet")
    assert is_refused("export", "best", "--to", "losses.parquet")
    assert is_refused("score", "all", "--to", str(next(Path("all").glob("scores/*/records-*"))))
    monkeypatch.chdir("all")
    assert is_refused("score", "../best", "--to", "../losses.parquet")
    assert Path("../losses.parquet").read_bytes() == before


@pytest.mark.parametrize("source, name", [("*.jsonl", "losses.jsonl"), (".", "new/losses.parquet")])
def test_a_table_is_not_written_where_prepare_would_read_it(prepare, source, name):
    prepare("all", path=source)
    assert is_refused("score", "all", "--to", name) and not Path(name).exists()
    main(["score", "all", "--to", f"all/{name}"])


@pytest.mark.parametrize("source", ["data", "data/*"])
def test_a_path_that_only_looks_like_an_input_is_written_again(prepare, tmp_path, monkeypatch, source):
    project = tmp_path / "data" / "project"
    (project / "data").mkdir(parents=True)
    shutil.copy("a.jsonl", project / "data")
    monkeypatch.chdir(project)
    prepare("all", path=source)
    for _ in range(2):
        for name in ("losses.parquet", "other/data/losses.parquet", "other/data/losses.jsonl.gz"):
            main(["score", "all", "--to", name])
        main(["export", "all", "--to", "packs.jsonl"])
    monkeypatch.chdir(tmp_path)  # this has a folder `data` too
    assert is_refused("score", "data/project/all", "--to", "data/project/data/a.jsonl")
