"""Each kind of refusal gives a remedy, and the input is read once that is followed."""

import gzip
import io
import json
import re
import tarfile
import zipfile

import openpyxl
import pytest

from raysft.errors import RaysftError, Reject
from tests.formats.runs import run
from tests.reading.entries import entries, records, turns
from tests.support import chat, write_jsonl

PAIR = [("user", "Q"), ("assistant", "A")]
LINE = '{"prompt": "Q", "completion": "A"}'
ASK, ANSWER = chat("Q", "A")["messages"]
ROOT = {"message_id": "m", "role": "prompter", "text": "Q"}
REPLY = {"message_id": "n", "parent_id": "m", "role": "assistant", "text": "A"}
TREE = {"role": "prompter", "text": "Q", "replies": [{"role": "assistant", "text": "A"}] * 2}


@pytest.fixture
def through(tmp_path, tiny_tokenizer):
    return lambda row, **keys: run(write_jsonl(tmp_path / "a.jsonl", [row]), tiny_tokenizer, "qwen2_5", **keys)


def answered(**keys):
    return {"messages": [ASK, ANSWER | keys]}


def calling(**function):
    return {"messages": [ASK, ANSWER | {"tool_calls": [{"function": function}]}]}


def cut(**response):
    return {"request": {"messages": [ASK]}, "response": response}


@pytest.mark.parametrize(
    ("row", "key", "number"),
    [
        ({"messages": [ASK, ANSWER | {"role": "clerk"}]}, "role_names", 0),
        ({"title": "T", "content": "A"}, "field_names", 0),
        ({"lesson": 1, "pairs": [{"question": "Q", "answer": "A"}]}, "field_names", 0),
        ({"question": "Q", "answer_fitting": "A", "answer_not_fitting": "B"}, "field_names", 0),
        ({"messages": [ASK], "expected_answer": "A"}, "field_names", 0),
        ({"input": [ASK], "expected_answer": "A"}, "field_names", 0),
        (chat("Q", "X", "R", "A", turn_mask=[0, 1]), "field_names", 0),
        (chat("Q", "X", "R", "A", turn_mask=[True, False]), "field_names", 1),
        (chat("Q", "A", tools=["Sorter"]), "ignore_keys", 0),
        ({"request": chat("Q", "A", tools=[{"title": "f"}])}, "ignore_keys", 0),
        (answered(tools=["Sorter"]), "ignore_keys", 0),
        (chat("Q", "A", image="python:3.12"), "ignore_keys", 0),
        (answered(image="python:3.12"), "ignore_keys", 0),
        (cut(choices=[{"message": ANSWER, "finish_reason": "length"}]), "ignore_keys", 0),
        (cut(**ANSWER, stop_reason="max_tokens"), "ignore_keys", 0),
        (cut(output=[ANSWER], incomplete_details={"reason": "max_output_tokens"}), "ignore_keys", 0),
        (cut(candidates=[{"content": {"parts": ["A"]}, "finishReason": "MAX_TOKENS"}]), "ignore_keys", 0),
        (
            {"messages": [ASK], "choices": [{"message": ANSWER}, {"message": ANSWER | {"content": "some words " * 9}}]},
            "ignore_keys",
            0,
        ),
        ({"input": [ASK], "ideal": ["A", "some words " * 9]}, "ignore_keys", 0),
    ],
)
def test_pasted_recipe_keys_train_the_answer_alone(through, row, key, number):
    remedy = through(row).remedy(key, number)
    after = through(row, **remedy)
    assert [re.sub(r"<\|\w+\|>", "", text) for text in after.trained] == ["A"] and not after.problems
    assert after.unread.keys().isdisjoint(remedy[key])


def limit(name):
    return f"`limits.{name}` allows more", {"limits": {name: 1}}, {"limits": {name: 1000}}


