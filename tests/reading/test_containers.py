import bz2
import csv
import gzip
import io
import json
import pickle
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from raysft.errors import RaysftError, Reject
from raysft.reading.containers.arrays import as_lines
from raysft.reading.containers.lines import cut_lines
from raysft.reading.containers.rows import cut_placed_rows
from raysft.reading.excerpts import rows_of
from raysft.recipe.reading import Limits
from tests.reading.entries import entries, planned, records, splits, turns

AWKWARD = [
    'say "hi", then; stop',
    "back\\slash\\",
    "two\nlines",
    "]},{[",
    "café 你好 🙂",
    "a\u2028b",
    "tab\there",
    "007",
]
ROWS = [{"prompt": f"{index} {text}", "completion": text} for index, text in enumerate(AWKWARD * 5)]
WANTED = [[("user", row["prompt"]), ("assistant", row["completion"])] for row in ROWS]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(delimiter=",", header=("prompt", "completion"), newline="\n"):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator=newline).writerows([header, *(row.values() for row in ROWS)])
    return text.getvalue()


def columnar(kind, rows=ROWS):
    data = pa.Table.from_pylist(rows)
    sink = io.BytesIO()
    if kind == "parquet":
        pq.write_table(data, sink, row_group_size=7)
    else:
        with getattr(pa.ipc, kind)(sink, data.schema) as writer:
            writer.write_table(data, max_chunksize=7)
    return sink.getvalue()


def frames(compress, text=LINES):
    data = text.encode()
    return b"".join(compress(data[index : index + 300]) for index in range(0, len(data), 300))


def saved(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return tmp_path / name


FILES = {
    "plain.jsonl": LINES,
    "lines.json": LINES,
    "no-extension": LINES,
    "bom.jsonl": "\ufeff" + LINES,
    "joined-boms.jsonl": LINES.replace('{"prompt"', '\ufeff{"prompt"'),
    "crlf.jsonl": LINES.replace("\n", "\r\n"),
    "cr.jsonl": LINES.replace("\n", "\r"),
    "no-last-newline.jsonl": LINES[:-1],
    "closing-commas.jsonl": LINES.replace("}\n", ",},\n"),
    "utf-16.jsonl": LINES.encode("utf-16"),
    "utf-16-be.jsonl": ("\ufeff" + LINES).encode("utf-16-be"),
    "utf-32.jsonl": LINES.encode("utf-32"),
    "keys.jsonl": LINES.replace('"prompt"', '"Prompt"').replace('"completion"', '"COMPLETION "'),
    "nan.jsonl": LINES.replace('{"prompt"', '{"score": NaN, "prompt"'),
    "indented.jsonl": "".join(json.dumps(row, indent=2) + "\n" for row in ROWS),
    "array.json": json.dumps(ROWS),
    "array.jsonl": json.dumps(ROWS),
    "indented.json": "\ufeff" + json.dumps(ROWS, indent=2).replace("\n", "\r\n"),
    "closing-comma.json": json.dumps(ROWS)[:-1] + ",]",
    "two-arrays.json": json.dumps(ROWS[:9]) + "\n" + json.dumps(ROWS[9:]),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS, "note": "x"}, indent=1),
    "utf-16.json": json.dumps(ROWS, ensure_ascii=False).encode("utf-16"),
    "members.jsonl.gz": frames(gzip.compress),
    "frames.jsonl.zst": frames(zstandard.compress),
    "skippable.jsonl.zst": b"\x50\x2a\x4d\x18\x01\0\0\0x" + frames(zstandard.compress),
    "streams.jsonl.bz2": frames(bz2.compress),
    "gzip-misnamed.jsonl": gzip.compress(LINES.encode()),
    "plain-misnamed.jsonl.gz": LINES,
    "array.json.zst": frames(zstandard.compress, json.dumps(ROWS)),
    "plain.csv": table(),
    "excel.csv": "\ufeff" + table(";", ("Prompt", "Completion"), "\r\n"),
    "titled.csv": "Text\nExported today, by the team\n,\n" + table() + ",\n\n",
    "cr.csv": table().replace("\n", "\r").replace("two\rlines", "two\nlines"),
    "commented.json": "// exported today\n" + json.dumps(ROWS, indent=1),
    "sep.csv": "sep=;\n" + table(";"),
    "tabs.tsv": table("\t"),
    "excel.txt": table("\t", newline="\r\n").encode("utf-16"),
    "packed.csv.gz": gzip.compress(table().encode()),
    "data.parquet": columnar("parquet"),
    "packed.parquet.gz": gzip.compress(columnar("parquet")),
    "file.arrow": columnar("new_file"),
    "stream.arrow": columnar("new_stream"),
}


