"""These tests cover `group_by`, and the rows that are gathered without it."""

import gzip
import json
import random
import re
from collections import defaultdict
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raysft.errors import RaysftError, UsageError
from raysft.reading.gathering import table
from tests.accounting.decoded import answers, texts
from tests.inspecting.conftest import prepared, raysft  # noqa: F401
from tests.reading.entries import entries, planned, records
from tests.support import chat, write_jsonl


def turns(key, chats, length=4):
    """Return the rows of chats that take turns with each other."""
    roles = ["user", "assistant"]
    return [
        {key: chat_id, "role": roles[index % 2], "content": f"{chat_id}.{index}"}
        for index in range(length)
        for chat_id in range(chats)
    ]


def contents(path, **keys):
    return [
        record if isinstance(record, str) else [message.content for message in record.messages]
        for record in records(path, **keys)
    ]


def whole(chats, length=4):
    return [[f"{chat_id}.{index}" for index in range(length)] for chat_id in range(chats)]


def test_rows_that_share_any_key_are_one_group_as_a_search_in_memory_finds(monkeypatch):
    monkeypatch.setattr(table, "_CACHED_KEYS", 7)
    draw = random.Random(0)
    keys = [[bytes([draw.randrange(250)]) for _ in range(draw.choice([0, 1, 1, 1, 2, 3]))] for _ in range(300)]
    rows_with_key = defaultdict(list)
    for index, row_keys in enumerate(keys):
        for key in row_keys:
            rows_with_key[key].append(index)
    wanted = []
    seen = set()
    for index in range(len(keys)):
        if index in seen:
            continue
        group = [index]
        for member in group:
            group += {other for key in keys[member] for other in rows_with_key[key]} - set(group)
        seen.update(group)
        wanted.append(sorted(group))
    rows = [(table.StoredRow("a", index, b""), row_keys) for index, row_keys in enumerate(keys)]
    assert [[row.line for row in group.rows] for group in table.gather_groups(rows)] == wanted


@pytest.mark.parametrize(("key", "options"), [("ticket", {"group_by": "ticket"}), ("Conversation ID", {})])
def test_a_chat_is_gathered_across_files_containers_and_splits(tmp_path, key, options):
    rows = turns(key, 9)
    write_jsonl(tmp_path / "a.jsonl", rows[:10])
    (tmp_path / "b.json.gz").write_bytes(gzip.compress(json.dumps(rows[10:20]).encode()))
    pq.write_table(pa.Table.from_pylist(rows[20:30]), tmp_path / "c.parquet")
    lines = [",".join(map(str, row.values())) for row in rows[30:]]
    (tmp_path / "d.csv").write_text("\n".join([f"{key},role,content", *lines]))
    assert contents(tmp_path, split_bytes=200, **options) == whole(9)
    assert [entry.line for entry in entries(tmp_path, **options)] == list(range(1, 10))


def test_a_file_of_bare_messages_is_one_chat(tmp_path):
    for name in "ab":
        write_jsonl(tmp_path / f"{name}.jsonl", chat(name, "A")["messages"])
    assert contents(tmp_path) == [["a", "A"], ["b", "A"]]


@pytest.mark.parametrize(
    "rows",
    [
        [{"text": "Q", "author": "human"}, {"text": "A", "author": "ai"}],
        [{"role": "a cook", "input": "Q", "output": "A", "text": "Q A"}] * 2,
    ],
)
def test_whole_records_that_name_a_speaker_stay_apart(tmp_path, rows):
    results = records(write_jsonl(tmp_path / "a.jsonl", rows))
    assert len(results) == 2 and not any(isinstance(record, str) for record in results)


def test_chats_whose_ids_never_repeat_are_read_in_parallel(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [chat("Q", "A", conversation_id=index) for index in range(50)])
    units = planned(path, split_bytes=1000)[0]
    assert len(units) > 3 and not any(unit.grouping for unit in units)


def test_a_rating_that_all_rows_of_a_chat_have_is_the_chat_s(tmp_path):
    rows = [row | {"resolved": row["chat_id"] == 1} for row in turns("chat_id", 2)]
    assert contents(write_jsonl(tmp_path / "a.jsonl", rows)) == ["undesirable", whole(2)[1]]


def test_rows_that_name_their_parents_are_a_tree(tmp_path):
    links = [(2, 1, "assistant"), (1, None, "user"), (3, 1, "assistant")]
    rows = [{"id": node, "parent_id": parent, "role": role, "content": str(node)} for node, parent, role in links]
    [tree] = records(write_jsonl(tmp_path / "a.jsonl", rows))
    assert [(message.content, message.parent) for message in tree.messages] == [("1", -1), ("2", 0), ("3", 0)]