@pytest.mark.parametrize(
    ("row", "words", "before", "after"),
    [
        (chat("Q", "A"), *limit("depth")),
        (chat("Q", "A"), *limit("record_bytes")),
        (TREE, *limit("paths")),
        (chat("Q", "A", weight=0), "list it in `ignore_keys`", {}, {"ignore_keys": ["weight"]}),
        (chat("Q", "A", weight=3), "list it in `ignore_keys`", {}, {"ignore_keys": ["weight"]}),
        (chat("Q", "A", weights=[1, 0, 1]), "list the key in `ignore_keys`", {}, {"ignore_keys": ["weights"]}),
        (chat("Q", "A", "R"), "--train-on all", {}, {"train_on": "all"}),
        (
            {"messages": [{"x": "user", "y": "Q"}, {"x": "assistant", "y": "A"}]},
            "`field_names: {x: role, y: content}`",
            {},
            {"field_names": {"x": "role", "y": "content"}},
        ),
        (
            {"messages": [ASK, {"role": "assistant", "y": "A"}]},
            "map its name in `field_names`",
            {},
            {"field_names": {"y": "content"}},
        ),
        (
            {"prompt": "Q", "y": "A"},
            "map it in `field_names`",
            {"format": "alpaca"},
            {"format": "prompt-completion", "field_names": {"y": "completion"}},
        ),
        (
            {"messages": [ASK, {"type": "ai", "y": "A"}]},
            "map its text's name to `content`",
            {},
            {"field_names": {"y": "content"}},
        ),
        (
            {"x": "Q", "output": "A"},
            "map it in `field_names`",
            {"format": "open-llama"},
            {"format": "open-llama", "field_names": {"x": "instruction"}},
        ),
        (
            {
                "dataset": "sharegpt_90K",
                "conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A", "weight": 0.5}],
            },
            "Use --format sharegpt",
            {},
            {"format": "sharegpt"},
        ),
    ],
)
def test_the_option_that_a_message_names_ends_it(through, row, words, before, after):
    assert words in through(row, **before).messages
    mended = through(row, **after)
    assert words not in mended.messages and not mended.problems
    assert any("A<|im_end|>" in text for text in mended.trained)


def stretch(last):
    return answered(train_detail=[{"begin_offset": 0, "end_offset": last, "train": True}])


CALLED = calling(name="f", arguments="{}")["messages"]
RESULT = {"role": "tool", "content": "R"}


def choice(answer):
    return {"question": "Q", "options": ["x", "y"], "answer": answer}


@pytest.mark.parametrize(
    ("row", "words", "edited"),
    [
        ({"prompt": "", "completion": "A"}, "Fill it in", json.loads(LINE)),
        ({"prompt": "Q", "completion": ["A", "B"]}, "Keep one", {"prompt": "Q", "completion": ["A"]}),
        ({"messages": [[ASK, ANSWER]]}, "a record of its own", {"messages": [ASK, ANSWER]}),
        (choice(2), "Write the option's letter", choice("A")),
        (calling(name="f", arguments="{"), "mend them", calling(name="f", arguments="{}")),
        ({"messages": [*CALLED, ANSWER]}, "Add the `tool` message", {"messages": [*CALLED, RESULT, ANSWER]}),
        (calling(arguments="{}"), "needs a function with a `name`", calling(name="f", arguments="{}")),
        (chat("Q", "A", tools="[f]"), "Write it as JSON", chat("Q", "A", tools='[{"name": "f"}]')),
        (
            answered(content=[{"type": "verse", "text": "A"}]),
            '"type": "text"',
            answered(content=[{"type": "text", "text": "A"}]),
        ),
        (answered(content=["A", {"type": "image"}]), "Remove such records or parts", answered(content=["A"])),
        (stretch(-1), "`end_offset` is the last character", stretch(0)),
        (answered(weight=-1), "a loss weight of 0 or more", answered(weight=1)),
        (chat("Q", "A", weights=[1, 1, 1]), "one for each message", chat("Q", "A", weights=[0, 1])),
        (
            {"prompt": "Q", "completions": ["A"], "labels": []},
            "Give one each",
            {"prompt": "Q", "completions": ["A"], "labels": [True]},
        ),
        ({"segments": [{"text": "Q A"}]}, "a `label` of true or false", {"segments": [{"text": "Q A", "label": True}]}),
        ({"input_ids": [5, 6], "labels": [6]}, "Give one for each id", {"input_ids": [5, 6], "labels": [-100, 6]}),
        ({"input_ids": [5, 6], "labels": [7, 7]}, "its token's id, or -100", {"input_ids": [5, 6], "labels": [5, 6]}),
        ({"text": "<|im_start|>narrator\nQ"}, "Give the chat as `messages`", chat("Q", "A")),
        (chat("Q", "A", "B"), "give it the role `assistant`", {"messages": [ASK, ANSWER, ANSWER]}),
    ],
)
def test_the_edit_that_a_message_asks_for_ends_it(through, row, words, edited):
    assert words in through(row).messages
    mended = through(edited)
    assert mended.trained and not mended.messages


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def workbook(*sheets):
    book = openpyxl.Workbook()
    data = io.BytesIO()
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    book.save(data)
    return data.getvalue()