@pytest.mark.parametrize("name", FILES)
def test_every_container_gives_the_same_records_at_any_split_size(tmp_path, name):
    path = saved(tmp_path, name, FILES[name])
    for size in (None, 64, 333):
        results = entries(path, split_bytes=size)
        assert [turns(entry.record) for entry in results] == WANTED
        assert [(entry.source, entry.line) for entry in results] == [
            (str(path), index + 1) for index in range(len(ROWS))
        ]
        assert sum(unit.size for unit in planned(path, split_bytes=size)[0]) == path.stat().st_size
    assert len(splits(path, split_bytes=333)) > 3


def test_wide_text_with_no_byte_order_mark_is_refused_with_a_remedy_that_works(tmp_path):
    path = saved(tmp_path, "a.jsonl", LINES.encode("utf-16-le"))
    with pytest.raises(RaysftError, match="`encoding: utf-16-le`"):
        entries(path)
    assert [turns(entry.record) for entry in entries(path, encoding="utf-16-le")] == WANTED


@pytest.mark.parametrize("name", ["members.jsonl.gz", "array.json", "plain.csv", "stream.arrow", "utf-16.jsonl"])
def test_a_file_that_cannot_be_divided_is_streamed_as_splits_that_travel(tmp_path, name):
    path = saved(tmp_path, name, FILES[name])
    (unit,), _, _ = planned(path, split_bytes=333)
    streamed = splits(path, split_bytes=333)
    assert unit.streamed and not unit.is_byte_range
    assert pickle.loads(pickle.dumps(streamed)) == streamed == splits(path, split_bytes=333)
    assert [split.index for split in streamed] == list(range(len(streamed)))
    assert len({split.digest for split in streamed}) == len(streamed)
    assert sum(split.size for split in streamed) == unit.size


@pytest.mark.parametrize(
    "name", ["members.jsonl.gz", "frames.jsonl.zst", "streams.jsonl.bz2", "data.parquet", "file.arrow", "stream.arrow"]
)
@pytest.mark.parametrize("kept", [0, 5, 100, -8, -1])
def test_a_cut_off_archive_is_an_error_that_names_it(tmp_path, name, kept):
    with pytest.raises(RaysftError, match=f"{name}.*(cut off|damaged)"):
        entries(saved(tmp_path, name, FILES[name][:kept]))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("cut.json", json.dumps(ROWS[:3])[:-1], "never closed"),
        ("cut.json", json.dumps(ROWS[:3])[:-9], "record 3 lacks"),
        ("quote.json", json.dumps(ROWS, indent=1).replace('"4 ', '"4" '), "record 5 has a stray quote"),
        ("lists.json", json.dumps({"train": ROWS, "test": ROWS}), "more than one list"),
        ("cut.jsonl", LINES.encode("utf-16")[:-1], "cut.jsonl:40: not valid utf-16"),
        ("bare.csv", "How are you?,Fine.\n1,2\n", "no header row names a known column"),
        ("twice.csv", "prompt,completion,prompt\na,b,c\n", "`prompt` occurs twice"),
        ("book.xlsx", b"PK\x03\x04rest", "Excel workbook"),
        ("lfs.parquet", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("noise.jsonl", b"\x93NUMPY\x01\x00v\x00", "not text"),
    ],
)
def test_a_file_that_cannot_be_read_whole_says_why(tmp_path, name, content, message):
    with pytest.raises(RaysftError, match=message):
        entries(saved(tmp_path, name, content))


@pytest.mark.parametrize("size", [None, 64, 65, 100])
def test_a_malformed_line_is_rejected_at_its_line_and_the_rest_go_on(tmp_path, size):
    good = b'{"prompt": "a", "completion": "b"}'
    lines = [
        b"Export of today",
        good,
        b"",
        b"  ",
        good[:-3],
        b"7",
        good.replace(b"b", b"\xe9"),
        good.replace(b"b", b"\\ud83d"),
        good,
    ]
    results = entries(saved(tmp_path, "a.jsonl", b"\n".join(lines)), split_bytes=size)
    assert [(entry.line, getattr(entry.record, "reason", "kept")) for entry in results] == [
        *[(1, "invalid_json"), (2, "kept"), (5, "invalid_json"), (6, "wrong_type")],
        *[(7, "invalid_encoding"), (8, "invalid_encoding"), (9, "kept")],
    ]


