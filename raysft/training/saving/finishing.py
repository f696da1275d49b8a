"""finished.json, which marks a run as finished and records the settings that its model was made with.

It holds a checkpoint's state, and the names of the model's files. To relabel a model would be to save it again under
settings that none of its steps had, and this file refuses that.
"""

from typing import Any

import orjson

from raysft import files
from raysft.errors import RaysftError
from raysft.training.saving.checkpoints import State, steps_done
from raysft.training.spec import RunSpec, make_spec

_FINISHED_FILE = "finished.json"
_UNRECORDED_SETTINGS = {"warmup_steps": None, "final_rate": 0.1, "lora_dropout": 0.0, "router_loss": 0.0}
"""These settings had these values in the releases that did not record them."""
_SECTIONS = ("data", "model", "schedule")
_NOT_SETTINGS = ("checksums", "files", "store", "revision", "text_only", "bf16", "reference", "owes_evaluation")


def mark_run_finished(spec: RunSpec) -> None:
    model_files = list(files.list_files(files.join(spec.run, "model")))
    finished = {**spec.state(spec.steps), "files": model_files}
    contents = orjson.dumps(finished, option=orjson.OPT_INDENT_2 | orjson.OPT_SORT_KEYS)
    files.write_bytes(files.join(spec.run, _FINISHED_FILE), contents)


def unmark_run_finished(spec: RunSpec) -> None:
    files.delete(files.join(spec.run, _FINISHED_FILE))


def is_run_finished(spec: RunSpec) -> bool:
    """Return whether the run's folder holds the model that this run would end with."""
    finished = _read_finished(spec.run)
    if finished is None or _changed_settings(finished, spec):
        return False
    present = files.list_files(files.join(spec.run, "model")).keys()
    required = {"config.json", *finished.get("files", ())}
    return present >= required and any(name.endswith(".safetensors") for name in present)


def remake_spec(spec: RunSpec, workers: int, state: State | None) -> RunSpec:
    """Return the spec for this many workers that go on from `state`, or raise if they may not."""
    spec = make_spec(spec.store, spec.run, spec.pretrained, spec.new_ids, spec.options, workers, state, earlier=spec)
    refuse_relabelling(spec, state)
    return spec


def refuse_relabelling(spec: RunSpec, state: State | None) -> None:
    """Raise if the run would save a model under settings that no step had, or replace one that it cannot go on from.

    `state` is that of the checkpoint that the run would resume.
    """
    finished = _read_finished(spec.run)
    if finished is not None:
        trains_further = steps_done(state) > 0 and spec.steps > steps_done(finished)
        if not trains_further:
            _check_same_settings(finished, spec, has_checkpoint=bool(state))
    if state and steps_done(state) == spec.steps:  # no step is left, so the model would be this checkpoint's
        _check_same_settings(state, spec, has_checkpoint=True)


def _check_same_settings(saved: State, spec: RunSpec, *, has_checkpoint: bool) -> None:
    changes = _changed_settings(saved, spec)
    if not changes:
        return
    remedy = "Restore them, or name a new --out."
    if has_checkpoint:
        remedy = "Restore them, raise --steps or --epochs to train on from its end, or name a new --out."
    raise RaysftError(
        f"the run in {files.redact(spec.run)} has done its {steps_done(saved):,} steps with other settings: "
        f"{'; '.join(changes)}. {remedy}"
    )


def _read_finished(run: str) -> State | None:
    location = files.join(run, _FINISHED_FILE)
    try:
        finished = dict(orjson.loads(files.read_bytes(location)))
        int(finished["data"]["step"])  # a file that lacks its step is damaged too
    except FileNotFoundError:
        return None
    except (ValueError, KeyError, TypeError):
        raise RaysftError(
            f"{files.redact(location)} is damaged. Delete it, and the model is saved again from the newest checkpoint."
        ) from None
    return finished


def _changed_settings(saved: State, spec: RunSpec) -> list[str]:
    """Return a phrase for each saved setting that the spec has otherwise."""
    before = _UNRECORDED_SETTINGS | _flat_settings(saved)
    now = _flat_settings(spec.state(spec.steps))
    changed_keys = [key for key in before if key != "step" and now.get(key) != before[key]]
    return [f"{key} was {before[key]} and is now {now.get(key)}" for key in changed_keys]


def _flat_settings(state: State) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for section in _SECTIONS:
        settings |= state.get(section, {})
    for key, setting in state.items():
        if key not in _SECTIONS and key not in _NOT_SETTINGS:
            settings[key] = setting
    return settings
