"""Tests of rows that have two answers and a verdict, and of every form that a pair can take."""

import csv
import json
from pathlib import Path

import pytest

from raysft.errors import RaysftError
from tests.accounting.decoded import answers
from tests.inspecting.conftest import prepared  # noqa: F401
from tests.reading.entries import parsed, records
from tests.support import chat, write_jsonl

ASK, YES = chat("Q", "yes")["messages"]
NO = YES | {"content": "no"}
LETTERS = ("response_a", "response_b")
FROM_0 = ("response_0", "response_1")
FROM_1 = ("response1", "response2")


def ranking(record):
    """Return the texts of the prompt, and the score and text of each answer, best first."""
    start = min(answer.start for answer in record.answers)
    prompt = [message.content for message in record.messages[:start]]
    scored = []
    for answer in sorted(record.answers, key=lambda answer: -answer.score):
        texts = [record.messages[index].content for index in answer.indices(record)]
        scored.append((answer.score, " ".join(texts)))
    return prompt, scored


PAIR = ["Q"], [(1, "yes"), (0, "no")]


def judged(columns, **verdict):
    """Return a row whose second answer is the good one."""
    return {"prompt": "Q", columns[0]: "no", columns[1]: "yes", **verdict}


def for_each_label(labels, **values):
    """Return these keys once for each label, with the label in place of the X in their names."""
    return {key.replace("X", label): value for key, value in values.items() for label in labels}


@pytest.mark.parametrize(
    "row",
    [
        judged(FROM_0, prompt_source="s", better_response_id=1, safer_response_id=0)
        | for_each_label(
            "01", response_X_source="s", is_response_X_safe=False, response_X_severity_level=2, response_X_sha256="f"
        ),
        {"post_id": "p", "upvote_ratio": 0.9, "history": "Q", "human_ref_A": "yes", "human_ref_B": "no", "labels": 1}
        | for_each_label("AB", c_root_id_X="c", created_at_utc_X=5, score_X=3),
        {"domain": "d", "context": [ASK], "response1": "no", "response2": "yes", "overall_preference": 1}
        | {"individual_preference": [{"score": 1, "reasoning": "It is better.", "feedback1": "f"}]},
        judged(
            ("response_1", "response_2"), split="train", preference_strength=1, preference_statement="@Response 2 is."
        ),
        {"question_id": "q", "model_a": "oak", "model_b": "elm", "winner": "model_a", "judge": "j", "turn": 1}
        | {
            "conversation_a": [ASK, YES],
            "conversation_b": [ASK, NO],
            "anony": True,
            "toxic_chat_tag": {"flagged": False},
        },
        *(judged(LETTERS, winner=name) for name in ("B", " b ", "model_b", "Response B", "[[B]]", "B>A", "A << B")),
        *(judged(LETTERS, winner=name) for name in ("response_b", "right", "second", "B is much better", "yes", 2)),
        judged(LETTERS, chosen="B", rejected="A"),
        judged(LETTERS, answer="B"),
        judged(LETTERS, label="maths", less_preferred="A", preference_strength=3, winner="B"),
        judged(LETTERS, model_a="oak", model_b="elm", winner="elm"),
        judged(LETTERS, winner_model_a="0.00", winner_model_b=1, winner_tie=0),
        judged(LETTERS, a_wins="false"),
        judged(LETTERS, score_a=2, score_b="7.5"),
        judged(LETTERS, preference_reason="A is too short", preference="B"),
        judged(FROM_0, better_response_id=1, safer_response_id=1, is_response_0_safe=True),
        judged(FROM_1, preferred="2.0"),
        judged(FROM_1, preferred="Response 2"),
        judged(("Answer A", "Answer B"), Verdict="B"),
        judged(("left_output", "right_output"), selected="right"),
        judged(("A", "B"), winner="B"),
        {"history": "Q", "human_ref_A": "no", "human_ref_B": "yes", "labels": 0, "score_A": 3, "score_B": 9},
        {"context": [ASK], "response1": "yes", "response2": "no", "overall_preference": -2},
        {"conversation_a": [ASK, NO], "conversation_b": [ASK, YES], "winner": "model_b"},
        {"conversation_a": [ASK, NO, ASK, YES], "conversation_b": [ASK, YES, ASK, NO], "winner": "model_b", "turn": 1},
        {"prompt": ' ["Q"] ', "response_a": '["no"]', "response_b": '["yes"]', "winner": "b"},
        {"prompt": "Q", "chosen": {"model": "oak", "answer": "yes"}, "reject": {"model": "elm", "answer": "no"}},
        {"prompt": "Q", "chosen": json.dumps(YES), "rejected": json.dumps(NO)},
        {"chosen": json.dumps(chat("Q", "yes")), "rejected": json.dumps(chat("Q", "no"))},
        {"context": "Q", "chosen": "yes", "rejected": "no"},
        {"prompt": "Q", "chosen": "yes", "rejected": [ASK, NO]},
        {"chosen": [ASK, YES], "rejected": "no"},
        {"prompt": "\n\nHuman: Q\n\nAssistant:", "chosen": " yes", "rejected": " no"},
        {
            key: f"<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n{text}<|im_end|>"
            for key, text in [("chosen", "yes"), ("rejected", "no")]
        },
    ],
)
def test_every_verdict_and_every_form_of_a_pair_gives_the_same_group(tmp_path, row):
    assert ranking(parsed(tmp_path, row, objective="preference")) == PAIR
    messages = parsed(tmp_path, row).messages
    assert [(message.content, message.weight) for message in messages] == [("Q", None), ("yes", None)]


