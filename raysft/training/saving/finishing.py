"""finished.json: the settings that a run's model was made with. They are never changed while it is that model."""

from typing import Any

import orjson

from raysft import files
from raysft.errors import RaysftError
from raysft.training.spec import RunSpec, make_spec

FINISHED = "finished.json"
_BEFORE_THEY_WERE_RECORDED = {"warmup_steps": None, "final_rate": 0.1, "lora_dropout": 0.0, "router_loss": 0.0}
_NO_BEARING = ("checksums", "files", "store", "revision", "text_only", "bf16", "reference", "owes_evaluation")


def mark_finished(spec: RunSpec) -> None:
    record = {**spec.state(spec.steps), "files": list(files.list_files(files.join(spec.run, "model")))}
    data = orjson.dumps(record, option=orjson.OPT_INDENT_2 | orjson.OPT_SORT_KEYS)
    files.write_bytes(files.join(spec.run, FINISHED), data)


def is_finished(spec: RunSpec) -> bool:
    """Whether the run's folder holds the model that this run would end with."""
    record = _finished(spec.run)
    if record is None or _changes(record, spec):
        return False
    held = files.list_files(files.join(spec.run, "model")).keys()
    return held >= {"config.json", *record.get("files", ())} and any(name.endswith(".safetensors") for name in held)


def for_workers(spec: RunSpec, workers: int, state: dict[str, Any] | None) -> RunSpec:
    """The spec for this many workers that go on from `state`. Raises if they may not."""
    spec = make_spec(spec.store, spec.run, spec.pretrained, spec.new_ids, spec.options, workers, state, spec)
    refuse_relabelling(spec, state)
    return spec


def refuse_relabelling(spec: RunSpec, state: dict[str, Any] | None) -> None:
    """Raise if the run would save a model under settings that no step had, or replace one that it cannot go on from.

    `state` is that of the checkpoint that the run would resume.
    """
    finished, done = _finished(spec.run), _steps(state) if state else 0
    goes_on = finished is None or (done > 0 and spec.steps > _steps(finished))
    for record in [finished] * (not goes_on) + [state] * (done == spec.steps):
        if record and (changes := _changes(record, spec)):
            further = "raise --steps or --epochs to train on from its end, " * bool(state)
            raise RaysftError(
                f"the run in {files.redact(spec.run)} has done its {_steps(record):,} steps with other settings: "
                f"{'; '.join(changes)}. Restore them, {further}or name a new --out."
            )


def _steps(record: dict[str, Any]) -> int:
    return int(record["data"]["step"])


def _finished(run: str) -> dict[str, Any] | None:
    location = files.join(run, FINISHED)
    try:
        record = dict(orjson.loads(files.read_bytes(location)))
        _steps(record)
    except FileNotFoundError:
        return None
    except (ValueError, KeyError, TypeError):
        raise RaysftError(
            f"{files.redact(location)} is damaged. Delete it, and the model is saved again from the newest checkpoint."
        ) from None
    return record


def _changes(record: dict[str, Any], spec: RunSpec) -> list[str]:
    was, now = _BEFORE_THEY_WERE_RECORDED | _settings(record), _settings(spec.state(spec.steps))
    differing = [key for key, value in was.items() if now.get(key) != value and key != "step"]
    return [f"{key} was {was[key]} and is now {now.get(key)}" for key in differing]


def _settings(record: dict[str, Any]) -> dict[str, Any]:
    loose = {key: value for key, value in record.items() if key not in ("data", "model", "schedule", *_NO_BEARING)}
    return {**record["data"], **record.get("model", {}), **record.get("schedule", {}), **loose}
