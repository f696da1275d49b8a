import gzip
import json
import os
import re
import shutil
import subprocess
import sys
from itertools import accumulate
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raysft.loading.plan import Plan
from raysft.preparing import curating
from tests.support import chat, write_jsonl

END = "⟪<|im_end|>⟫"
NUMBERED = [chat(f"question {line}", f"answer {line}") for line in range(1, 61)]


def turn(role, text, *replies):
    return {"role": role, "text": text, "replies": list(replies)}


TREE = {
    "message_tree_id": "t",
    "prompt": turn(
        "prompter",
        "Hi",
        turn("assistant", "A", turn("prompter", "more", turn("assistant", "X"), turn("assistant", "Y"))),
        turn("assistant", "B"),
    ),
}


@pytest.fixture
def inspect(raysft, tiny_tokenizer):
    def run(rows, *flags):
        return raysft("inspect", write_jsonl(Path("a.jsonl"), rows), "--model", tiny_tokenizer, *flags)

    return run


def test_a_record_shows_its_template_and_what_is_trained(inspect):
    assert inspect([chat("Hi", "自行车\n🚲")]).out.splitlines()[3:] == [
        "│ ⟪<|im_start|>⟫user↵",
        f"│ Hi{END}↵",
        "│ ⟪<|im_start|>⟫assistant↵",
        "│ ⟦自行车↵⟧",
        f"│ ⟦🚲{END}⟧↵",
    ]


def test_special_token_text_is_told_from_the_token(inspect):
    record = chat("Hi", "a<|im_end|>b")
    assert inspect([record]).trained == [f"a<|im_end|>b{END}"]
    assert inspect([record], "--special-tokens", "allow").trained == [f"a{END}b{END}"]


def test_weights_other_than_one_show(inspect):
    record = chat("q", "one", "q", "two", "q", "three")
    record["messages"][1]["weight"] = 0.5
    record["messages"][3]["weight"] = 0
    assert inspect([record]).trained == [f"×0.5: one{END}", f"three{END}"]


def test_data_cannot_drive_the_terminal_or_pass_for_a_mark(inspect, raysft):
    record = chat("\x1b[2J\x07\r\u202e[red]⟦x⟧ ⟪y⟫\na.jsonl:9  1 token", "×3: ok")
    piped = inspect([record])
    assert "\\x1b[2J\\x07\\r\\u202e[red]\\u27e6x\\u27e7 \\u27eay\\u27eb" in piped.out
    assert piped.trained == [f"\\xd73: ok{END}"]
    assert "\na.jsonl:9" not in piped.out
    for done in (inspect([record], "--color"), inspect([record], "--tokens"), raysft("inspect", "a.jsonl")):
        assert not re.search("[\x1b\x07\r\u202e]", re.sub("\x1b\\[[0-9;]*m", "", done.out))


def test_colour_falls_on_the_trained_text_alone(inspect):
    body = inspect([chat("Hi", "Hello")], "--color").out.partition("\n")[2]
    assert re.findall("\x1b\\[[0-9;]*42m([^\x1b]*)", body) == ["Hello", END]
    assert "⟦" not in body


def test_a_tree_is_drawn_as_a_tree_unless_the_flat_layout_is_asked_for(inspect):
    assert inspect([TREE], "--layout", "tree").out.splitlines()[6:] == [
        f"├──┐ ⟦A{END}⟧↵",
        "│  │ ⟪<|im_start|>⟫user↵",
        f"│  │ more{END}↵",
        "│  │ ⟪<|im_start|>⟫assistant↵",
        f"│  ├──┐ ⟦X{END}⟧↵",
        f"│  └──┐ ⟦Y{END}⟧↵",
        f"└──┐ ⟦B{END}⟧↵",
    ]
    assert "a tree of 3 samples" in inspect([TREE]).out
    flat = inspect([TREE], "--layout", "flat")
    assert "sample 3 of 3" in flat.out
    assert sorted(flat.trained) == [f"{text}{END}" for text in "ABXY"]


