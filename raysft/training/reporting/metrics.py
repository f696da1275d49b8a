"""The workers' events, shown on the terminal and kept in metrics.jsonl and for TensorBoard and the trackers."""

import re
import tempfile
import time
from collections import deque
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from statistics import fmean, median_low
from typing import TYPE_CHECKING, Any

import orjson
from tensorboardX import SummaryWriter

from raysft import files
from raysft.console import counted, say

if TYPE_CHECKING:  # `raysft inspect` reads this module, and must not wait for transformers
    from raysft.training.reporting.trackers import Log

METRICS = "metrics.jsonl"
_UPLOAD_EVERY_SECONDS = 60.0
_OF_GROUPS = ("accuracy", "margin")


class Metrics:
    """The driver's record of a run. A remote run gets a copy of the files every minute, and at each checkpoint."""

    def __init__(self, run: str, start: int, steps: int, log_every: int, log: "Log | None" = None) -> None:
        self._log = log
        self._run, self._steps, self._log_every = run, steps, log_every
        self._staging = tempfile.TemporaryDirectory() if files.is_url(run) else None
        self._folder = Path(self._staging.name if self._staging else run)
        is_resumed = start and files.info(files.join(run, METRICS))
        self._begin_file(files.read_bytes(files.join(run, METRICS)) if is_resumed else b"", start)
        suffix = f".{time.time_ns()}"
        self._board = SummaryWriter(str(self._folder / "tensorboard"), flush_secs=10, filename_suffix=suffix)
        self._unshown: list[dict[str, Any]] = []
        self._recent: deque[float] = deque(maxlen=100)
        self._uploaded = time.monotonic()

    def go_back_to(self, step: int) -> int:
        """Forget all that came after the checkpoint of this many steps. Gives the number of steps that are lost."""
        lost_steps = max(0, self._done - step)
        self._file.close()
        self._begin_file((self._folder / METRICS).read_bytes(), step)
        self._unshown.clear()
        self._recent.clear()
        return lost_steps

    def _begin_file(self, lines: bytes, start: int) -> None:
        events = _events_before(lines, start)
        files.write_bytes(str(self._folder / METRICS), b"".join(orjson.dumps(event) + b"\n" for event in events))
        self._file = (self._folder / METRICS).open("ab")
        self._evaluated = {event["evaluated"] for event in events if "evaluated" in event}
        self._first = start
        self._done = start

    def record(self, event: dict[str, Any]) -> None:
        if event.get("evaluated") in self._evaluated:  # each start from the same checkpoint evaluates it again
            return
        self._file.write(orjson.dumps(event) + b"\n")
        self._file.flush()
        if "step" in event:
            self._step(event)
        elif "evaluated" in event:
            self._evaluation(event)
        elif "checkpoint" in event:
            say(f"checkpoint after {counted(event['checkpoint'], 'step')}")
        elif "preempted" in event:
            say(_preemption(event))
        elif "scored" in event:
            say(f"scored: {counted(event['scored'], 'pack')} in {timedelta(seconds=round(event['seconds']))}")
        elif "phase" in event:
            say(f"{event['phase']}: {event['took']:.1f} s" if "took" in event else f"{event['phase']} ...")
        elif "started" in event:
            workers = f"{event['workers']} {event['device'].upper()} worker{'s' * (event['workers'] > 1)}"
            resumed = f", resuming at step {event['started']:,}" if event["started"] else ""
            how = f"in {event['precision']} with {event['attention']} attention{', compiled' * event['compiled']}"
            say(f"Training on {workers}, {how}{resumed}.")
        else:
            say(event["notice"])
        if "checkpoint" in event or time.monotonic() - self._uploaded > _UPLOAD_EVERY_SECONDS:
            with suppress(files.StorageError):  # the next upload carries all of this one
                self._upload()

    def close(self) -> None:
        self._board.close()
        self._file.close()
        self._upload()
        if self._staging:
            self._staging.cleanup()

    def _step(self, event: dict[str, Any]) -> None:
        step = event["step"]
        self._done = step + 1
        scalars = {key: event[key] for key in ("loss", *_OF_GROUPS, "gradient_norm", "learning_rate") if key in event}
        scalars.update(
            tokens_per_second=event["tokens"] / event["seconds"], data_wait=event["waited"] / event["seconds"]
        )
        scalars.update(peak_memory_gb=event["peak_memory"] / 1e9, mfu=event["mfu"])
        self._figures({f"train/{name}": value for name, value in scalars.items() if value is not None}, step)
        self._unshown.append(event)
        self._recent.append(event["seconds"])
        if step % self._log_every == 0 or step in (self._first, self._steps - 1):
            say(self._line(self._unshown))
            self._unshown.clear()

    def _line(self, events: list[dict[str, Any]]) -> str:
        """The means over some steps."""
        last = events[-1]
        tokens, seconds, waited, flops = (
            sum(one[key] for one in events) for key in ("tokens", "seconds", "waited", "flops")
        )
        if last["mfu"] is None:
            work = f"{flops / seconds / 1e12:.3g} TFLOP/s"
        else:
            work = f"{sum(one['mfu'] * one['seconds'] for one in events) / seconds:.1%} MFU"
        means = {key: fmean(one[key] for one in events) for key in ("loss", *_OF_GROUPS) if key in last}
        left = timedelta(seconds=round((self._steps - 1 - last["step"]) * median_low(self._recent)))
        return (
            f"step {last['step']:,} of {self._steps:,}: {_shown(means)}, "
            f"rate {last['learning_rate']:.2e}, {tokens / seconds:,.0f} tokens/s, {work}, "
            f"{last['peak_memory'] / 1e9:.1f} GB peak memory, {waited / seconds:.1%} waiting for data, {left} left"
        )

    def _evaluation(self, event: dict[str, Any]) -> None:
        step, sources = event["evaluated"], event["sources"]
        tags = {name: f"eval_by_source/{re.sub(r'[^-.0-9A-Za-z]', '_', name)[-200:].strip('._')}" for name in sources}
        whole = {key.removeprefix("eval_"): value for key, value in event.items() if key.startswith("eval_")}
        self._figures({f"eval/{key}": whole[key] for key in whole} | {tags[name]: sources[name] for name in tags}, step)
        say(f"evaluation after {counted(step, 'step')}: {_shown(whole)}")
        for name, loss in sources.items():
            if len(sources) > 1:
                say(f"  {loss:.4f}  {name}")

    def _figures(self, figures: dict[str, float], step: int) -> None:
        for name, value in figures.items():
            self._board.add_scalar(name, value, step)
        if self._log:
            self._log(figures, step)

    def _upload(self) -> None:
        self._uploaded = time.monotonic()
        for path in self._folder.rglob("*") if self._staging else ():
            if path.is_file():
                files.write_bytes(files.join(self._run, path.relative_to(self._folder).as_posix()), path.read_bytes())


def _shown(figures: dict[str, float]) -> str:
    return ", ".join(f"{name} {value:{'.1%' if name == 'accuracy' else '.4f'}}" for name, value in figures.items())


def _preemption(event: dict[str, Any]) -> str:
    what = "A node was preempted" if event["had_notice"] else "A node died, or was preempted with no notice"
    return f"{what}: {counted(event['lost_steps'], 'step')} lost. Going on from step {event['preempted']:,}."


def _events_before(lines: bytes, start: int) -> list[dict[str, Any]]:
    """The events that still hold at the checkpoint of `start` steps. Later steps are about to be done again."""
    events = []
    for line in lines.splitlines():
        with suppress(orjson.JSONDecodeError):  # a line that a killed driver left unfinished
            event = orjson.loads(line)
            steps_done = event["step"] + 1 if "step" in event else event.get("evaluated", event.get("checkpoint", 0))
            if steps_done <= start:
                events.append(event)
    return events
