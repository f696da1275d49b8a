"""`export` and `convert messages`."""

import json
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.accounting.decoded import texts
from tests.curation.texts import lines
from tests.support import ROOT, chat, read_jsonl, stock_template, write_jsonl


def rows_in(file):
    if file.endswith(".parquet"):
        return pq.read_table(file).to_pylist()
    with pa.input_stream(file) as stream:
        return [json.loads(line) for line in stream.read().splitlines()]


def labels_and_ids(store):
    return sorted(sample.labels().tolist() + sample.ids.tolist() for sample in store.samples())


def test_export_goes_by_the_extension_and_with_steps_gives_the_training_order(raysft, prepared):
    write_jsonl(Path("a.jsonl"), [chat(f"question {index}", "answer") for index in range(30)])
    write_jsonl(Path("b.jsonl"), [chat("other", "answer")])
    store = prepared("a.jsonl:1", "b.jsonl:1")
    for file in ("o.jsonl", "o.jsonl.gz", "o.jsonl.zst", "o.parquet"):
        assert "Wrote 31 samples" in raysft("export", "store", "--to", file).err
        assert rows_in(file) == read_jsonl("o.jsonl")
    order = ["--steps", 9, "--global-batch", 3, "--seed", 5]
    raysft("export", "store", "--to", "mix.parquet", *order)
    steps = [json.loads(line) for line in raysft("batches", "store", *order).out.splitlines()]
    packs = [(step["step"], pack) for step in steps for pack in step["ranks"][0]]
    wanted = [(step, pack, sample.ids.tolist()) for step, pack in packs for sample in store.pack(pack).samples()]
    assert [(row["step"], row["pack"], row["input_ids"]) for row in rows_in("mix.parquet")] == wanted


def test_no_input_is_overwritten(raysft, prepared, tmp_path, monkeypatch):
    for name in ("a.jsonl", "folder/b.jsonl", "glob-1.jsonl", "test.jsonl"):
        write_jsonl(Path(name), [chat(name, "answer")])
    sources = ["a.jsonl", "folder", "glob-*.jsonl"]
    flags = ["--decontaminate", "test.jsonl"]
    prepared(*sources, decontaminate="test.jsonl")
    Path("link.jsonl").symlink_to("a.jsonl")
    before = {file: file.read_bytes() for file in tmp_path.rglob("*.json*")}
    for target in ("./a.jsonl", "link.jsonl", "folder/b.jsonl", "glob-1.jsonl", "test.jsonl"):
        for command in (["export", "store"], ["convert", "messages", *sources, *flags]):
            done = raysft(*command, "--to", target)
            assert done.status == 2 and "is an input" in done.err
    assert raysft("export", "store", "--to", "store/rejects.jsonl").status == 2
    assert raysft("export", "store", "--to", "o.csv").status == 2
    monkeypatch.chdir("folder")
    assert raysft("export", "../store", "--to", "../a.jsonl").status == 2
    assert {file: file.read_bytes() for file in tmp_path.rglob("*.json*")} == before


@pytest.mark.parametrize("file", ["out.jsonl.gz", "out.parquet"])
def test_converted_messages_train_what_their_records_did(raysft, prepared, file):
    shutil.copy(ROOT / "examples/trees.jsonl", ".")
    call = {"from": "function_call", "value": '{"name": "look", "arguments": {"z": 1, "a": [2]}}'}
    turns = [
        {"from": "human", "value": "q"},
        call,
        {"from": "observation", "value": "3"},
        {"from": "gpt", "value": "a"},
    ]
    tools = [{"name": "look", "parameters": {"type": "object"}}]
    rows = [
        {"conversations": turns, "tools": tools},
        chat("q", "a", "r", "b", only_last=True),
        chat("q", "in part, or not"),
    ]
    rows[2]["messages"][1]["train_detail"] = [{"begin_offset": 3, "end_offset": 6, "train": True}]
    write_jsonl(Path("a.jsonl"), [*rows, rows[1]])
    done = raysft("convert", "messages", "a.jsonl", "trees.jsonl", "--dedup", "--system", "Hi.", "--to", file)
    assert "a.jsonl: 4 read − 1 duplicate = 3 kept" in done.err
    assert [(row["source"], row["line"]) for row in rows_in(file)[:6]] == [
        *(("a.jsonl", line) for line in (1, 2, 3)),
        *[("trees.jsonl", 1)] * 3,
    ]
    keys = {"max_length": 2048, "chat_template": stock_template("qwen2_5")}
    direct = prepared("a.jsonl", "trees.jsonl", dedup=True, system="Hi.", **keys)
    converted = prepared(file, out="b", **keys)
    assert labels_and_ids(direct) == labels_and_ids(converted)


def test_records_that_are_no_chats_stay_text_or_ids(raysft):
    write_jsonl(Path("a.jsonl"), [{"text": "plain"}])
    write_jsonl(Path("b.jsonl"), [{"prompt": [5], "completion": [6]}])
    assert list(map(json.loads, raysft("convert", "messages", "a.jsonl", "b.jsonl", "--to", "-").out.splitlines())) == [
        {"text": "plain", "source": "a.jsonl", "line": 1},
        {"prompt_ids": [5], "completion_ids": [6], "source": "b.jsonl", "line": 1},
    ]


def test_converted_messages_have_the_store_s_sides(raysft, prepared):
    write_jsonl(Path("a.jsonl"), [chat(f"question {index}", "answer") for index in range(30)])
    store = prepared("a.jsonl", eval_fraction=0.3, take=20)
    for side in ("train", "eval"):
        raysft(
            "convert", "messages", "a.jsonl", "--eval-fraction", 0.3, "--take", 20, "--side", side, "--to", "o.jsonl"
        )
        assert [row["line"] for row in read_jsonl("o.jsonl")] == lines(store, side)


def test_converted_messages_render_in_transformers_as_here_and_keep_their_grades(raysft, prepared, tiny_tokenizer):
    from transformers import AutoTokenizer

    call = {"type": "function", "function": {"name": "look", "arguments": '{"at": "the sea"}'}}
    turns = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "", "tool_calls": [call]}]
    file = write_jsonl(Path("a.jsonl").absolute(), [{"messages": turns, "reward": 0.5}])
    raysft("convert", "messages", file, "--to", "out.jsonl")
    [row] = read_jsonl("out.jsonl")
    template = stock_template("qwen2_5")
    [text] = texts(prepared("a.jsonl", chat_template=template, max_length=512))
    tokenizer = AutoTokenizer.from_pretrained(tiny_tokenizer, chat_template=Path(template).read_text())
    assert tokenizer.apply_chat_template(row["messages"], tokenize=False) == text
    assert (row["reward"], row["source"]) == (0.5, "a.jsonl")