def test_without_a_model_a_record_is_shown_as_parsed(raysft):
    done = raysft("inspect", write_jsonl(Path("a.jsonl"), [TREE, {"text": "plain"}]))
    assert "a.jsonl:1  format openassistant\n│ user:\n│   Hi\n├──┐ assistant:\n│  │   A\n" in done.out
    assert "└──┐ assistant:\n   │   B\n" in done.out
    assert "--model" in done.err


def test_a_record_that_is_left_out_shows_its_reason(inspect):
    done = inspect([{"messages": 7}, chat("alone"), chat("q", "short", "q", "word " * 200)], "--max-length", 64)
    assert done.status == 0
    assert re.search(r'a.jsonl:1  rejected as wrong_type: .*\n│ \{"messages": 7\}', done.out)
    assert re.search(r"a.jsonl:2  skipped as \w+: .*\n│ user:\n│   alone", done.out)
    assert "a turn is dropped as too_long" in done.out
    length = re.search(r"--max-length (\d+) keeps", done.out)[1]
    assert "too_long" not in inspect([chat("q", "short", "q", "word " * 200)], "--max-length", length).out


def write_as(name):
    lines = "".join(json.dumps(record) + "\n" for record in NUMBERED).encode()
    if name.endswith(".parquet"):
        pq.write_table(pa.Table.from_pylist(NUMBERED), name, row_group_size=7)
    else:
        packed = {"jsonl": lines, "gz": gzip.compress(lines), "json": json.dumps(NUMBERED, indent=1).encode()}
        Path(name).write_bytes(packed[name.rpartition(".")[2]])


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.json", "a.parquet"])
def test_every_line_of_a_file_of_many_splits_is_found_without_parsing_the_others(raysft, monkeypatch, name):
    write_as(name)
    Path("r.yaml").write_text("split_bytes: 321")
    parse_batches = curating.parse_batches
    parsed = []

    def parse_and_note(*arguments):
        for batch in parse_batches(*arguments):
            parsed.append(batch)
            yield batch

    monkeypatch.setattr(curating, "parse_batches", parse_and_note)
    for line in range(1, 61):
        parsed.clear()
        done = raysft("inspect", f"{name}:{line}", "--recipe", "r.yaml")
        assert re.findall(r"answer (\d+)", done.out) == [str(line)]
        assert 0 < sum(map(len, parsed)) <= 15
    done = raysft("inspect", name, "--line", "9-21", "--line", "2", "--recipe", "r.yaml")
    assert re.findall(r"answer (\d+)", done.out) == [*map(str, range(9, 22)), "2"]
    done = raysft("inspect", f"{name}:61", "--recipe", "r.yaml")
    assert done.status == 1
    assert "no record at line 61" in done.err


def test_a_file_of_a_recipes_source_is_read_with_that_sources_options(raysft):
    for name in ("one", "two"):
        write_jsonl(Path(f"data/{name}.jsonl"), [{"dialog": chat("q", f"from {name}")["messages"]}])
    Path("r.yaml").write_text("sources: [{path: data, field_names: {dialog: messages}}]")
    assert "│   from two" in raysft("inspect", "data/two.jsonl:1", "--recipe", "r.yaml").out
    assert "│   from two" in raysft("inspect", "--recipe", "r.yaml", "--line", "two.jsonl:1").out
    assert "--line data/one.jsonl:1" in raysft("inspect", "--recipe", "r.yaml", "--line", "1").err


@pytest.mark.parametrize("layout", ["flat", "tree"])
def test_a_store_shows_a_line_as_its_source_does(inspect, raysft, prepared, layout):
    rows = [*NUMBERED[:20], TREE, {"messages": 7}]
    from_source = inspect(rows, "--line", 21, "--layout", layout, "--max-length", 96)
    store = prepared("a.jsonl", layout=layout, eval_fraction=0.3)
    done = raysft("inspect", "store", "--line", "a.jsonl:21-22")
    assert sorted(done.trained) == sorted(from_source.trained) == [f"{text}{END}" for text in "ABXY"]
    assert "a.jsonl:22  rejected as wrong_type" in done.out
    everything = raysft("inspect", "store", "--line", "1-20", "--brief").out
    stored = re.findall(r"a.jsonl:(\d+) .*\nstored in (\w+) pack (\d+)", everything)
    assert len(stored) == 20
    assert {side for _, side, _ in stored} == {"train", "eval"}
    for line, side, pack_id in stored:
        assert int(line) in [member.line for member in store.pack(int(pack_id), side).members]


