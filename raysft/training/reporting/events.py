"""The events that a worker reports. Each is a dict, and becomes a line of metrics.jsonl.

One key says what kind an event is: `started`, `step`, `evaluated`, `checkpoint`, `scored`, `phase` or `notice`. The
driver adds `preempted`. A phase is a slow piece of work outside the steps, such as loading or saving.
"""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.distributed.tensor import DTensor

from raysft.errors import RaysftError
from raysft.loading.loss_index import SampleLosses
from raysft.store.reader import Store
from raysft.training.eval_sums import add_sources, mean_figures
from raysft.training.objectives.group_loss import FIGURES, GroupLoss
from raysft.training.reporting.spike_text import describe_records
from raysft.training.reporting.step_losses import StepLosses

Event = dict[str, Any]
ReportEvent = Callable[[Event], None]


class RankStep(NamedTuple):
    """What one rank tells the others of a step."""

    numbers: dict[str, float]
    pack_ids: list[int]
    losses: SampleLosses


@contextmanager
def timed_phase(report: ReportEvent, name: str) -> Iterator[None]:
    """Report that a phase begins, and how long it took once it has succeeded."""
    began = time.perf_counter()
    report({"phase": name})
    yield
    report({"phase": name, "took": time.perf_counter() - began})


def step_event(
    step: int,
    ranks: list[RankStep],
    step_losses: StepLosses,
    *,
    fingerprint: str,
    gradient_norm: torch.Tensor,
    learning_rate: float,
    seconds: float,
    context_parallel: int,
    peak_flops: float | None,
) -> Event:
    """Return a step's event, from each rank's numbers. Each run of `context_parallel` ranks has the same packs."""
    by_rank = {name: np.array([rank.numbers[name] for rank in ranks]) for name in ranks[0].numbers}
    packs_by_rank = [rank.pack_ids for rank in ranks[::context_parallel]]
    if isinstance(gradient_norm, DTensor):
        gradient_norm = gradient_norm.full_tensor()
    mfu = None
    if peak_flops:
        mfu = float(by_rank["flops"].mean()) / seconds / peak_flops
    return {
        "step": step,
        **{name: float(by_rank[name].mean()) for name in FIGURES if name in by_rank},
        "gradient_norm": float(gradient_norm),
        "learning_rate": learning_rate,
        "tokens": int(by_rank["tokens"].sum()) // context_parallel,
        "seconds": seconds,
        "flops": float(by_rank["flops"].sum()),
        "mfu": mfu,
        "peak_memory": int(by_rank["memory"].max()),
        "waited": float(by_rank["waited"].max()),
        "fingerprint": fingerprint,
        "ranks": packs_by_rank,
        **step_losses.describe([rank.losses for rank in ranks], list(chain.from_iterable(packs_by_rank))),
    }


def check_finite(event: Event, store: Store) -> None:
    """Raise if the loss or the gradient norm of a step's event is infinite or NaN."""
    if not math.isfinite(event["loss"] + event["gradient_norm"]):
        raise RaysftError(
            f"step {event['step']} has a loss of {event['loss']} and a gradient norm of {event['gradient_norm']}, "
            f"on packs {event['ranks']}. Lower --learning-rate, or look at its worst records:\n"
            + "\n".join(describe_records(event["worst"], store))
        )


def evaluation_event(steps_done: int, sums_by_source: dict[str, torch.Tensor], group_loss: GroupLoss | None) -> Event:
    overall = mean_figures(add_sources(sums_by_source), group_loss)
    return {
        "evaluated": steps_done,
        **{f"eval_{name}": figure for name, figure in overall.items()},
        "sources": {source: mean_figures(sums, group_loss)["loss"] for source, sums in sums_by_source.items()},
    }
