"""A batch is built in portions, and its samples wait in a buffer. Neither changes a sample."""

import numpy as np

import raysft
from raysft.samples.columns import SampleBuffer, SampleColumns
from raysft.tokenizing.huggingface import HuggingFaceTokenizer
from raysft.types import Sample
from tests.support import chat, write_jsonl


def samples_of(store):
    return sorted((sample.line, sample.ids.tolist(), sample.targets) for sample in store.samples("train"))


def test_a_long_system_prompt_is_not_tokenized_for_a_whole_batch_at_once(tiny_tokenizer, tmp_path, monkeypatch):
    sizes = []
    encode = HuggingFaceTokenizer.encode_columns

    def counting(self, drafts):
        encoded = encode(self, drafts)
        sizes.append(len(encoded.ids))
        return encoded

    monkeypatch.setattr(HuggingFaceTokenizer, "encode_columns", counting)
    file = write_jsonl(tmp_path / "a.jsonl", [chat(f"q{number}", "a") for number in range(1500)])
    source = {"path": str(file), "system": "the " * 2000}
    store = raysft.prepare(sources=[source], model=tiny_tokenizer, max_length=16_384, out=tmp_path / "store")
    assert store.counts["kept"] == 1500
    assert sum(sizes) > 3_000_000
    assert max(sizes) < 1_100_000


def test_small_portions_and_shards_give_the_same_samples(tiny_tokenizer, tmp_path, monkeypatch):
    in_parts = {
        "messages": [{"role": "user", "content": [{"type": "text", "text": "q"}]}, *chat("", "a")["messages"][1:]]
    }
    rows = []
    for number in range(300):
        if number % 7 == 0:
            rows.append(in_parts)
        elif number % 50 == 1:
            rows.append({"messages": 1})
        else:
            rows.append(chat(f"q{number}", "a"))
    keys = {"sources": [write_jsonl(tmp_path / "a.jsonl", rows)], "model": tiny_tokenizer}
    whole = raysft.prepare(out=tmp_path / "whole", **keys)
    monkeypatch.setattr("raysft.preparing.split._PORTION_TOKENS", 1)
    monkeypatch.setattr("raysft.preparing.split._SMALLEST_PORTION", 9)
    monkeypatch.setattr("raysft.preparing.sharding._SHARD_TOKENS", 40)
    parted = raysft.prepare(out=tmp_path / "parted", **keys)
    assert len(samples_of(whole)) == 294
    assert samples_of(parted) == samples_of(whole)
    assert list(parted.rejects()) == list(whole.rejects())


def test_a_buffer_keeps_its_samples_when_it_grows():
    buffer = SampleBuffer(4)
    for first in (10, 20, 30):
        buffer.add(SampleColumns.of([Sample(np.arange(first, first + 3, dtype=np.int32), [(1, 3, 1.0)])]))
    assert [sample.ids.tolist() for sample in buffer.samples().bare_samples()] == [
        [10, 11, 12],
        [20, 21, 22],
        [30, 31, 32],
    ]