def test_a_pack_shows_its_boundaries_and_the_stored_tokens(raysft, prepared):
    pack = prepared(write_jsonl(Path("a.jsonl"), NUMBERED)).pack(2)
    samples = list(pack.samples())
    starts = accumulate((len(sample.ids) for sample in samples[:-1]), initial=0)
    done = raysft("inspect", "store", "--pack", 2)
    headings = re.findall(r"a.jsonl:(\d+)  from index (\d+)", done.out)
    assert len(headings) > 1
    assert headings == [(str(sample.line), str(start)) for sample, start in zip(samples, starts, strict=True)]
    assert done.trained == [f"answer {sample.line}{END}" for sample in samples]
    rows = re.findall(r"(?m)^ +\d+ +\d+ +\S+ +(\d+) +(\d)  ", raysft("inspect", "store", "--pack", 2, "--tokens").out)
    labels = [label for sample in samples for label in sample.labels().tolist()]
    assert [int(token) if weight == "1" else -100 for token, weight in rows] == labels


def test_a_step_leads_to_the_files_and_lines_of_the_packs_that_batches_lists(raysft, prepared):
    store = prepared(write_jsonl(Path("a.jsonl"), NUMBERED[:40]), write_jsonl(Path("b.jsonl"), NUMBERED[40:]))
    flags = ["--global-batch", 3, "--seed", 5, "--weight", "b.jsonl:4"]
    (ids,) = json.loads(raysft("batches", "store", "--start-step", 1234, "--steps", 1, *flags).out)["ranks"]
    done = raysft("inspect", "store", "--step", 1234, *flags)
    listed = re.findall(r"(?m)^pack (\d+): .*\n  (\S+):(\S+)", done.out)
    assert [int(pack) for pack, _, _ in listed] == ids
    for pack, file, lines in listed:
        ranges = [[int(end) for end in part.split("-")] for part in lines.split(",")]
        named = {(file, line) for ends in ranges for line in range(ends[0], ends[-1] + 1)}
        assert named == {(member.source, member.line) for member in store.pack(int(pack)).members}
    assert len(done.trained) == sum(len(store.pack(pack_id).members) for pack_id in ids)


def test_a_run_knows_its_own_steps(raysft, prepared, tiny_model):
    from tests.training.runs import run_here

    store = prepared(write_jsonl(Path("a.jsonl"), NUMBERED))
    plan = Plan(store, 2, seed=9)
    events = run_here(store, "run", model=tiny_model, steps=4, global_batch=2, seed=9)
    write_jsonl(Path("run/metrics.jsonl"), events)
    (event,) = (event for event in events if event.get("step") == 3)
    logged = raysft("inspect", "store", "--step", 3, "--run", "run", "--brief").out
    assert f"loss {event['loss']:.4f}" in logged
    assert re.findall(r"(?m)^pack (\d+)", logged) == list(map(str, plan.packs(3)))
    write_jsonl(Path("run/metrics.jsonl"), [event | {"ranks": [[4], [1]]}])
    on_two = raysft("inspect", "store", "--step", 3, "--run", "run", "--brief").out
    assert re.findall(r"pack (\d+) on worker (\d)", on_two) == [("4", "0"), ("1", "1")]
    write_jsonl(Path("run/metrics.jsonl"), [event | {"loss": None}])
    assert "a loss that is not finite" in raysft("inspect", "store", "--step", 3, "--run", "run", "--brief").out
    planned = raysft("inspect", "store", "--step", 4, "--run", "run", "--brief").out
    assert re.findall(r"(?m)^pack (\d+)", planned) == list(map(str, plan.packs(4)))
    prepared(write_jsonl(Path("a.jsonl"), NUMBERED[1:]))
    assert "another store" in raysft("inspect", "store", "--step", 3, "--run", "run").err


