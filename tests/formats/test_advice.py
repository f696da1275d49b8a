"""A mapping is advised only once it has read the first records whole. Otherwise a transform is."""

import re
import shlex
from pathlib import Path

import pytest
import yaml

from tests.inspecting.conftest import raysft  # noqa: F401
from tests.reading.entries import entries, records, turns
from tests.support import write_jsonl

LONG = "A second text that is long enough to matter."


def advice(folder, rows, **keys):
    return entries(write_jsonl(folder / "a.jsonl", rows), **keys)[0].record.detail


def test_a_mapping_comes_with_the_first_sample_that_it_gives(tmp_path):
    message = advice(tmp_path, [{"id": 1, "user_query": "Q", "bot_reply": "A"}])
    assert "It gives user: 'Q', assistant (trained): 'A'." in message
    keys = yaml.safe_load(re.search("`(field_names: .*?)`", message)[1])
    assert turns(records(tmp_path, **keys)[0]) == [("user", "Q"), ("assistant", "A")]


@pytest.mark.parametrize("other", [{"notes": LONG}, {"better": 0}, {"meta": {"rating": 1}}, {"reply_2": "B"}])
def test_no_mapping_is_advised_that_leaves_a_text_or_a_verdict_unread(tmp_path, other):
    rows = [{"user_query": "Q", "bot_reply": "A"} | dict.fromkeys(other), {"user_query": "Q", "bot_reply": "A"} | other]
    message = advice(tmp_path, rows)
    assert "field_names: {" not in message and "--transform edit.py:edit" in message


def test_a_label_is_not_taken_for_a_missing_prompt(tmp_path):
    assert "field_names: {" not in advice(tmp_path, [{"chosen": "A", "rejected": "B", "fold": "3"}])


def test_under_preference_no_prompt_and_completion_are_advised(tmp_path):
    message = advice(tmp_path, [{"user_query": "Q", "bot_reply": "A"}], objective="preference")
    assert "completion" not in message and '"chosen": ..., "rejected": ...' in message
    message = advice(tmp_path, [{"user_query": "Q", "bad_reply": "B", "good_reply": "A"}], objective="preference")
    assert "{user_query: prompt, good_reply: chosen, bad_reply: rejected}" in message and "(scored 1): 'A'" in message


@pytest.mark.parametrize(
    ("rows", "fills", "trained"),
    [
        ([{"task": {"question": "Q", "answer1": "no", "answer2": "yes"}, "side": "right"}], ['row["side"]'], "yes"),
        ([{"x": "Q", "y": {"z": "yes"}}], ['row["x"]', 'row["y"]["z"]'], "yes"),
        (
            [{"thread_id": 1, "by": by, "body": body} for by, body in [("user", "Q"), ("assistant", "yes")]],
            ['row["by"]', 'row["body"]'],
            "yes",
        ),
    ],
)
def test_the_transform_works_once_it_is_filled_in(raysft, tiny_tokenizer, rows, fills, trained):  # noqa: F811
    write_jsonl(Path("a.jsonl"), rows)
    done = raysft("validate", "a.jsonl")
    message = " ".join((done.out + done.err).split())
    code = re.search("`(def edit.*?)`", message)[1]
    for fill in fills:
        assert fill in message
        code = code.replace("...", fill, 1)
    Path("edit.py").write_text(code)
    command = shlex.split(re.search("`raysft (inspect .*?)`", message)[1])
    assert raysft(*command, "--model", tiny_tokenizer).out.count(f"⟦{trained}⟪") == 1


def test_the_transform_for_a_list_of_calls_gives_tool_calls(tmp_path):
    rows = [{"user_query": "Q", "api_calls": [{"api": "tide", "with": {"port": "Hull"}}, {"api": "moon", "with": {}}]}]
    message = advice(tmp_path, rows)
    assert "a record of each item" not in message
    code = re.search("`(def edit.*?)`", message)[1].replace("...", 'call["api"]', 1).replace("...", 'call["with"]', 1)
    defined = {}
    exec(code, defined)
    [record] = records(write_jsonl(tmp_path / "edited.jsonl", map(defined["edit"], rows)))
    calls = [call["function"] for call in record.messages[-1].tool_calls]
    assert calls == [{"name": "tide", "arguments": {"port": "Hull"}}, {"name": "moon", "arguments": {}}]


def test_a_row_that_a_transform_gave_is_not_advised_on_as_the_files_own(raysft):  # noqa: F811
    write_jsonl(Path("a.jsonl"), [{"x": "Q", "y": "A"}])
    Path("edit.py").write_text('def edit(row): return {"prompt": row["x"], "z": row["y"]}')
    message = " ".join(raysft("validate", "a.jsonl", "--transform", "edit.py:edit").out.split())
    assert 'The transform gave this row, which has row["prompt"], row["z"].' in message
    assert "Save this as edit.py" not in message


def test_one_damaged_record_among_sound_ones_gets_no_transform(tmp_path):
    rows = [{"prompt": "Q"} | {"note": "A"}, *[{"prompt": "Q", "completion": "A"}] * 3]
    assert "--transform" not in advice(tmp_path, rows)


def test_a_list_is_named_whole_and_an_image_is_kept(tmp_path):
    message = advice(tmp_path, [{"scan": "a.png", "pages": {"items": [{"x": "Q", "y": "A"}] * 2}, "tags": ["a", "b"]}])
    assert "[0]" not in message and '{"image": row["scan"], ' in message
    assert 'row["pages"]["items"] (a list of objects with "x", "y")' in message and "return a list" in message


def test_no_mapping_is_advised_that_leaves_an_image_out(tmp_path):
    assert "field_names: {" not in advice(tmp_path, [{"user_query": "Q", "bot_reply": "A", "scan": "a.png"}])


@pytest.mark.parametrize("flags", [[], ["--group-by", "thread_id"]])
def test_rows_that_share_an_id_are_not_advised_to_overwrite_their_transform(raysft, flags):  # noqa: F811
    write_jsonl(Path("a.jsonl"), [{"thread_id": 1, "by": "user", "x": "Q"}, {"thread_id": 1, "by": "bot", "x": "A"}])
    Path("edit.py").write_text("def edit(row): return row")
    output = " ".join(raysft("validate", "a.jsonl", "--transform", "edit.py:edit", *flags).out.split())
    assert "The transform gave" in output and "Save this as edit.py" not in output
