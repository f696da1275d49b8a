import json

import numpy as np
import orjson
import pyarrow.parquet as pq
import pytest
import zstandard
from tokenizers import Tokenizer

from benchmarks import text
from benchmarks.peers import PeerInput, floor
from benchmarks.peers.rows import flatten
from benchmarks.workloads import COMPARED, HUB_SHAPES, SMALL_FILE, WORKLOADS, generate

TEXT_KEYS = ("content", "text", "value", "instruction", "output")


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    return tmp_path_factory.mktemp("work")


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer.from_file(text.tokenizer_file())


def content(path):
    if path.suffix == ".parquet":
        return b"".join(orjson.dumps(row) + b"\n" for row in pq.read_table(path).to_pylist())
    if path.suffix == ".zst":
        with zstandard.open(path) as file:
            return file.read()
    return b"".join(file.read_bytes() for file in (sorted(path.iterdir()) if path.is_dir() else [path]))


def records(path):
    return [json.loads(line) for line in content(path).splitlines()]


def messages(value, role=None):
    """Every message's text that is not empty, in any of the formats."""
    if isinstance(value, dict):
        if role in (None, value.get("role")):
            yield from (said for said in map(value.get, TEXT_KEYS) if said and isinstance(said, str))
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from messages(item, role)


def said_once(row):
    """A pair holds its prompt three times and its chosen answer twice, as the Hub's pairs do."""
    return [row["chosen"], row["rejected"][-1]] if "chosen" in row else row


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_workload_has_its_size_and_never_repeats_a_message(name, work):
    size = 6_000_000 if name == "reasoning" else 1_200_000
    path = generate(name, size, work)
    lines, said = content(path).splitlines(keepends=True), list(messages(list(map(said_once, records(path)))))
    assert sum(map(len, lines[:-1])) < size <= sum(map(len, lines))
    assert len(set(said)) == len(said) > 500


@pytest.mark.parametrize("name", HUB_SHAPES)
def test_the_hubs_shapes_take_their_words_from_the_prose_that_is_given(name, tmp_path):
    prose = tmp_path / "prose.json"
    prose.write_text(json.dumps([f"Paragraph {at} is here. " + "It tells of a red kite. " * 9 for at in range(400)]))
    said = " ".join(messages(records(generate(name, 50_000, tmp_path, english=[prose]))))
    words = {word for word in said.replace(".", " ").split() if word.isalpha()}
    assert words == {"Paragraph", "is", "here", "It", "tells", "of", "a", "red", "kite"}


def test_even_messages_of_one_word_never_repeat():
    said = text.Text(np.random.default_rng(0)).messages("english", 200, 1)
    assert len({next(said) for _ in range(20_000)}) == 20_000


def test_a_slice_is_the_beginning_of_its_workload_and_another_seed_shares_nothing(work, tmp_path):
    whole = generate("trees", 1_200_000, work)
    assert content(whole).startswith(content(generate("trees", 50_000, tmp_path)))
    assert not set(messages(records(whole))) & set(messages(records(generate("trees", 50_000, tmp_path, seed=1))))


def test_a_workload_is_made_once(tmp_path):
    generate("chats", 1000, tmp_path).write_bytes(b"kept")
    assert generate("chats", 1000, tmp_path).read_bytes() == b"kept"


def test_small_files_and_long_chats_have_the_counts_that_they_promise(work):
    assert len(list(generate("files", 1_200_000, work).iterdir())) == 1_200_000 // SMALL_FILE
    for turns in (200, 2000):
        assert {len(chat["messages"]) for chat in records(generate(f"turns{turns}", 1_200_000, work))} == {turns}


def hardness(loaded, tokenizer):
    return text.hardness(text.sample_of(messages(loaded), 200_000), tokenizer)


@pytest.mark.parametrize(("name", "low", "high"), [("chats", 4.1, 4.6), ("chinese", 1.6, 1.9)])
def test_generated_text_has_the_bytes_per_token_of_its_language(name, low, high, work, tokenizer):
    assert low < hardness(records(generate(name, 1_200_000, work)), tokenizer)["bytes_per_token"] < high


@pytest.mark.parametrize(("name", "file"), [("chats", "en_100_tree.jsonl"), ("chinese", "oaast_sft_zh.json")])
def test_generated_text_is_no_easier_for_a_cache_than_real_text(name, file, work, tokenizer, shared):
    path = shared / "data" / file
    real = hardness(json.loads(path.read_bytes()) if path.suffix == ".json" else records(path), tokenizer)
    generated = hardness(records(generate(name, 1_200_000, work)), tokenizer)
    assert generated["uncached"] >= real["uncached"]
    assert generated["bytes_per_token"] == pytest.approx(real["bytes_per_token"], rel=0.1)


@pytest.mark.parametrize("name", ["trees", "tools"])
def test_the_peers_rows_train_every_reply_once(name, work):
    path = generate(name, 1_200_000, work)
    rows = [(row["messages"], row["chat_template_kwargs"]["trained_turns"]) for row in flatten(path)]
    replies = [[one for one in said if one["role"] == "assistant"][-turns:] for said, turns in rows]
    assert sorted(messages(replies)) == sorted(messages(records(path), "assistant"))


@pytest.mark.parametrize("name", COMPARED)
def test_the_floors_workers_share_out_every_line_once(name, work, monkeypatch):
    monkeypatch.setattr(floor, "_BATCH", 3000)
    job = PeerInput(str(path := generate(name, 1_200_000, work)), cores=3)
    lines = [line for worker in range(3) for batch in floor._batches(job, worker) for line in batch.splitlines()]
    assert sorted(lines) == sorted(content(path).splitlines())
