"""The `ranked` format: a prompt with a list of answers that have scores, ranks or labels, as in UltraFeedback.

The scores are keys of each answer, or a list beside the answers. `sft` trains the best answer alone.
"""

from typing import Any, NamedTuple

from raysft.errors import Reject, Skip
from raysft.formats.context import Context
from raysft.formats.records.completions import chat_of_exchange
from raysft.formats.scored.answers import Reply, reasoning_set_aside, scored_chat
from raysft.formats.scored.ratings import leave_out_as_bad
from raysft.formats.scored.scales import (
    Score,
    ScoresByScale,
    choose_scale,
    keys_that_count,
    parse_score,
    peek_scores,
    take_label_score,
    values_on_scale,
)
from raysft.formats.scored.shared_prompt import take_shared_prompt
from raysft.formats.scored.sides import parse_answer_object
from raysft.formats.values import Row, as_items, first_key, holds_messages, is_list, is_number, number, structure
from raysft.objectives import OBJECTIVES
from raysft.reading.spellings import SCORE_KEYS, spellings_in, squeezed
from raysft.types import Chat, Omission

_ANSWER_LIST_KEYS = ("completions", "responses", "answers", "generations", "candidates", "outputs")
_SCORE_LIST_KEYS = ("scores", "ratings", "rewards", "ranks")


class _Ranking(NamedTuple):
    scores: list[float | None]
    """Each answer has one, or None if it lacks the score by which the others are compared."""
    are_labels: bool = False
    """The scores are 1 for a good answer and 0 for a bad one."""


def is_ranked(row: Row) -> bool:
    return _find_answers_key(row) is not None


def _find_answers_key(row: Row) -> str | None:
    """Return the key of a list of answers that have scores, in themselves or in a list beside them."""
    for key in spellings_in(row, _ANSWER_LIST_KEYS):
        column = row[key]
        if not column or not (is_list(column) or isinstance(column, dict)):
            continue
        if is_list(column) and any(is_list(row[name]) for name in spellings_in(row, _SCORE_LIST_KEYS)):
            return key
        try:
            answers = as_items(key, column)
        except Reject:
            continue
        if any(isinstance(answer, dict) and spellings_in(answer, (*SCORE_KEYS, "label")) for answer in answers):
            return key
    return None


def parse_ranked(row: Row, context: Context) -> Chat:
    key = _find_answers_key(row) or first_key(row, *_ANSWER_LIST_KEYS)
    entries = as_items(key, row.pop(key))
    has_rewards = _has_rewards(row, entries)
    answers = [_as_answer_object(entry, context) for entry in entries]
    ranking = _take_listed_scores(row, len(answers), context) or _take_scores_of_answers(answers, context)

    replies = []
    omissions = []
    for position, (answer, score) in enumerate(zip(answers, ranking.scores, strict=True), 1):
        messages = parse_answer_object(answer, context)
        if score is None:
            detail = f"answer {position} of `{key}` lacks the score that the others are compared by, so it is left out."
            omissions.append(Omission("no_score", detail))
        else:
            replies.append(Reply(messages, score))
    if not replies:
        raise Skip(
            "no_score", f"no answer of `{key}` has a `score`. If that has another name, map it in `field_names`."
        )

    if "prompt" not in row and holds_messages(row.get("context")):
        row["prompt"] = structure("context", row.pop("context"))
    prompt = take_shared_prompt(row, context)
    if OBJECTIVES[context.recipe.objective].has_groups:
        chat = scored_chat(prompt, replies, row, context)
        chat.left_out = [*(chat.left_out or ()), *omissions] or None
        return chat

    best = max(replies, key=lambda reply: reply.score)
    if ranking.are_labels and best.score == 0:
        leave_out_as_bad("label", context, is_known=True)
    if has_rewards and _all_failed(replies, best.score):
        leave_out_as_bad("reward", context, is_known=True)
    context.ledger.count_rejected_answers(len(answers) - 1)
    with reasoning_set_aside(row):
        return chat_of_exchange(prompt, best.messages, row, context)


def _as_answer_object(entry: Any, context: Context) -> Row:
    if isinstance(entry, dict):
        return dict(context.keys.respelled(entry))
    return {"response": entry or ""}


def _has_rewards(row: Row, entries: list[Any]) -> bool:
    if spellings_in(row, ["rewards"]):
        return True
    return any(isinstance(entry, dict) and "reward" in entry for entry in entries)


def _all_failed(replies: list[Reply], best_reward: float) -> bool:
    """Return whether even the best answer failed: its reward is 0, or several answers all have one negative reward."""
    if best_reward == 0:
        return True
    return best_reward < 0 and len(replies) > 1 and all(reply.score == best_reward for reply in replies)


def _take_listed_scores(row: Row, answer_count: int, context: Context) -> _Ranking | None:
    """Return the scores of a list beside the answers, or None if the row has no such list."""
    keys = keys_that_count([key for key in spellings_in(row, _SCORE_LIST_KEYS) if is_list(row[key])], context)
    if not keys:
        return None
    group: list[ScoresByScale] = [{} for _ in range(answer_count)]
    for key in keys:
        values = as_items(key, row[key])
        if len(values) != answer_count:
            raise Reject(
                "wrong_type", f"`{key}` has {len(values):,} entries, for {answer_count:,} answers. Give one for each."
            )
        scale = squeezed(key).removesuffix("s")
        is_rank = scale == "rank"
        is_known = context.is_known_score(key) or not is_rank
        for scores, value in zip(group, values, strict=True):
            if isinstance(value, dict):
                value = value.get("score", value)
            if value is not None:
                scores[scale] = Score(key, parse_score(key, value, context, is_rank=is_rank), is_known)

    chosen_scale = choose_scale(group, context)
    for key in keys:
        if squeezed(key).removesuffix("s") == chosen_scale:
            del row[key]
    return _Ranking(values_on_scale(chosen_scale, group))


def _take_scores_of_answers(answers: list[Row], context: Context) -> _Ranking:
    """Return the scores that the answers hold themselves, all on one scale."""
    labels = {number("label", answer["label"]) for answer in answers if is_number(answer.get("label"))}
    labels_are_binary = labels <= {0, 1} or labels <= {-1, 1}
    group = [_peek_scores_of_answer(answer, context, labels_are_binary=labels_are_binary) for answer in answers]
    scale = choose_scale(group, context)
    for answer, scores in zip(answers, group, strict=True):
        if scale in scores:
            del answer[scores[scale].key]
    return _Ranking(values_on_scale(scale, group), are_labels=scale == "label" and labels_are_binary)


def _peek_scores_of_answer(answer: Row, context: Context, *, labels_are_binary: bool) -> ScoresByScale:
    """Return all the scores of one answer. Among the answers to one prompt, a `label` can only rate them."""
    other_keys = dict(answer)
    label_scores: ScoresByScale = {}
    if labels_are_binary and not context.ledger.ignores("label"):
        label_scores = take_label_score(other_keys)
    if label_scores and OBJECTIVES[context.recipe.objective].has_labels:
        return label_scores
    return label_scores | peek_scores(other_keys, context, label_is_known=True)
