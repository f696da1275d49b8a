"""A store that is prepared again always equals a fresh one."""

import os
import random
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from tests.accounting.decoded import answers, lines
from tests.support import chat, write_jsonl

TRANSFORM = """
from pathlib import Path
import redacting

def clean(row):
    answer = row["messages"][1]
    answer["content"] = redacting.redact(answer["content"]) + Path("ending.txt").read_text() + {!r}
    return row
"""


def write_transform(word="secret", ending="", own=""):
    Path("redacting.py").write_text(f"def redact(text):\n    return text.replace({word!r}, '-')\n")
    Path("ending.txt").write_text(ending)
    Path("cleaning.py").write_text(TRANSFORM.format(own))


def test_a_change_in_a_transform_s_helper_or_file_reaches_the_store(prepared):
    write_jsonl(Path("a.jsonl"), [chat("q", "secret hidden")])
    source = {"path": "a.jsonl", "transform": "cleaning.py:clean"}
    for keys, wanted in [({}, "- hidden"), ({"word": "hidden"}, "secret -"), ({"ending": "!"}, "- hidden!")]:
        write_transform(**keys)
        assert answers(prepared(source, overwrite=False)) == [wanted]


def damage(draw, folder):
    files = sorted(file for file in Path(folder).rglob("*") if file.is_file())
    if not files:
        return
    for file in draw.sample(files, min(3, len(files))):
        data = bytearray(file.read_bytes() or b"?")
        how = draw.randrange(4)
        data[draw.randrange(len(data))] ^= 1
        file.write_bytes([data, data[: len(data) // 2], draw.choice(files).read_bytes(), b""][how])


def contents(store):
    shards = [(shard.source, shard.side, shard.checksum) for shard in store.manifest.shards]
    return store.fingerprint, shards, store.counts, list(store.rejects())


@pytest.mark.parametrize("seed", range(6))
def test_after_random_edits_the_store_equals_a_fresh_one(prepared, seed):
    draw = random.Random(seed)
    keys = {"split_bytes": 1024, "dedup": True}

    def write_rows(name):
        before = os.stat(name) if os.path.exists(name) else None
        rows = [chat(f"question {draw.randrange(10, 60)}", draw.choice(["secret", "hidden"])) for _ in range(30)]
        write_jsonl(Path(name), rows)
        if before:  # the same size and time, as a copy that keeps times leaves it
            os.utime(name, ns=(before.st_atime_ns, before.st_mtime_ns))

    choices = {"dedup": [False, True, "near"], "eval_fraction": [0, 0.3], "seed": [0, 1], "system": [None, "Hi."]}
    edits = [
        lambda: write_rows(draw.choice(["a.jsonl", "b.jsonl"])),
        lambda: write_transform(draw.choice(["secret", "hidden"]), draw.choice("!?"), draw.choice("xy")),
        lambda: keys.update({(key := draw.choice(list(choices))): draw.choice(choices[key])}),
        lambda: damage(draw, "store/work"),
    ]
    write_rows("a.jsonl")
    write_rows("b.jsonl")
    write_transform()
    sources = ["a.jsonl", {"path": "b.jsonl", "transform": "cleaning.py:clean"}]
    last = None
    for _ in range(8):
        shutil.rmtree("fresh", ignore_errors=True)
        again = prepared(*sources, overwrite=keys != last, **keys)  # other options are refused without it
        assert contents(again) == contents(prepared(*sources, out="fresh", **keys))
        last = dict(keys)
        for edit in draw.sample(edits, 2):
            edit()


def test_overwrite_trusts_no_shard(prepared):
    write_jsonl(Path("a.jsonl"), [chat("q", "a")])
    shard = Path("store", prepared("a.jsonl").shards()[0].file)
    whole = shard.read_bytes()
    shard.write_bytes(whole[:20] + bytes([whole[20] ^ 1]) + whole[21:])
    assert answers(prepared("a.jsonl", overwrite=True)) == ["a"] and shard.read_bytes() == whole


def test_the_fingerprint_follows_the_packs_and_not_parquet_s_bytes(prepared, monkeypatch):
    write_jsonl(Path("a.jsonl"), [chat("q", "a")])
    first = prepared("a.jsonl")
    write = pq.write_table
    monkeypatch.setattr(pq, "write_table", lambda *given, **keys: write(*given, **keys | {"write_statistics": True}))
    second = prepared("a.jsonl", out="second")
    assert second.shards()[0].checksum != first.shards()[0].checksum and second.fingerprint == first.fingerprint
    write_jsonl(Path("a.jsonl"), [chat("q", "b")])
    assert prepared("a.jsonl", out="third").fingerprint != first.fingerprint


def test_rows_that_keep_their_bytes_and_move_down_a_line_get_their_new_lines(prepared):
    file = Path("a.jsonl")
    write_jsonl(file, [chat(f"question {number}", "a") for number in range(40)])
    rows = file.read_text()
    file.write_text(" " + rows)
    assert lines(prepared("a.jsonl", split_bytes=1024)) == list(range(1, 41))
    file.write_text("\n" + rows)
    assert lines(prepared("a.jsonl", split_bytes=1024, overwrite=False)) == list(range(2, 42))
