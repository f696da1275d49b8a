"""The events that a worker reports. Each is a dict, and becomes a line of metrics.jsonl.

One key says what kind an event is: `started`, `step`, `evaluated`, `checkpoint`, `scored`, `phase` or `notice`. The
driver adds `preempted`. A phase is a slow piece of work outside the steps, such as loading or saving.
"""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from raysft.errors import RaysftError
from raysft.training.eval_sums import add_sources, mean_figures
from raysft.training.objectives.group_loss import FIGURES, GroupLoss

Event = dict[str, Any]
ReportEvent = Callable[[Event], None]


@contextmanager
def timed_phase(report: ReportEvent, name: str) -> Iterator[None]:
    """Report that a phase begins, and how long it took once it has succeeded."""
    began = time.perf_counter()
    report({"phase": name})
    yield
    report({"phase": name, "took": time.perf_counter() - began})


def step_event(
    step: int,
    by_rank: dict[str, torch.Tensor],
    packs_by_rank: list[list[int]],
    *,
    gradient_norm: torch.Tensor,
    learning_rate: float,
    seconds: float,
    context_parallel: int,
    peak_flops: float | None,
) -> Event:
    """Return a step's event, from each rank's numbers. Each run of `context_parallel` ranks has the same packs."""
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
        "ranks": packs_by_rank[::context_parallel],
    }


def check_finite(event: Event) -> None:
    """Raise if the loss or the gradient norm of a step's event is infinite or NaN."""
    if not math.isfinite(event["loss"] + event["gradient_norm"]):
        raise RaysftError(
            f"step {event['step']} has a loss of {event['loss']} and a gradient norm of {event['gradient_norm']}, "
            f"on packs {event['ranks']}. Lower --learning-rate, or look at those packs with `raysft inspect`."
        )


def evaluation_event(steps_done: int, sums_by_source: dict[str, torch.Tensor], group_loss: GroupLoss | None) -> Event:
    overall = mean_figures(add_sources(sums_by_source), group_loss)
    return {
        "evaluated": steps_done,
        **{f"eval_{name}": figure for name, figure in overall.items()},
        "sources": {source: mean_figures(sums, group_loss)["loss"] for source, sums in sums_by_source.items()},
    }