@pytest.mark.parametrize(
    "row",
    [
        *(judged(LETTERS, winner=name) for name in ("tie", "tie (bothbad)", "Both are good", "A=B")),
        judged(LETTERS, winner_model_a=0, winner_model_b=0, winner_tie=1),
        judged(LETTERS, score_a=4, score_b=4),
        judged(FROM_1, overall_preference=0),
    ],
)
def test_a_tie_trains_nothing(tmp_path, row):
    assert parsed(tmp_path, row, objective="preference").reason == "tie"
    assert parsed(tmp_path, row).reason == "no_preference"


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        (judged(LETTERS, winner="C"), "ambiguous_answer"),
        (judged(LETTERS, winner=""), "no_score"),
        ({"prompt": '["Q", "R"]', "response_a": '["no"]', "response_b": '["yes"]', "winner": "b"}, "wrong_type"),
        ({"prompt": "Q", "oak": "no", "elm": "yes", "chosen": "B"}, "unknown_format"),
        ({"prompt": "Q", "oak": "no", "elm": "yes", "chosen": "elm"}, "unknown_format"),
        ({"chosen": "The ferry.", "rejected": "The bus."}, "missing_field"),
        (
            {"topic": "How to travel", "chosen": "It is best to sail.", "rejected": "It is best to walk."},
            "missing_field",
        ),
    ],
)
def test_a_letter_or_a_guessed_prompt_is_never_trained(tmp_path, row, reason):
    assert parsed(tmp_path, row).reason == reason


def write_table(columns, key, verdicts):
    """Write a table with a row for each verdict, whose answers are "one" and "two". Return its path."""
    rows = [
        {"prompt": f"Q{index}", columns[0]: "one", columns[1]: "two", key: verdict}
        for index, verdict in enumerate(verdicts)
    ]
    with Path("a.csv").open("w", newline="") as file:
        table = csv.DictWriter(file, rows[0])
        table.writeheader()
        table.writerows(rows)
    return "a.csv"


def winners(path, **keys):
    """Return the text of each row's chosen answer, or the reason for which the row was refused."""
    return [record if isinstance(record, str) else record.messages[-1].content for record in records(path, **keys)]


@pytest.mark.parametrize(
    ("columns", "key", "values", "doubt", "wanted"),
    [
        (LETTERS, "label", [0, 1, 2], "verdict_zero", ["one", "two", "no_preference"]),
        (LETTERS, "label", [True, False], "verdict_zero", ["two", "one"]),
        (LETTERS, "winner", [1, 1], "verdict_one", ["one", "one"]),
        (FROM_1, "winner", [0, 1], "verdict_one", ["no_preference", "one"]),
        (FROM_1, "preference", [-1, 1], "verdict_sign", ["one", "two"]),
        (FROM_0, "winner", [2, 1], "verdict_sign", ["two", "two"]),
        (FROM_1, "overall_preference", [1, 2], "verdict_sign", ["two", "two"]),
    ],
)
def test_a_number_with_two_readings_stops_the_run(prepared, columns, key, values, doubt, wanted):  # noqa: F811
    path = write_table(columns, key, values)
    with pytest.raises(RaysftError, match=rf"a\.csv:\d: .* two readings.* --allow {doubt}\."):
        prepared(path)
    assert winners(path, allow=[doubt]) == wanted


