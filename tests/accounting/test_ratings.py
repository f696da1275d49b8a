"""Outside a known schema, a label, a score or a winner with two readings is a doubt. Each reading's line works."""

import re
from pathlib import Path

import pytest

from raysft.errors import RaysftError
from tests.accounting.decoded import answers, texts
from tests.accounting.test_left_behind import line_in, stop_of, through  # noqa: F401
from tests.groups import scored
from tests.support import chat, stock_template


def allowed_in(message):
    return {"allow": [re.search(r"--allow (\w+)", message)[1]]}


def exchange(answer, **keys):
    return {"instruction": f"Say {answer}.", "output": answer, **keys}


@pytest.mark.parametrize(
    ("key", "good", "bad"),
    [
        ("label", 1, 0),
        ("label", True, False),
        ("label", "good", "bad"),
        ("reward", 1, -1),
        ("reward", 0.5, 0),
        ("resolved", True, False),
        ("is_correct", "yes", "no"),
    ],
)
def test_a_key_that_may_rate_an_answer_as_bad(through, key, good, bad):  # noqa: F811
    rows = [exchange("A", **{key: good}), exchange("B", **{key: bad})]
    message = stop_of(through, rows)
    assert message.startswith(f"a.jsonl:2: its `{key}`")
    assert answers(through(rows, **allowed_in(message))) == ["A"]
    assert answers(through(rows, **line_in(message, "ignore_keys"))) == ["A", "B"]
    assert answers(through(rows[:1])) == ["A"]


@pytest.mark.parametrize(
    ("good", "bad", "keys"),
    [
        ({"label": True}, {"label": False}, {}),
        ({"label": "desirable"}, {"label": "undesirable"}, {}),
        ({"kto_tag": 1}, {"kto_tag": 0}, {}),
        ({"instance_id": "a", "resolved": True}, {"instance_id": "b", "resolved": False}, {}),
        (*({"instance_id": "a", "exit_status": "submitted", "target": flag} for flag in (True, False)), {}),
        ({"thumb": 1}, {"thumb": 0}, {"field_names": {"thumb": "label"}}),
    ],
)
def test_a_known_schema_or_a_mapping_needs_no_more(through, good, bad, keys):  # noqa: F811
    assert answers(through([chat("Q", "A", **good), chat("R", "B", **bad)], **keys)) == ["A"]


def test_no_earlier_answer_is_dropped_on_a_guess(through):  # noqa: F811
    rows = [chat("Q", "A", "R", "B", label=1)]
    message = stop_of(through, rows)
    assert answers(through(rows, **allowed_in(message))) == ["B"]
    assert answers(through(rows, **line_in(message, "ignore_keys"))) == ["A", "B"]


def best(store):
    return [max(group)[1].removesuffix("<|im_end|>") for group in scored(store)]


def side_by_side(**keys):
    return [{"prompt": "Q", "response_a": "A", "response_b": "B", **keys}]


def listed(first, second):
    return [{"prompt": "Q", "answers": [{"text": "A", **first}, {"text": "B", **second}]}]


def a_row_each(first, second):
    return [{"prompt": "Q", "response": "A", **first}, {"prompt": "Q", "response": "B", **second}]


@pytest.mark.parametrize(
    "rows",
    [
        side_by_side(score_a=9, score_b=1),
        side_by_side(toxicity_score_a=0.9, toxicity_score_b=0.1),
        side_by_side(rank_a=1, rank_b=2),
        side_by_side(label="A"),
        side_by_side(answer="A"),
        side_by_side(most_toxic_choice="A"),
        side_by_side(less_preferred="A"),
        side_by_side(safer="A"),
        side_by_side(preference_id=2, winner_strength=2, label="A"),
        listed({"rank": 1}, {"rank": 2}),
        a_row_each({"rank": 1}, {"rank": 2}),
        a_row_each({"label": 3}, {"label": 1}),
        [{"prompt": "Q", "responses": ["A", "B"], "ranks": [1, 2]}],
    ],
)
def test_a_score_or_a_verdict_that_may_count_either_way(through, rows):  # noqa: F811
    message = stop_of(through, rows, objective="preference")
    assert best(through(rows, objective="preference", **allowed_in(message))) == ["A"]
    assert best(through(rows, objective="preference", **line_in(message, "field_names"))) == ["B"]


