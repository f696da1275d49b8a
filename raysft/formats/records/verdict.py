"""The `verdict` format trains a process reward model. A row has a rendered prompt in `text`, and three numbers.

The verdict is a word that accepts or rejects the step in the prompt, and is all that is trained. A step is accepted if
its `reward` is 1, or is above `I-sample` / `I-all`. The row's numbers go with its sample into the batch.
"""

from contextlib import suppress

from raysft.errors import Reject
from raysft.formats.context import Context
from raysft.formats.values import Row, check_fit_float32, first_key, number, text
from raysft.objectives import OBJECTIVES
from raysft.types import Document, Passage, Span

_NUMBER_KEYS = ("reward", "I-sample", "I-all")


def is_verdict(row: Row) -> bool:
    return "text" in row and ("I-all" in row or "I-sample" in row or "reward" in row)


def parse_verdict(row: Row, context: Context) -> Document:
    options = context.recipe.verdict
    prompt = text(row, first_key(row, "text"))
    for old, new in options.rewrites:
        prompt = prompt.replace(old, new)

    is_accepted = _is_accepted(row)
    if OBJECTIVES[context.recipe.objective].has_groups:  # the answer always accepts, and its score says if it should
        verdict = options.accept
        score = float(is_accepted)
    else:
        verdict = options.accept if is_accepted else options.reject
        score = None

    fields = _numbers_of(row)
    for key in ("text", *fields):
        del row[key]
    spans = [Span(prompt, markup=True), Span(verdict, 1.0, markup=True, alone=True)]
    return Document([Passage(spans, "tokenizer", "left")], prompt, fields, score=score)


def _is_accepted(row: Row) -> bool:
    reward, sampled, total = (number(key, row[first_key(row, key)]) for key in _NUMBER_KEYS)
    if reward == 1:
        return True
    if total == 0:
        raise Reject("no_verdict", "`I-all` is 0 and `reward` is not 1, so the verdict would divide by zero.")
    return reward - sampled / total > 0


def _numbers_of(row: Row) -> dict[str, float]:
    is_from_table = isinstance(row["reward"], str)  # there every number is a string
    numbers = {}
    for key, value in row.items():
        if key in ("y", "text"):
            continue
        if isinstance(value, int | float) or is_from_table or key in _NUMBER_KEYS:
            with suppress(Reject):
                numbers[key] = number(key, value)
    check_fit_float32(numbers)
    return numbers
