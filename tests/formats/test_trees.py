"""OpenAssistant's trees, nested and as a flat table."""

import gzip
import json
import random
from itertools import cycle, islice

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raysft.reading.gathering.links import depth_first
from tests.reading.entries import entries, parsed, planned, records
from tests.support import write_jsonl


def message(text, *replies, **keys):
    return {"text": text, "role": "assistant" if text[0] == "A" else "prompter", **keys, "replies": list(replies)}


def shape(chat):
    return [(turn.content, turn.parent) for turn in chat.messages]


def texts(chat):
    return " ".join(turn.content for turn in chat.messages)


ROOT = message(
    "Q",
    message("A0", message("Q0", message("A00", lang="en")), rank=0, lang="en"),
    message("A1", rank=1, lang="pt-BR"),
    message("A2", message("Q2"), deleted=True),
    message("A3", rank=None),
    lang="en",
)


def flat(root, tree="t", parent=None):
    fields = {key: value for key, value in root.items() if key != "replies"}
    key = f"{tree}-{root['text']}"
    below = [row for reply in root["replies"] for row in flat(reply, tree, key)]
    return [{"message_id": key, "parent_id": parent, "rank": None, "deleted": False, "lang": None, **fields}, *below]


def test_ids_are_laid_out_depth_first_in_their_order_and_without_circles():
    parents = {"b": "root", "x": "y", "root": None, "orphan": "lost", "a": "root", "y": "x", "z": "x", "b1": "b"}
    layout = [(link.id, link.parent) for link in depth_first(parents)]
    assert layout == [("root", -1), ("b", 0), ("b1", 1), ("a", 0), ("orphan", -1)]


def test_a_tree_is_laid_out_depth_first_without_its_deleted_messages(tmp_path):
    chat = parsed(tmp_path, {"message_tree_id": "t", "prompt": ROOT})
    assert shape(chat) == [("Q", -1), ("A0", 0), ("Q0", 1), ("A00", 2), ("A1", 0), ("A3", 0)]
    assert [reason for reason, _ in chat.left_out] == ["deleted", "deleted"]
    assert parsed(tmp_path, ROOT) == chat


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"keep_deleted": True}, "Q A0 Q0 A00 A1 A2 Q2 A3"),
        ({"max_rank": 0}, "Q A0 Q0 A00"),
        ({"languages": ["en"]}, "Q A0 Q0 A00 A3"),
        ({"languages": ["EN", "pt"]}, "Q A0 Q0 A00 A1 A3"),
    ],
)
def test_filters_account_for_every_turn(tmp_path, options, kept):
    chat = parsed(tmp_path, ROOT, openassistant=options)
    assert texts(chat) == kept
    assert len(chat.messages) + len(chat.left_out or ()) == 8


def test_a_tree_whose_root_is_filtered_is_skipped(tmp_path):
    assert parsed(tmp_path, ROOT, openassistant={"languages": ["de"]}).reason == "language"


def nested(depth):
    roles = islice(cycle(["prompter", "assistant"]), depth)
    opening = "".join(f'{{"role": "{role}", "text": "t", "replies": [' for role in roles)
    return opening + "]}" * depth


def test_a_tree_5000_turns_deep_is_read_and_one_past_the_limit_is_not(tmp_path):
    (tmp_path / "a.jsonl").write_text(f"{nested(5000)}\n{nested(20_001)}\n{'[' * 1_000_000}\n")
    deep, *deeper = records(tmp_path / "a.jsonl")
    assert [turn.parent for turn in deep.messages] == list(range(-1, 4999))
    assert deeper == ["too_deep", "too_deep"]


def test_a_tree_past_the_limits_on_paths_is_rejected(tmp_path):
    assert parsed(tmp_path, message("Q", *[message("A")] * 10_001)).reason == "too_many_paths"
    assert parsed(tmp_path, message("Q" * 100_000, *[message("A")] * 2000)).reason == "too_large"


def test_the_flat_table_is_rebuilt_across_splits_files_and_containers(tmp_path):
    rows = [row for tree in range(12) for row in flat(ROOT, f"t{tree}")]
    # Children come before their parents, and siblings stay in order.
    places = {row["parent_id"]: random.Random(str(row["parent_id"])).random() for row in rows}
    rows.sort(key=lambda row: places[row["parent_id"]])
    write_jsonl(tmp_path / "a.jsonl", rows[:30])
    (tmp_path / "b.json.gz").write_bytes(gzip.compress(json.dumps(rows[30:60]).encode()))
    pq.write_table(pa.Table.from_pylist(rows[60:]), tmp_path / "c.parquet", row_group_size=5)
    write_jsonl(tmp_path / "d.jsonl", [ROOT])
    *rebuilt, wanted = records(tmp_path, split_bytes=300)
    assert [shape(chat) for chat in rebuilt] == [shape(wanted)] * 12
    assert [len(unit.files) for unit in planned(tmp_path)[0]] == [3, 1]


def test_every_row_of_a_flat_table_is_accounted_for(tmp_path):
    def row(key, parent):
        return {"message_id": key, "parent_id": parent, "role": "assistant" if parent else "prompter", "text": str(key)}

    links = [(2, 1), (1, None), (3, 99), (4, 3), (2, 1), (5, 6), (6, 5), (None, 1)]
    path = write_jsonl(tmp_path / "a.jsonl", [row(*link) for link in links])
    records_by_line = {entry.line: entry.record for entry in entries(path)}
    assert shape(records_by_line.pop(2)) == [("1", -1), ("2", 0)]
    reasons = {line: refusal.reason for line, refusal in records_by_line.items()}
    assert reasons == {3: "orphan", 5: "duplicate_id", 6: "cycle", 7: "cycle", 8: "missing_field"}
    assert f"{path}:4" in records_by_line[3].detail


def test_the_real_flat_table_gives_the_real_trees(shared):
    table = records(shared / "data/oasst1_en_validation.jsonl", split_bytes=100_000)
    trees = records(shared / "data/oasst1_en_validation.trees.jsonl")
    assert [chat.messages for chat in table if chat != "orphan"] == [chat.messages for chat in trees]