def test_a_malformed_element_of_an_array_is_rejected_alone(tmp_path):
    results = records(saved(tmp_path, "a.json", '[{"text": "a"}, {"text": oops}, 3, {"text": "b"}]'))
    assert [getattr(record, "prompt", record) for record in results] == ["a", "invalid_json", "wrong_type", "b"]


def test_a_malformed_row_of_a_table_swallows_no_other(tmp_path):
    text = 'prompt,completion\na,b\n"open,c\nd,e\nf,g,h\n"i","j"\nprompt,completion\nk\n5" disk,l\n'
    results = [
        record if isinstance(record, str) else record.messages[0].content
        for record in records(saved(tmp_path, "a.csv", text))
    ]
    assert results == ["a", "invalid_row", "d", "invalid_row", "i", "repeated_header", "invalid_row", '5" disk']


def test_tsv_without_quoting_keeps_its_quotes(tmp_path):
    (chat,) = records(saved(tmp_path, "a.tsv", 'prompt\tcompletion\n"Hi," she said.\tok\n'))
    assert turns(chat)[0] == ("user", '"Hi," she said.')


def test_a_legacy_encoding_is_named_and_then_read(tmp_path):
    path = saved(tmp_path, "a.csv", "prompt,completion\ncafé,thé\n".encode("cp1252"))
    assert "encoding: cp1252" in entries(path)[0].record.detail
    assert turns(records(path, encoding="cp1252")[0]) == [("user", "café"), ("assistant", "thé")]


@pytest.mark.parametrize("spell", [json.dumps, repr])
def test_a_cell_may_hold_messages(tmp_path, spell):
    messages = [{"role": "user", "content": "it's"}, {"role": "assistant", "content": "so"}]
    path = saved(tmp_path, "a.csv", 'messages\n"' + spell(messages).replace('"', '""') + '"\n')
    assert turns(records(path)[0]) == [("user", "it's"), ("assistant", "so")]


@pytest.mark.parametrize("kind", ["parquet", "new_stream"])
def test_columns_gain_no_nulls(tmp_path, kind):
    def row(name, **arguments):
        call = {"role": "assistant", "tool_calls": [{"function": {"name": name, "arguments": arguments}}]}
        schema = {"name": name, "parameters": {"properties": {key: {"type": "integer"} for key in arguments}}}
        return {"messages": [{"role": "user", "content": "go"}, call], "tools": [schema]}

    rows = [row("up", height=3), row("left", steps=2)]
    as_json = records(saved(tmp_path, "a.json", json.dumps(rows)))
    assert records(saved(tmp_path, "a.bin", columnar(kind, rows))) == as_json
    assert as_json[1].messages[1].tool_calls[0]["function"]["arguments"] == {"steps": 2}


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.json", "a.csv", "a.parquet"])
def test_a_record_past_the_size_limit_is_rejected_alone(tmp_path, name):
    rows = [{"text": "a"}, {"text": "x" * 2_500_000}, {"text": "b"}]
    lines = "\n".join(map(json.dumps, rows)).encode()
    cells = "\n".join(["text", *(row["text"] for row in rows)])
    content = {"a.jsonl": lines, "a.jsonl.gz": gzip.compress(lines, 1), "a.json": json.dumps(rows), "a.csv": cells}
    path = saved(tmp_path, name, content.get(name) or columnar("parquet", rows))
    for size in (None, 500_000):
        results = entries(path, limits={"record_bytes": 1000}, split_bytes=size)
        assert [(entry.line, getattr(entry.record, "reason", None)) for entry in results] == [
            (1, None),
            (2, "too_large"),
            (3, None),
        ]
        assert [len(record.prompt) for record in records(path, split_bytes=size)] == [1, 2_500_000, 1]


