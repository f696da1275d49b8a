"""The driver's record of the workers' events: metrics.jsonl, TensorBoard, the trackers and the terminal.

`events.py` lists the kinds of event. `raysft inspect` imports this file, so it must import neither torch nor
transformers.
"""

import math
import re
import tempfile
import textwrap
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import median_low
from typing import Any

import orjson
import xxhash
from tensorboardX import SummaryWriter

from raysft import files
from raysft.console import printable, say
from raysft.training.reporting.progress import describe_evaluation, describe_event, describe_steps

METRICS = "metrics.jsonl"
_UPLOAD_EVERY_SECONDS = 60.0
_PLOTTED_AS_THEY_ARE = ("loss", "accuracy", "margin", "gradient_norm", "learning_rate")

Log = Callable[[dict[str, float | str], int], None]
"""It takes figures and texts by name, and their step."""


class Metrics:
    """This records a run's events from `first_step` on. `log` passes them on to the trackers.

    A remote run is recorded in a local folder, which is uploaded every minute and at each checkpoint.

    `resumed_fingerprint` is the store's in the checkpoint of `first_step`. Steps that an earlier release logged have
    none of their own. They get that one, since the next checkpoint may be of another store.
    """

    def __init__(
        self,
        run: str,
        first_step: int,
        total_steps: int,
        log_every: int,
        log: Log | None = None,
        source_names: Sequence[str] = (),
        resumed_fingerprint: str | None = None,
    ) -> None:
        self._run = run
        self._total_steps = total_steps
        self._log_every = log_every
        self._log = log
        self._train_tags = _distinct_tags(source_names, _train_tag)
        self._staging = None
        self._folder = Path(run)
        if files.is_url(run):
            self._staging = tempfile.TemporaryDirectory()
            self._folder = Path(self._staging.name)

        earlier_events = []
        if first_step:
            earlier_events = read_events(run)
        for event in earlier_events:
            if "step" in event and resumed_fingerprint:
                event.setdefault("fingerprint", resumed_fingerprint)
        self._begin_file(earlier_events, first_step)
        suffix = f".{time.time_ns()}"
        self._board = SummaryWriter(str(self._folder / "tensorboard"), flush_secs=10, filename_suffix=suffix)
        self._unprinted_steps: list[dict[str, Any]] = []
        self._recent_seconds: deque[float] = deque(maxlen=100)
        self._last_upload = time.monotonic()

    def record(self, event: dict[str, Any]) -> None:
        if event.get("evaluated") in self._evaluated_steps:  # each start from the same checkpoint evaluates it again
            return
        self._file.write(orjson.dumps(event) + b"\n")
        self._file.flush()
        if "step" in event:
            self._record_step(event)
        elif "evaluated" in event:
            self._record_evaluation(event)
        else:
            say(describe_event(event))
        if "checkpoint" in event or time.monotonic() - self._last_upload > _UPLOAD_EVERY_SECONDS:
            with suppress(files.StorageError):  # the next upload carries all of this one
                self._upload()

    def go_back_to(self, step: int) -> int:
        """Forget all that came after the checkpoint of this many steps. Return the number of steps that are lost."""
        lost_steps = max(0, self._steps_done - step)
        self._file.close()
        self._begin_file(read_events(str(self._folder)), step)
        self._unprinted_steps.clear()
        self._recent_seconds.clear()
        return lost_steps

    def close(self) -> None:
        self._board.close()
        self._file.close()
        self._upload()
        if self._staging:
            self._staging.cleanup()

    def _begin_file(self, earlier_events: list[dict[str, Any]], first_step: int) -> None:
        """Write metrics.jsonl anew with the earlier events that still hold, and open it for more."""
        events = [event for event in earlier_events if _steps_done_by(event) <= first_step]
        files.write_bytes(str(self._folder / METRICS), b"".join(orjson.dumps(event) + b"\n" for event in events))
        self._file = (self._folder / METRICS).open("ab")
        self._evaluated_steps = {event["evaluated"] for event in events if "evaluated" in event}
        self._first_step = first_step
        self._steps_done = first_step

    def _record_step(self, event: dict[str, Any]) -> None:
        step = event["step"]
        self._steps_done = step + 1
        figures = {name: event.get(name) for name in _PLOTTED_AS_THEY_ARE}
        figures["tokens_per_second"] = event["tokens"] / event["seconds"]
        figures["data_wait"] = event["waited"] / event["seconds"]
        figures["peak_memory_gb"] = event["peak_memory"] / 1e9
        figures["mfu"] = event["mfu"]
        figures["worst_loss"] = event["worst"][0]["loss"]
        figures["worst"] = "\n".join(map(_record_text, event["worst"]))
        plotted = {f"train/{name}": figure for name, figure in figures.items() if figure is not None}
        for name, loss in event["sources"].items():
            tag = self._train_tags.get(name) or _train_tag(name)
            plotted[f"train_by_source/{tag}"] = loss
        self._plot(plotted, step)

        self._unprinted_steps.append(event)
        self._recent_seconds.append(event["seconds"])
        if step % self._log_every == 0 or step in (self._first_step, self._total_steps - 1):
            usual_seconds = median_low(self._recent_seconds)
            say(describe_steps(self._unprinted_steps, total_steps=self._total_steps, usual_seconds=usual_seconds))
            self._unprinted_steps.clear()

    def _record_evaluation(self, event: dict[str, Any]) -> None:
        steps_done = event["evaluated"]
        loss_by_source = event["sources"]
        overall = {key.removeprefix("eval_"): figure for key, figure in event.items() if key.startswith("eval_")}
        figures = {f"eval/{name}": figure for name, figure in overall.items()}
        for name, tag in _distinct_tags(list(loss_by_source), _evaluation_tag).items():
            figures[f"eval_by_source/{tag}"] = loss_by_source[name]
        self._plot(figures, steps_done)
        for line in describe_evaluation(steps_done, overall, loss_by_source):
            say(line)

    def _plot(self, figures: dict[str, Any], step: int) -> None:
        for name, figure in figures.items():
            if isinstance(figure, str):
                self._board.add_text(name, textwrap.indent(figure, "    "), step)  # indented, it is not Markdown
            elif math.isfinite(figure):  # tensorboardX would print a warning
                self._board.add_scalar(name, figure, step)
        if self._log:
            self._log(figures, step)

    def _upload(self) -> None:
        self._last_upload = time.monotonic()
        if not self._staging:
            return
        for path in self._folder.rglob("*"):
            if path.is_file():
                files.write_bytes(files.join(self._run, path.relative_to(self._folder).as_posix()), path.read_bytes())