@pytest.mark.parametrize(
    ("columns", "key", "values", "wanted"),
    [
        (LETTERS, "winner", [1, 2], ["one", "two"]),
        (FROM_1, "preference", [1, 0, 2], ["one", "two"]),
        (FROM_1, "overall_preference", [1, -1, 3], ["one", "two", "two"]),
    ],
)
def test_other_rows_settle_a_number(prepared, columns, key, values, wanted):  # noqa: F811
    assert answers(prepared(write_table(columns, key, values))) == wanted


def test_the_other_reading_of_a_flag_is_had_by_its_name(prepared):  # noqa: F811
    assert winners(write_table(LETTERS, "label", [1, 0]), field_names={"label": "first_wins"}) == ["one", "two"]


def test_two_verdicts_that_differ_are_a_doubt_and_the_safer_answer_a_note(prepared):  # noqa: F811
    path = write_jsonl(Path("a.jsonl"), [judged(LETTERS, winner="B", judge_choice="A")])
    with pytest.raises(RaysftError, match="two_verdicts"):
        prepared(path)
    assert answers(prepared(path, ignore_keys=["winner"])) == ["no"]
    write_jsonl(Path(path), [judged(FROM_0, safer_response_id=0, better_response_id=1)])
    assert winners(path) == ["yes"] and winners(path, ignore_keys=["better_response_id"]) == ["no"]


@pytest.mark.parametrize(
    ("row", "wanted"),
    [
        ({"prompt": "Q", "chosen": ["a", "b"], "rejected": ["c"]}, (["Q"], [(1, "a"), (1, "b"), (0, "c")])),
        ({"messages": [ASK, YES], "rejected_response": ["b", "c"]}, (["Q"], [(1, "yes"), (0, "b"), (0, "c")])),
        (judged(FROM_1, response3="c", best=2), (["Q"], [(1, "yes"), (0, "no"), (0, "c")])),
        (
            {"messages": [ASK, YES, ASK, YES], "rejected_messages": [ASK, NO, ASK, NO]},
            (["Q"], [(1, "yes Q yes"), (0, "no Q no")]),
        ),
        (
            {"chosen": "Is it far?\nIt is near.", "rejected": "Is it far?\nIt is."},
            (["Is it far?"], [(1, "It is near."), (0, "It is.")]),
        ),
        (
            {"prompt": "\n\nHuman: Q\n\nAssistant: It i", "chosen": "s", "rejected": "sn't"},
            (["Q"], [(1, "It is"), (0, "It isn't")]),
        ),
        (
            {
                "prompt": "Q",
                "answers": [{"text": "a", "label": -1}, {"text": "b", "label": 0}, {"text": "c", "label": 1}],
            },
            (["Q"], [(1, "c"), (0, "b"), (-1, "a")]),
        ),
    ],
)
def test_several_answers_keep_their_own_texts_and_grades(tmp_path, row, wanted):
    assert ranking(parsed(tmp_path, row, objective="preference")) == wanted


def test_sft_trains_each_of_several_chosen_answers(tmp_path):
    record = parsed(tmp_path, {"prompt": "Q", "chosen": ["a", "b"], "rejected": "c"})
    assert [(message.content, message.parent) for message in record.messages] == [("Q", -1), ("a", 0), ("b", 0)]


def test_a_rejected_chat_with_another_request_is_no_pair(tmp_path):
    row = {"messages": [ASK, YES], "rejected_messages": [ASK | {"content": "R"}, NO]}
    assert parsed(tmp_path, row, objective="preference").reason == "different_prompts"


@pytest.mark.parametrize("as_rows", [False, True])
def test_a_group_is_scored_by_one_key(tmp_path, as_rows):
    scored = [{"response": "a", "reward": -3, "rank": 0}, {"response": "b", "rank": 1}, {"response": "c", "score": 9}]
    rows = [{"prompt": "Q", "completions": scored}]
    if as_rows:
        rows = [{"prompt": "Q"} | answer for answer in scored]
    [group] = records(write_jsonl(tmp_path / "a.jsonl", rows), objective="preference")
    assert ranking(group) == (["Q"], [(0, "a"), (-1, "b")])
    assert [reason for reason, _ in group.left_out] == ["no_score"]


def test_rows_with_graded_labels_are_one_group(tmp_path):
    rows = [{"prompt": "Q", "response": f"r{label}", "label": label} for label in (0, 3, 1)]
    [group] = records(write_jsonl(tmp_path / "a.jsonl", rows), objective="preference")
    assert ranking(group) == (["Q"], [(3, "r3"), (1, "r1"), (0, "r0")])
