"""The lines that a run's events print on the terminal. Like `metrics.py`, this file must not import torch."""

from datetime import timedelta
from statistics import fmean
from typing import Any

from raysft.console import counted

_AVERAGED = ("loss", "accuracy", "margin")


def describe_steps(events: list[dict[str, Any]], *, total_steps: int, usual_seconds: float) -> str:
    """Return one line with the means over some consecutive steps. `usual_seconds` is how long a step takes."""
    last = events[-1]
    tokens = sum(event["tokens"] for event in events)
    seconds = sum(event["seconds"] for event in events)
    waited = sum(event["waited"] for event in events)
    if last["mfu"] is None:
        flops = sum(event["flops"] for event in events)
        speed = f"{flops / seconds / 1e12:.3g} TFLOP/s"
    else:
        mfu = sum(event["mfu"] * event["seconds"] for event in events) / seconds
        speed = f"{mfu:.1%} MFU"
    means = {name: fmean(event[name] for event in events) for name in _AVERAGED if name in last}
    steps_left = total_steps - 1 - last["step"]
    time_left = timedelta(seconds=round(steps_left * usual_seconds))
    return (
        f"step {last['step']:,} of {total_steps:,}: {_format_figures(means)}, "
        f"rate {last['learning_rate']:.2e}, {tokens / seconds:,.0f} tokens/s, {speed}, "
        f"{last['peak_memory'] / 1e9:.1f} GB peak memory, {waited / seconds:.1%} waiting for data, {time_left} left"
    )


def describe_evaluation(steps_done: int, figures: dict[str, float], loss_by_source: dict[str, float]) -> list[str]:
    lines = [f"evaluation after {counted(steps_done, 'step')}: {_format_figures(figures)}"]
    if len(loss_by_source) > 1:
        lines += [f"  {loss:.4f}  {source}" for source, loss in loss_by_source.items()]
    return lines


def describe_event(event: dict[str, Any]) -> str:
    """Return the line of an event that is neither a step nor an evaluation."""
    if "checkpoint" in event:
        return f"checkpoint after {counted(event['checkpoint'], 'step')}"
    if "preempted" in event:
        return _describe_preemption(event)
    if "scored" in event:
        return f"scored: {counted(event['scored'], 'pack')} in {timedelta(seconds=round(event['seconds']))}"
    if "phase" in event and "took" in event:
        return f"{event['phase']}: {event['took']:.1f} s"
    if "phase" in event:
        return f"{event['phase']} ..."
    if "started" in event:
        return _describe_start(event)
    return event["notice"]


def _describe_preemption(event: dict[str, Any]) -> str:
    cause = "A node died, or was preempted with no notice"
    if event["had_notice"]:
        cause = "A node was preempted"
    return f"{cause}: {counted(event['lost_steps'], 'step')} lost. Going on from step {event['preempted']:,}."


def _describe_start(event: dict[str, Any]) -> str:
    noun = "workers" if event["workers"] > 1 else "worker"
    clauses = [
        f"Training on {event['workers']} {event['device'].upper()} {noun}",
        f"in {event['precision']} with {event['attention']} attention",
    ]
    if event["compiled"]:
        clauses.append("compiled")
    if event["started"]:
        clauses.append(f"resuming at step {event['started']:,}")
    return ", ".join(clauses) + "."


def _format_figures(figures: dict[str, float]) -> str:
    parts = []
    for name, figure in figures.items():
        style = ".1%" if name == "accuracy" else ".4f"
        parts.append(f"{name} {figure:{style}}")
    return ", ".join(parts)