def refusals(path):
    try:
        return " ".join(entry.record.detail for entry in entries(path) if isinstance(entry.record, Reject))
    except RaysftError as error:
        return str(error)


TABLE = [["prompt", "completion"], ["Q", "A"]]


@pytest.mark.parametrize(
    ("name", "content", "words", "edited"),
    [
        ("a.json", '[{"prompt": "Q\n", "completion": "A"}]', 'write \\" and \\n', f"[{LINE}]".replace("Q", "Q\\n")),
        ("a.json", f"[{LINE}", "mend that record", f"[{LINE}]"),
        ("a.json", f"Here it is\n[{LINE}]", "Remove it", f"[{LINE}]"),
        ("a.json", f'{{"train": [{LINE}], "test": [{LINE}]}}', "Save each list to a file", f"[{LINE}]"),
        ("a.jsonl", LINE.replace("Q", "Q\\ud83d"), "half of a surrogate pair", LINE),
        ("a.jsonl", LINE.replace("Q", "Qé").encode("cp1252"), "Save the file as UTF-8", LINE.replace("Q", "Qé")),
        ("a.jsonl.gz", gzip.compress(LINE.encode())[:-9], "download it again", gzip.compress(LINE.encode())),
        ("a.csv", "Q,A\n", "Add a header such as `prompt,completion`", "prompt,completion\nQ,A\n"),
        ("a.csv", "prompt,prompt,completion\nQ,Q,A\n", "Rename or remove one", "prompt,copy,completion\nQ,Q,A\n"),
        ("a.csv", "prompt,completion\nQ, too,A\n", "Put quotes around a cell", 'prompt,completion\n"Q, too",A\n'),
        ("a.csv", 'prompt,completion\n"Q "x" y",A\n', "double it", 'prompt,completion\n"Q ""x"" y",A\n'),
        ("a.xlsx", workbook(TABLE, TABLE[1:]), "To read it, add one", workbook(TABLE, TABLE)),
        ("a.jsonl", lines(ROOT, REPLY, REPLY), "Remove one", lines(ROOT, REPLY)),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_the_edit_that_a_files_refusal_asks_for_ends_it(tmp_path, name, content, words, edited):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    assert words in refusals(path)
    path.write_bytes(edited if isinstance(edited, bytes) else edited.encode())
    assert not refusals(path)
    assert {(pairs[0][1][0], pairs[1][1]) for pairs in map(turns, records(path))} == {("Q", "A")}


def test_a_table_with_other_columns_is_read_once_they_are_mapped(tmp_path):
    (tmp_path / "a.csv").write_text("x,y\nQ,A\n")
    assert 'A row has row["x"], row["y"].' in refusals(tmp_path / "a.csv")
    assert turns(records(tmp_path / "a.csv", field_names={"x": "prompt", "y": "completion"})[0]) == PAIR


def test_the_glob_that_is_offered_reads_files_of_any_name(tmp_path):
    (tmp_path / "shard-0").write_text(LINE)
    glob = re.search("any name: '(.*)'", refusals(tmp_path))[1]
    assert [turns(record) for record in records(glob)] == [PAIR]


@pytest.mark.parametrize(("opener", "add"), [(tarfile.TarFile, "add"), (zipfile.ZipFile, "write")])
def test_an_archive_is_read_once_it_is_unpacked(tmp_path, opener, add):
    (tmp_path / "a.jsonl").write_text(LINE)
    with opener(tmp_path / "packed", "w") as archive:
        getattr(archive, add)(tmp_path / "a.jsonl", "a.jsonl")
    assert "Unpack it" in refusals(tmp_path / "packed")
    with opener(tmp_path / "packed") as archive:
        archive.extractall(tmp_path / "out")
    assert [turns(record) for record in records(tmp_path / "out")] == [PAIR]


def test_rows_of_a_flat_table_among_trees_are_rebuilt_in_a_file_of_their_own(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [TREE] * 40 + [ROOT, REPLY])
    assert "to a file of their own" in refusals(path)
    write_jsonl(tmp_path / "a.jsonl", [TREE] * 40)
    write_jsonl(tmp_path / "b.jsonl", [ROOT, REPLY])
    assert not refusals(tmp_path) and len(records(tmp_path)) == 41
