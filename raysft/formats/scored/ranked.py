"""A prompt with a list of answers that have scores or ranks, as in UltraFeedback. `sft` trains the best."""

from raysft.errors import Reject, Skip
from raysft.formats.context import Context
from raysft.formats.records.completions import exchange
from raysft.formats.scored.answers import Reply, reasoning_set_aside, scored_chat
from raysft.formats.scored.ratings import leave_out_as_bad, take_label
from raysft.formats.scored.scales import Score, Scores, peek_scores, scale_of, score_of
from raysft.formats.scored.sides import answer_of, prompt_of_answers
from raysft.formats.values import Row, first_key, holds_messages, is_list, is_number, items, number, structure
from raysft.objectives import OBJECTIVES
from raysft.reading.spellings import SCORE_KEYS, spelling, squeezed
from raysft.types import Chat, Omission

_LISTS = ("completions", "responses", "answers", "generations", "candidates", "outputs")
_SCORE_LISTS = ("scores", "ratings", "rewards", "ranks")


def is_ranked(row: Row) -> bool:
    return _list_key(row) is not None


def _list_key(row: Row) -> str | None:
    for key in spelling(row, _LISTS):
        if value := row[key]:
            if any(is_list(row[name]) for name in spelling(row, _SCORE_LISTS)) and is_list(value):
                return key
            try:
                answers = items(key, value) if is_list(value) or isinstance(value, dict) else []
            except Reject:
                continue
            if any(isinstance(one, dict) and spelling(one, (*SCORE_KEYS, "label")) for one in answers):
                return key
    return None


def parse_ranked(row: Row, context: Context) -> Chat:
    key = _list_key(row) or first_key(row, *_LISTS)
    given = items(key, row.pop(key))
    rewarded = bool(spelling(row, ["rewards"])) or any(isinstance(one, dict) and "reward" in one for one in given)
    answers = [dict(context.keys.respelled(one)) if isinstance(one, dict) else {"response": one or ""} for one in given]
    listed = _take_scores(row, len(given), context)
    scores, labelled = (listed, False) if listed else _take_own_scores(answers, context)
    replies, unscored = list[Reply](), []
    for at, (answer, score) in enumerate(zip(answers, scores, strict=True)):
        messages = answer_of(answer, context)
        if score is None:
            detail = f"answer {at + 1} of `{key}` lacks the score that the others are compared by, so it is left out."
            unscored.append(Omission("no_score", detail))
        else:
            replies.append((messages, score))
    if not replies:
        raise Skip(
            "no_score", f"no answer of `{key}` has a `score`. If that has another name, map it in `field_names`."
        )
    if "prompt" not in row and holds_messages(row.get("context")):
        row["prompt"] = structure("context", row.pop("context"))
    prompt = prompt_of_answers(row, context)
    if OBJECTIVES[context.recipe.objective].has_groups:
        chat = scored_chat(prompt, replies, row, context)
        chat.left_out = [*(chat.left_out or ()), *unscored] or None
        return chat
    best, score = max(replies, key=lambda reply: reply[1])
    if labelled and not score:
        leave_out_as_bad("label", context, is_known=True)
    all_failed = score < 0 and len(replies) > 1 and all(other == score for _, other in replies)
    if rewarded and (all_failed or not score):
        leave_out_as_bad("reward", context, is_known=True)
    context.rejected_answers += len(given) - 1
    with reasoning_set_aside(row):
        return exchange(prompt, best, row, context)


def _take_scores(row: Row, count: int, context: Context) -> list[float | None]:
    """The scores of a list beside the answers. Empty where there is none."""
    keys = [key for key in spelling(row, _SCORE_LISTS) if is_list(row[key]) and not context.ledger.ignores(key)]
    keys = [key for key in keys if context.is_known_score(key)] or keys
    group: list[Scores] = [{} for _ in range(count)]
    for key in keys:
        values = items(key, row[key])
        if len(values) != count:
            raise Reject(
                "wrong_type", f"`{key}` has {len(values):,} entries, for {count:,} answers. Give one for each."
            )
        scale = squeezed(key).removesuffix("s")
        is_rank = scale == "rank"
        for scores, value in zip(group, values, strict=True):
            value = value.get("score", value) if isinstance(value, dict) else value
            if value is not None:
                is_known = context.is_known_score(key) or not is_rank
                scores[scale] = Score(key, score_of(key, value, is_rank, context), is_known)
    chosen = scale_of(group, context)
    for key in keys:
        if squeezed(key) == f"{chosen}s":
            del row[key]
    return [scores[chosen].value if chosen in scores else None for scores in group] if keys else []


def _take_own_scores(answers: list[Row], context: Context) -> tuple[list[float | None], bool]:
    """The score of each answer, all by one key, and whether they are labels of good and bad."""
    grades = {number("label", answer["label"]) for answer in answers if is_number(answer.get("label"))}
    is_graded = not (grades <= {0, 1} or grades <= {-1, 1})
    group = [_scores_of(answer, is_graded, context) for answer in answers]
    scale = scale_of(group, context)
    for answer, scores in zip(answers, group, strict=True):
        if scale in scores:
            del answer[scores[scale].key]
    return [scores[scale].value if scale in scores else None for scores in group], scale == "label" and not is_graded


def _scores_of(answer: Row, is_graded: bool, context: Context) -> Scores:
    """Among the answers to one prompt, a `label` can only rate them."""
    rest = dict(answer)
    label = None if is_graded or context.ledger.ignores("label") else take_label(rest)
    if label is None:
        return peek_scores(answer, context, label_is_known=True)
    key, is_good = label
    labelled = {"label": Score(key, float(is_good), is_known=True)}
    if OBJECTIVES[context.recipe.objective].has_labels:
        return labelled
    return labelled | peek_scores(rest, context, label_is_known=True)
