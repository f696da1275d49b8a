"""`report_to`: sending a run's figures to the trackers, Weights & Biases and MLflow.

Each tracker is set up by its own environment variables. The run's id in each is kept in trackers.json, so that a
resumed run goes on in the same place.
"""

import os
import posixpath
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import orjson

from raysft import files
from raysft.console import say
from raysft.errors import RaysftError
from raysft.modeling.weights.pretrained import first_line
from raysft.training.reporting.metrics import Log
from raysft.training.spec import RunSpec

_IDS_FILE = "trackers.json"
_ARTIFACT_EVERY_SECONDS = 300.0


@contextmanager
def tracking(spec: RunSpec) -> Iterator[Log]:
    """Open the run in each tracker of `report_to`, and yield a function that logs to them all.

    A tracker that cannot be opened is an error. One that fails later is dropped with a warning.
    """
    ids_file = files.join(spec.run, _IDS_FILE)
    run_ids = {}
    if files.info(ids_file):
        run_ids = orjson.loads(files.read_bytes(ids_file))
    name = posixpath.basename(files.redact(spec.run).partition("?")[0].rstrip("/"))
    settings = {
        **spec.options.model_dump(exclude={"out", "model"}, exclude_none=True),
        **spec.schedule,
        "model": spec.model,
        "store": files.redact(spec.store.path),
        "fingerprint": spec.store.fingerprint,
    }
    logs: dict[str, Log] = {}

    def log_to_all(figures: dict[str, float | str], step: int) -> None:
        for tracker in list(logs):
            try:
                logs[tracker](figures, step)
            except Exception as error:
                del logs[tracker]
                say(f"Warning: {tracker} failed, and training goes on without it: {files.redact(first_line(error))}")

    with ExitStack() as stack:
        for tracker in dict.fromkeys(spec.options.report_to):
            if find_spec(tracker) is None:
                raise RaysftError(
                    f"report_to names {tracker}, which is not installed. Run: pip install 'raysft[{tracker}]'."
                )
            try:
                opening = _TRACKERS[tracker](spec.run, name, settings, run_ids.get(tracker))
                run_ids[tracker], logs[tracker] = stack.enter_context(opening)
            except Exception as error:
                remedy = f"Check its {tracker.upper()}_* variables"
                if tracker in run_ids:
                    remedy += f", delete {files.redact(ids_file)} to report to a new run"
                raise RaysftError(
                    f"cannot report to {tracker}: {files.redact(first_line(error))} "
                    f"{remedy}, or take it out of report_to."
                ) from None
            files.write_bytes(ids_file, orjson.dumps(run_ids))
        yield log_to_all


@contextmanager
def _open_wandb(folder: str, name: str, settings: dict[str, Any], earlier_id: str | None) -> Iterator[tuple[str, Log]]:
    import wandb

    with wandb.init(
        project=os.environ.get("WANDB_PROJECT", "raysft"),
        name=os.environ.get("WANDB_NAME", name),
        id=earlier_id or uuid.uuid4().hex,
        resume="allow",
    ) as run:
        run.config.update(settings, allow_val_change=True)
        run.define_metric("*", step_metric="step")  # W&B's own step cannot go back to a checkpoint's
        yield run.id, lambda figures, step: run.log({**figures, "step": step})


@contextmanager
def _open_mlflow(folder: str, name: str, settings: dict[str, Any], earlier_id: str | None) -> Iterator[tuple[str, Log]]:
    import mlflow
    from mlflow.entities import Metric

    os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")  # stdout has only the model's folder
    stack = ExitStack()
    if not mlflow.is_tracking_uri_set():  # MLflow's own default is a database, which its skinny package cannot open
        records = "mlruns" if files.is_url(folder) else files.join(folder, "mlflow")
        records_path = Path(records).absolute()
        os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")
        say(f"MLFLOW_TRACKING_URI is not set, so MLflow's records go to {records_path}.")
        mlflow.set_tracking_uri(records_path.as_uri())
        stack.callback(mlflow.set_tracking_uri, None)  # type: ignore[arg-type]  # None unsets it
    with stack, mlflow.start_run(run_id=earlier_id, run_name=name) as run:
        client = mlflow.MlflowClient()
        run_id = run.info.run_id
        if earlier_id is None:  # MLflow lets no parameter change
            mlflow.log_params(settings)

        texts = _MlflowTexts(client, run_id)

        def log(figures: dict[str, float | str], step: int) -> None:
            now_ms = int(time.time() * 1000)
            metrics = []
            for key, figure in figures.items():
                if isinstance(figure, str):
                    texts.add(key, figure, step)
                else:
                    metrics.append(Metric(key, figure, now_ms, step))
            client.log_batch(run_id, metrics, synchronous=False)

        try:
            yield run_id, log
        finally:
            texts.upload()
            mlflow.flush_async_logging()


class _MlflowTexts:
    """MLflow has no text for a step. So those of many steps go into one artifact, such as train/worst/00000120.txt."""

    def __init__(self, client: Any, run_id: str) -> None:
        self._client = client
        self._run_id = run_id
        self._waiting: dict[str, list[tuple[int, str]]] = {}
        self._last_upload = time.monotonic()
        self._has_failed = False

    def add(self, name: str, text: str, step: int) -> None:
        if self._has_failed:
            return
        self._waiting.setdefault(name, []).append((step, text))
        if time.monotonic() - self._last_upload > _ARTIFACT_EVERY_SECONDS:
            self.upload()

    def upload(self) -> None:
        """Write the waiting texts. Artifacts may need other credentials than metrics, which go on if this fails."""
        try:
            for name, texts in self._waiting.items():
                first_step, _ = texts[0]
                content = "".join(f"step {step}\n{text}\n\n" for step, text in texts)
                self._client.log_text(self._run_id, content, f"{name}/{first_step:08d}.txt")
        except Exception as error:
            self._has_failed = True
            say(f"Warning: mlflow takes no artifacts, so it lacks the worst records: {files.redact(first_line(error))}")
        self._waiting.clear()
        self._last_upload = time.monotonic()


_TRACKERS: dict[str, Callable[..., AbstractContextManager[tuple[str, Log]]]] = {
    "wandb": _open_wandb,
    "mlflow": _open_mlflow,
}
"""Each opens a run in its tracker, and yields the run's id there and the function that logs to it."""