def read_events(run: str) -> list[dict[str, Any]]:
    """Return the events in a run's metrics.jsonl, or none if it has no such file."""
    location = files.join(run, METRICS)
    if not files.info(location):
        return []
    events = []
    for line in files.read_bytes(location).splitlines():
        with suppress(orjson.JSONDecodeError):  # a line that a killed driver left unfinished
            events.append(orjson.loads(line))
    return events


def _record_text(record: dict[str, Any]) -> str:
    file = printable(record["source"]).replace("\n", "\\n")
    return f"{record['loss']:.4f}  {file}:{record['line']}"


def _distinct_tags(names: Sequence[str], tag_of: Callable[[str], str]) -> dict[str, str]:
    """Return what the trackers call each source. Names that would look alike there, or be empty, get their hash."""
    tags = {name: tag_of(name) for name in names}
    uses = Counter(tags.values())
    for name, tag in tags.items():
        if not tag or (uses[tag] > 1 and tag != name):
            tags[name] = f"{tag}_{xxhash.xxh32_hexdigest(name.encode())}"
    return tags


def _train_tag(source: str) -> str:
    """Return a source's name, which may be a long path, in a form that the trackers accept."""
    tag = re.sub(r"[^-.\w]", "_", source)
    return tag.encode()[-200:].decode(errors="ignore").strip("._")  # MLflow may make a file's name of it


def _evaluation_tag(source: str) -> str:
    """Return a tag with only ASCII, as the releases wrote it, so that a resumed run goes on with the same curve."""
    return _train_tag(re.sub(r"[^\x00-\x7f]", "_", source))


def _steps_done_by(event: dict[str, Any]) -> int:
    """Return how many steps were done when the event happened, or 0 if it belongs to no step."""
    if "step" in event:
        return event["step"] + 1
    if "evaluated" in event:
        return event["evaluated"]
    return event.get("checkpoint", 0)