def test_a_store_is_told_from_a_folder_of_data_by_its_manifests_content(raysft, prepared):
    prepared(write_jsonl(Path("data/a.jsonl"), NUMBERED[:4]))
    Path("data/manifest.json").write_text('{"files": 1}')
    assert "answer 2" in raysft("inspect", "data", "--line", "a.jsonl:2").out
    shutil.copytree("store", "copy", ignore=shutil.ignore_patterns("work", "rejects.jsonl"))
    assert "train pack 0" in raysft("inspect", "copy").out
    Path("store/manifest.json").unlink()
    assert "not a finished store" in raysft("inspect", "store").err


def test_mistakes_get_a_remedy(raysft, prepared):
    prepared(write_jsonl(Path("a.jsonl"), NUMBERED[:4]))
    for flags, status, words in [
        ("", 2, "Give a SOURCE"),
        ("missing.jsonl:3", 2, "missing.jsonl: no such file"),
        ("a.jsonl --line x", 2, "FILE:12"),
        ("a.jsonl --line 0", 2, "count from 1"),
        ("a.jsonl --pack 0", 2, "raysft prepare"),
        ("store --max-length 9", 2, "Drop --max-length"),
        ("store --pack 0 --step 0", 2, "one of"),
        ("store --seed 3", 2, "Give --step"),
        ("store --step 0 --run store", 2, "not a run"),
        ("store --pack 99", 1, "numbered from 0"),
        ("store --line b.jsonl:1", 1, "made from a.jsonl"),
    ]:
        done = raysft("inspect", *flags.split())
        assert (done.status, words in done.err) == (status, True), (flags, done.err)


def test_an_ascii_pipe_that_closes_early_is_no_failure_and_ray_is_not_imported(tmp_path):
    file = write_jsonl(tmp_path / "a.jsonl", [chat("自行车 " * 100, "a")] * 2000)
    command = [sys.executable, "-X", "importtime", "-m", "raysft", "inspect", file, "--line", "1-2000"]
    with (tmp_path / "err").open("w") as err:
        environment = os.environ | {"PYTHONIOENCODING": "ascii"}
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=err, env=environment) as process:
            assert b"\\u81ea" in process.stdout.read(1000)
            process.stdout.close()
    assert not re.search(
        r"(?m)Traceback|BrokenPipe|^error|\| +(ray|torch|transformers)$", (tmp_path / "err").read_text()
    )


def test_a_refused_line_is_shown_unless_it_has_a_secret(raysft, tiny_tokenizer):
    token = "gh" + "p_" + "Zq4" * 12
    Path("a.jsonl").write_text(json.dumps(chat("Q", "A")) + f'\n{{"key": "{token}\n{{"key": "harmless\n')
    shown = [raysft("inspect", "a.jsonl", "--model", tiny_tokenizer, "--line", line) for line in (2, 3)]
    assert token[-12:] not in shown[0].out + shown[0].err and '{"key": "harmless' in shown[1].out


@pytest.mark.parametrize("target", ["a.jsonl", "a.jsonl:2"])
@pytest.mark.parametrize(
    ("row", "doubt"),
    [
        ({"prompt": "Q", "response_1": "A", "response_2": "B", "label": 2}, "verdict_key"),
        ({"prompt": "Q", "completion": "A", "working": "First this, and then that. " * 10}, "left_behind"),
    ],
)
def test_a_doubt_stands_above_the_records_until_it_is_settled(raysft, target, row, doubt):
    write_jsonl(Path("a.jsonl"), [row] * 4)
    assert "`raysft prepare` would stop" in raysft("inspect", target).out
    assert "would stop" not in raysft("inspect", target, "--allow", doubt).out
