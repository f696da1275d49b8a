"""A text under a new key, at any level of a record of any format, is in a sample, or else the key is named."""

import random
import string

import pytest

from raysft.reading.decode import from_json, to_json
from tests.formats.runs import run
from tests.formats.seeds import OF_TEXT, REPLY, SEEDS
from tests.support import write_jsonl


def objects_in(value, path=()):
    """Each object within a value, with the keys that lead to it."""
    if isinstance(value, dict):
        yield value, path
    if isinstance(value, dict | list):
        children = value.items() if isinstance(value, dict) else enumerate(value)
        for key, inner in children:
            yield from objects_in(inner, (*path, key))


@pytest.mark.parametrize("name", OF_TEXT)
def test_a_marked_text_is_in_a_sample_or_its_key_is_named(tmp_path, tiny_tokenizer, name):
    draw = random.Random(name)
    seed = to_json(SEEDS[name])

    def outcome(row):
        rows = [row, REPLY] if name == "openassistant-table" else [row]
        return run(write_jsonl(tmp_path / "a.jsonl", rows), tiny_tokenizer, "qwen2_5", format=name)

    clean = outcome(SEEDS[name])
    assert clean.texts and not clean.problems
    for index in range(len(list(objects_in(from_json(seed))))):
        row = from_json(seed)
        holder, path = list(objects_in(row))[index]
        key, mark = ("".join(draw.choices(string.ascii_lowercase, k=9)) for _ in range(2))
        holder[key] = f"the mark {mark}"
        marked = outcome(row)
        # Within a key that is itself unread, the mark adds to that key's size.
        sizes = [{key: report["characters"] for key, report in each.unread.items()} for each in (clean, marked)]
        around = [sizes[1].get(outer, 0) > sizes[0].get(outer, 0) for outer in path]
        assert any(mark in text for text in marked.texts) or key in marked.messages or any(around), (
            path,
            marked.messages,
        )