def test_an_oversized_line_is_never_held_whole():
    blocks = [b'{"a": 1}\n', *[b"x" * 1000] * 1000, b'\n{"a": 3}']
    excerpts = list(cut_lines("f", blocks, 10_000, Limits(record_bytes=2000)))
    assert [(excerpt.kind, excerpt.first_line) for excerpt in excerpts] == [("lines", 1), ("refusal", 2), ("lines", 3)]


def test_placed_rows_keep_their_files_and_lines_across_gaps_and_refusals():
    places = [("a", 3), ("a", 4), ("a", 6), ("a", 9), ("a", 10), ("a", 2), ("b", 3), ("b", 50_000)]
    rows = [(file, line, Reject("invalid_row", "bad") if line == 10 else b"{}") for file, line in places]
    excerpts = list(cut_placed_rows(rows, size=100))
    assert [(excerpt.name, line) for excerpt in excerpts for line, _ in rows_of(excerpt, Limits())] == places
    assert [excerpt.first_line for excerpt in excerpts] == [3, 10, 2, 3, 50_000]


TEXTS = st.text('"\\[]{},\n a你', max_size=8)
VALUES = st.recursive(
    TEXTS | st.integers(0, 9),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3),
    max_leaves=6,
)


@given(st.lists(VALUES, max_size=5), st.sampled_from([None, 1]), st.integers(1, 9), st.integers(1, 40))
def test_the_array_cutter_agrees_with_json_wherever_blocks_end(values, indent, block, size):
    data = json.dumps(values, indent=indent, ensure_ascii=False).encode()
    limits = Limits()
    blocks = (data[index : index + block] for index in range(0, len(data), block))
    excerpts = cut_lines("f", as_lines("f", blocks, in_array=True), size, limits)
    assert [row for excerpt in excerpts for row in rows_of(excerpt, limits)] == list(enumerate(values, 1))


@given(st.sampled_from(sorted(FILES)), st.integers(0, 2000), st.integers(0, 3), st.binary(max_size=3))
def test_a_damaged_file_gives_entries_or_a_clear_error(tmp_path_factory, name, index, removed, inserted):
    data = FILES[name].encode() if isinstance(FILES[name], str) else FILES[name]
    index %= len(data)
    path = saved(tmp_path_factory.getbasetemp(), name, data[:index] + inserted + data[index + removed :])
    try:
        assert entries(path)
    except RaysftError as error:
        assert name in str(error)


def test_a_wrapped_list_is_read_at_any_depth_but_never_without_a_prompt_beside_it(tmp_path):
    rows = [{"prompt": "Q", "completion": "A"}] * 2
    path = tmp_path / "a.json"
    path.write_text(json.dumps({"dataset": {"name": "A set of two", "train": rows}}, indent=1))
    assert len(records(path)) == 2
    path.write_text(f"```json\n{path.read_text()}\n```\n")
    assert len(records(path)) == 2
    path.write_text(json.dumps({"prompt_version": "v2 final", "data": rows, "operating_system": "Ubuntu 24"}))
    assert [record.unread for record in records(path)] == [None, None]
    essay = "A long text.\n" * 20
    path.write_text(
        json.dumps({"System Prompt": "你是海盗。", "about": essay, "data": [*rows, rows[0] | {"about": "x"}]})
    )
    assert [turns(record)[0] for record in records(path)] == [("system", "你是海盗。")] * 3
    assert [record.unread["about"] for record in records(path)] == [essay, essay, "x"]
    path.write_text(json.dumps({"data": {"examples": rows}, "system_prompt": "Be brief."}))
    with pytest.raises(RaysftError, match=r"`system_prompt` stands after .* move it before"):
        records(path)


def test_a_row_with_a_word_that_is_also_a_key_is_no_header(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text(
        'ask_text,reply_text,split\nWhy?,So.,train\nHow?,"Thus:\nask it, answer, then wait a bit, done.",train\n'
    )
    assert ["ask_text, reply_text, split" in entry.record.detail for entry in entries(path)] == [True, True]


def test_a_link_in_a_tar_rejects_its_record(tmp_path):
    for name in ("1.txt", "2.txt", "1.png"):
        (tmp_path / name).write_text("A door.")
    (tmp_path / "2.png").hardlink_to(tmp_path / "1.png")
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        for name in ("1.png", "1.txt", "2.png", "2.txt"):
            tar.add(tmp_path / name, name)
    first, second = records(tmp_path / "a.tar")
    assert first.images and second == "invalid_row"