def test_no_turn_is_read_after_a_row_that_cannot_be(tmp_path):
    lines = [json.dumps(row) for row in turns("session_id", 1, 6)]
    lines[2] = lines[2][:-5]
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    assert contents(tmp_path) == [["0.0", "0.1"], "orphan", "invalid_json"]


def test_a_group_past_the_limit_is_rejected_and_the_others_are_read(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", turns("chat_id", 2, 2) + turns("chat_id", 1, 40))
    assert contents(path, limits={"record_bytes": 500}) == ["too_large", ["1.0", "1.1"]]


def test_a_misspelt_key_is_refused(tmp_path):
    with pytest.raises(UsageError, match=r"names `tiket`.* Did you mean `ticket`\?"):
        records(write_jsonl(tmp_path / "a.jsonl", turns("ticket", 2)), group_by="tiket")


def test_a_key_that_parts_the_rows_or_numbers_that_fall_are_doubts(prepared):  # noqa: F811
    path = write_jsonl(Path("a.jsonl"), turns("ticket", 2, 2))
    with pytest.raises(RaysftError, match=r"--allow several_chats.* --group-by"):
        prepared(path)
    assert answers(prepared(path, group_by="ticket")) == ["0.1", "1.1"]
    write_jsonl(Path(path), [row | {"turn": 9 - index} for index, row in enumerate(turns("chat_id", 1))])
    with pytest.raises(RaysftError, match="out_of_order"):
        prepared(path, overwrite=True)


def in_files(*files):
    Path("days").mkdir(exist_ok=True)
    for number, rows in enumerate(files):
        write_jsonl(Path(f"days/{number}.jsonl"), rows)
    return "days"


def test_an_id_that_each_file_may_count_afresh_is_a_doubt(prepared):  # noqa: F811
    path = in_files(turns("chat_id", 2, 2), turns("chat_id", 2, 2))
    with pytest.raises(RaysftError, match=r"--allow id_across_files.* --group-by __file__,chat_id\."):
        prepared(path)
    assert prepared(path, group_by="__file__,chat_id").counts["kept"] == 4
    assert prepared(path, allow=["id_across_files"], overwrite=True).counts["kept"] == 2
    assert prepared(path, group_by="chat_id", overwrite=True).counts["kept"] == 2


def test_a_chat_that_plainly_goes_on_in_the_next_file_is_no_doubt(prepared):  # noqa: F811
    rows = turns("chat_id", 2, 4)
    in_order = sorted(rows, key=lambda row: row["chat_id"])
    numbered = [row | {"turn": index // 2} for index, row in enumerate(rows)]
    with_uuids = [row | {"chat_id": str(row["chat_id"]) * 32} for row in rows]
    for whole_table, cut in [(in_order, 6), (numbered, 4), (with_uuids, 4)]:
        assert prepared(in_files(whole_table[:cut], whole_table[cut:]), overwrite=True).counts["kept"] == 2


def test_a_transform_gets_the_rows_of_a_group_and_where_picks_among_them(raysft, tiny_tokenizer):  # noqa: F811
    write_jsonl(Path("a.jsonl"), [{"meta": {"case": index % 2}, "line": f"L{index}", "n": index} for index in range(8)])
    Path("edit.py").write_text("def edit(group): return {'messages': [row['line'] for row in group['rows']]}")
    done = raysft(
        "inspect", "a.jsonl", "--model", tiny_tokenizer, "--group-by", "meta.case", "--transform", "edit.py:edit"
    )
    assert re.findall(r"⟦(L\d)", done.out) == ["L2", "L6", "L3", "L7"]
    write_jsonl(Path("b.jsonl"), turns("session_id", 2))
    done = raysft("inspect", "b.jsonl", "--model", tiny_tokenizer, "--where", "content < '0.2'")
    assert re.findall(r"⟦(\d\.\d)", done.out) == ["0.1"]


def test_scored_rows_and_rows_in_memory_are_gathered_too(prepared):  # noqa: F811
    rows = [
        {"case": index % 3, "prompt": f"Q{index % 3}", "response": f"A{index}", "score": index} for index in range(6)
    ]
    source = {"path": write_jsonl(Path("a.jsonl"), rows), "group_by": "case"}
    assert prepared(source, objective="preference", split_bytes=100).groups() == 3
    assert answers(prepared(turns("session_id", 2), out="other")) == ["0.1", "0.3", "1.1", "1.3"]


def test_ray_gives_the_samples_that_one_process_does(cluster, prepared):  # noqa: F811
    import ray.data

    rows = turns("session_id", 30)
    here = texts(prepared(write_jsonl(Path("a.jsonl"), rows), split_bytes=2000))
    on_ray = prepared(ray.data.from_items(rows, override_num_blocks=3), split_bytes=2000, out="other")
    assert len(here) == 30 and sorted(texts(on_ray)) == sorted(here)