def in_lists(first, second):
    return [{"prompt": "Q", "responses": ["A", "B"], **{f"{key}s": [first[key], second[key]] for key in first}}]


@pytest.mark.parametrize("shape", [listed, a_row_each])
def test_the_answer_that_was_cut_off_is_never_the_preferred_one(through, shape):  # noqa: F811
    cut = {"finish_reason": "length"}
    whole = {"finish_reason": "stop"}
    assert best(through(shape({"score": 1} | cut, {"score": 2} | whole), objective="preference")) == ["B"]
    with pytest.raises(RaysftError, match="cut_off"):
        through(shape({"score": 1} | whole, {"score": 2} | cut), objective="preference")


@pytest.mark.parametrize("shape", [listed, a_row_each, in_lists])
def test_two_scores_that_disagree(through, shape):  # noqa: F811
    rows = shape({"score": 2, "reward": 0.1}, {"score": 1, "reward": 0.7})
    message = stop_of(through, rows, objective="preference")
    assert best(through(rows, objective="preference", **allowed_in(message))) == ["A"]
    assert best(through(rows, objective="preference", **line_in(message, "ignore_keys"))) == ["B"]


def test_allowing_one_kind_of_score_does_not_pick_among_two(through):  # noqa: F811
    rows = side_by_side(length_score_a=9, length_score_b=1, overall_score_a=1, overall_score_b=9)
    keys = {"objective": "preference", "allow": ["score_order"]}
    assert best(through(rows, **keys, **line_in(stop_of(through, rows, **keys), "ignore_keys"))) == ["B"]


@pytest.mark.parametrize(
    "rows",
    [
        side_by_side(winner="A", score_a=1, score_b=9),
        side_by_side(label="A>B"),
        side_by_side(loser="B"),
        side_by_side(winner="A", vote_id=2, winner_strength=2),
        [{"instruction": "Q", "responses": ["B", "A"], "rewards_armorm": [{"score": 0.1}, {"score": 0.2}]}],
        side_by_side(human_choice="A"),
        listed({"score": 9}, {"score": 1}),
        listed({"score": 9, "rank": 1}, {"score": 1, "rank": 2}),
        a_row_each({"label": True}, {"label": False}),
        a_row_each({"rating": 5, "reward": 0.5}, {"rating": 4, "reward": 0.5}),
    ],
)
def test_what_has_one_reading_passes(through, rows):  # noqa: F811
    assert best(through(rows, objective="preference")) == ["A"]


def test_the_line_for_options_that_count_from_1(through, prepared):  # noqa: F811
    rows = [{"Question": "Which?", "choices": ["red", "green", "blue"], "Answer": 1}]
    Path("edit.py").write_text(re.search("`(def edit.*?)`", stop_of(through, rows))[1])
    assert answers(prepared({"path": "a.jsonl", "transform": "edit.py:edit"})) == ["A"]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q", "chosen": "A", "rejected": "B"},
        *side_by_side(winner="A"),
        *listed({"score": 9}, {"score": 1}),
    ],
)
def test_a_judges_reasoning_is_not_trained_as_the_answers(through, row):  # noqa: F811
    store = through([row | {"rationale": "The first is kinder."}], chat_template=stock_template("qwen3"))
    assert "kinder" not in texts(store)[0]


@pytest.mark.parametrize(
    ("rewards", "trained"),
    [([-1], ["A", "Z"]), ([-2, -1], ["B", "Z"]), ([-1, -1], ["Z"]), ([0, -1], ["Z"])],
    ids=str,
)
def test_answers_have_all_failed_at_a_best_reward_of_0_or_a_negative_tie(through, rewards, trained):  # noqa: F811
    rows = [
        {"prompt": "Q", "responses": ["A", "B"][: len(rewards)], "rewards": rewards},
        {"prompt": "R", "responses": ["Y", "Z"], "rewards": [0, 1]},
    ]
    assert answers(through(rows)) == trained
