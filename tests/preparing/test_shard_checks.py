"""No wrong shard is written, and a store in which an earlier raysft wrote some is refused."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

import raysft
from raysft.cli.main import main
from raysft.preparing import sharding
from raysft.store.checks import PackLimits, fault_in
from raysft.store.manifest import write_manifest
from raysft.store.reader import read_shard
from raysft.store.shards import SCHEMA
from raysft.store.writer import write_shard
from tests.support import chat, write_jsonl

TARGETS = [{"start": 2, "end": 4, "weight": 1.0}]
SAMPLE = {"source": "a", "line": 1, "run": 1, "targets": TARGETS}
PACK = {
    "input_ids": [5, 6, 7, 8],
    "run_length": [2, 2],
    "run_parent": [-1, 0],
    "run_weight": [0, 1],
    "samples": [SAMPLE],
}


@pytest.mark.parametrize(
    "change, words",
    [
        ({"input_ids": []}, "no tokens"),
        ({"input_ids": [5] * 9}, "more than 8 tokens"),
        ({"input_ids": [5, 6, 7]}, "do not add up"),
        ({"input_ids": [5, 6, 7, 10]}, "not among the tokenizer's 10"),
        ({"input_ids": [5, 6, 7, -1]}, "not among the tokenizer's 10"),
        ({"run_weight": [1]}, "a length, a parent and a weight"),
        ({"run_length": [4, 0]}, "a run with no tokens"),
        ({"run_parent": [-1, 1]}, "does not follow its parent"),
        ({"run_parent": [-1, -1]}, "outside its sample"),
        ({"input_ids": [5] * 7, "run_length": [5, 2]}, "a sample of more than 6 tokens"),
        ({"samples": [SAMPLE | {"run": 2}]}, "ends in no run"),
        ({"samples": [SAMPLE | {"targets": []}]}, "trains nothing"),
        ({"samples": [SAMPLE | {"targets": TARGETS * 2}]}, "overlaps another"),
        ({"samples": [SAMPLE | {"targets": [{"start": 0, "end": 2, "weight": 1.0}]}]}, "outside its sample"),
        ({"run_weight": [1, 1]}, "loss weights"),
        ({"run_weight": [0, float("nan")]}, "loss weights"),
    ],
    ids=str,
)
def test_each_kind_of_wrong_pack_is_named(change, words):
    limits = PackLimits(max_length=6, pack_length=8, vocab_size=10)
    assert fault_in(pa.Table.from_pylist([PACK, PACK], SCHEMA), limits) is None
    assert words in fault_in(pa.Table.from_pylist([PACK, PACK | change], SCHEMA), limits)


def test_a_wrong_shard_ends_the_run_and_is_not_written(tiny_tokenizer, tmp_path, monkeypatch):
    lay_out = sharding.lay_out

    def lay_out_with_wrong_ids(samples, packs):
        laid_out = lay_out(samples, packs)
        return replace(laid_out, ids=laid_out.ids + 512)

    monkeypatch.setattr(sharding, "lay_out", lay_out_with_wrong_ids)
    with pytest.raises(raysft.RaysftError, match="has an id that is not among"):
        raysft.prepare(
            sources=[write_jsonl(tmp_path / "a.jsonl", [chat("q", "a")])], model=tiny_tokenizer, out=tmp_path / "store"
        )
    assert not list(tmp_path.rglob("*.parquet"))


@pytest.fixture
def keys(tiny_tokenizer, tmp_path):
    sums = [
        text
        for number in range(400)
        for text in (f"{number} + {number}", "the answer " * (number % 4) + str(2 * number))
    ]
    file = write_jsonl(tmp_path / "sums.jsonl", [chat("q", "a"), chat(*sums)])
    return {"sources": [file], "model": tiny_tokenizer, "out": str(tmp_path / "store"), "max_length": 512}


def as_of_the_release(store, change_ids):
    """Make it a store of revision 7 whose packs have these ids."""
    [shard] = store.shards()
    packs = read_shard(store.path, shard)
    ids = pa.array(
        [change_ids(pack_ids) for pack_ids in packs["input_ids"].to_pylist()], SCHEMA.field("input_ids").type
    )
    written = write_shard(store.path, packs.set_column(0, "input_ids", ids), shard.source, "train", 64)
    counts = store.counts | {"tokens": written.tokens}
    write_manifest(store.path, replace(store.manifest, shards=[written], counts=counts, revision=7))


@pytest.mark.parametrize(
    "layout, change_ids",
    [("flat", lambda ids: ids[:100]), ("flat", lambda ids: np.roll(ids, -2)), ("tree", lambda ids: np.roll(ids, -2))],
    ids=["tokens are missing", "tokens are another window's", "in trees"],
)
def test_an_earlier_store_with_wrong_windows_is_refused_until_it_is_overwritten(keys, layout, change_ids, capsys):
    keys |= {"layout": layout, "concat_docs": True}
    right = raysft.prepare(**keys)
    as_of_the_release(right, change_ids)
    for use in (raysft.open_store, lambda path: raysft.Batches(path, 1), lambda path: raysft.prepare(**keys)):
        with pytest.raises(raysft.RaysftError, match=r"missing or wrong tokens.*--overwrite"):
            use(keys["out"])
    with pytest.raises(SystemExit):
        main(["verify", keys["out"]])
    assert "--overwrite" in capsys.readouterr().err
    raysft.prepare(**keys, overwrite=True)
    assert raysft.open_store(keys["out"]).shards() == right.shards()


def test_an_earlier_store_with_right_windows_opens(keys):
    as_of_the_release(raysft.prepare(**keys), list)
    assert raysft.open_store(keys["out"]).manifest.statistics["total"]["notes"]["windowed"] == 1


def test_an_earlier_store_of_answers_that_are_trained_in_part_opens(keys, tmp_path):
    def answer(number):
        return [
            {"type": "text", "text": f"{number} it is", "weight": 1},
            {"type": "text", "text": " or so", "weight": 0},
        ]

    write_jsonl(
        tmp_path / "sums.jsonl", [chat(*(text for number in range(160) for text in (f"{number}?", answer(number))))]
    )
    as_of_the_release(raysft.prepare(**keys), list)
    assert raysft.open_store(keys["out"]).manifest.statistics["total"]["notes"]["windowed"] == 1
