"""Work out the bars of the report's charts. The macros `waterfall` and `histogram` of page.html draw them.

A waterfall has a bar for a total, then one for each loss from it, and last one for what is left.
"""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from raysft.accounting.tally import Tally
from raysft.console import counted
from raysft.store.reader import Store


class Bar(NamedTuple):
    """This is a row of a waterfall. On a track that stands for `total`, it begins at `start` and is `size` long."""

    label: str
    size: int
    total: int
    start: int = 0
    kind: str = "total"
    """The CSS class that colours it. Any but `total` and `trained` marks a loss."""


class Bucket(NamedTuple):
    """This is a bar of a histogram. Both of its bounds are included."""

    low: int
    high: int
    size: int


def record_waterfall(records: int, funnel_steps: list[dict[str, Any]]) -> list[Bar]:
    bars = [Bar("read", records, records)]
    records_left = records
    for step in funnel_steps:
        records_left = step["left"]
        label = f"{step['kind']} as {step['reason']}"
        bars.append(Bar(label, step["count"], records, start=records_left, kind=step["kind"]))
    bars.append(Bar("kept", records_left, records, kind="trained"))
    return bars


def token_waterfall(store: Store, tally: Tally) -> list[Bar]:
    """Return the way from all tokens to the trained ones. Each sample counts in full, even in the tree layout."""
    lost_tokens = tally.lost.total()
    sample_tokens = tally.counts["flat_tokens"]
    trained_tokens = store.counts["trained_tokens"]
    eval_tokens = store.counts["sides"]["eval"]["trained_tokens"]
    total = sample_tokens + lost_tokens

    bars = []
    if lost_tokens:
        bars.append(Bar("before the length limit", total, total))
        bars.append(Bar("trainable, but over the limit", lost_tokens, total, start=sample_tokens, kind="rejected"))
    bars.append(Bar(f"in {counted(store.counts['samples'], 'sample')}", sample_tokens, total))
    context_tokens = sample_tokens - trained_tokens
    if context_tokens:
        bars.append(Bar("context, not trained", context_tokens, total, start=trained_tokens, kind="context"))
    if eval_tokens:
        bars.append(
            Bar("held out for evaluation", eval_tokens, total, start=trained_tokens - eval_tokens, kind="context")
        )
    bars.append(Bar("trained", store.counts["sides"]["train"]["trained_tokens"], total, kind="trained"))
    return bars


def group_bars(group_counts: Counter[str]) -> list[Bar]:
    pairs = group_counts["pairs"]
    if pairs:
        longer = group_counts["longer"]
        return [
            Bar("better answer is longer", longer, pairs),
            Bar("better answer is not longer", pairs - longer, pairs),
        ]
    answers = group_counts["answers"]
    good = group_counts["good"]
    return [Bar("good", good, answers), Bar("bad", answers - good, answers)]


def histogram_buckets(sizes: Mapping[int, int], width: int, limit: int) -> list[Bucket]:
    """Return every bucket up to the last one in `sizes`, whose keys count from 1. No bucket goes past `limit`."""
    return [
        Bucket(low=(number - 1) * width + 1, high=min(number * width, limit), size=sizes.get(number, 0))
        for number in range(1, max(sizes) + 1)
    ]
