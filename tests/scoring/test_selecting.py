"""The losses from `raysft score` show the worst records, and let `where` make a store without them."""

import re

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


def test_a_store_that_is_prepared_anew_loses_its_old_scores(prepare, tmp_path):
    prepare("all")
    main(["score", "all"])
    prepare("all")
    assert list(tmp_path.glob("all/scores/*/*"))
    prepare("all", take=2)
    assert not list(tmp_path.glob("all/scores/*/*"))


def test_new_scores_under_the_same_name_select_anew(prepare):
    prepare("all")
    main(["score", "all", "--to", "losses.parquet"])
    table = pq.read_table("losses.parquet")
    for best_line in (2, 5):
        losses = pa.array([float(line != best_line) for line in table["line"].to_pylist()])
        pq.write_table(table.set_column(table.column_names.index("loss"), "loss", losses), "losses.parquet")
        store = prepare("best", scores="losses.parquet", where="loss < 0.5")
        assert [sample.line for sample in store.samples()] == [best_line]
