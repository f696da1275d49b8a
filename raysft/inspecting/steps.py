"""Find the packs of a training step for `inspect --step`, either from the plan or from what a run has logged."""

from dataclasses import dataclass
from typing import Any

import orjson

from raysft import files
from raysft.console import counted, say
from raysft.errors import RaysftError, UsageError
from raysft.loading.mix_summary import say_weight_notes
from raysft.loading.plan import Plan
from raysft.recipe.training import TrainOptions
from raysft.store.reader import Store


@dataclass(frozen=True)
class StepPacks:
    title: str
    ranks: list[list[int]]
    """The pack ids of each worker. A step from the plan has them all in one list."""


def planned_step(store: Store, step: int, options: TrainOptions) -> StepPacks:
    global_batch = options.step_packs(1, store.samples_per_pack())
    plan = Plan.of_run(store, global_batch, options)
    say_weight_notes(plan)
    epoch = step // plan.steps_per_epoch + 1
    title = (
        f"step {step}, in epoch {epoch:,} ({counted(plan.steps_per_epoch, 'step')} each), "
        f"with global batch {global_batch} and seed {plan.seed}"
    )
    return StepPacks(title, [plan.packs(step)])


def logged_step(store: Store, step: int, run: str) -> StepPacks:
    """Return the step as the run logged it. If it has not, plan the step with its newest checkpoint's settings."""
    from raysft.training.reporting.metrics import METRICS
    from raysft.training.saving.checkpoints import latest_state

    folder = files.locate(run)
    run_name = files.redact(run)
    log_file = files.join(folder, METRICS)
    if not files.info(log_file):
        raise UsageError(f"{run_name} has no {METRICS}, so it is not a run. Give the folder of `raysft train --out`.")
    event = _find_event(files.read_bytes(log_file), step)
    data_state = (latest_state(folder) or {}).get("data")
    # A run may have changed its store on the way. Steps that an earlier release logged do not say which they read.
    fingerprint = (event or {}).get("fingerprint") or (data_state or {}).get("fingerprint")
    if fingerprint and fingerprint != store.fingerprint:
        raise RaysftError(
            f"at step {step}, {run_name} was trained on another store, or this one has changed since, so its pack ids "
            "mean other packs. Name the store that it was trained on."
        )
    if event:
        if not fingerprint:
            say(f"{run_name} has no checkpoint, so nothing confirms that it was trained on this store.")
        loss = "a loss that is not finite" if event["loss"] is None else f"loss {event['loss']:.4f}"
        return StepPacks(f"step {step} of {run_name}, with {loss}", event["ranks"])
    if not data_state:
        raise RaysftError(
            f"{run_name} has not logged step {step}, and has no checkpoint. In place of --run, give its "
            "--global-batch, and its --seed, --weight and --mix-by if it had any."
        )
    settings = {key: data_state[key] for key in ("global_batch", "seed", "weights", "mix_by")}
    planned = planned_step(store, step, TrainOptions(**settings))
    return StepPacks(f"{planned.title}; {run_name} has not logged it", planned.ranks)


def _find_event(log: bytes, step: int) -> dict[str, Any] | None:
    """Return the last line of the log that is about this step."""
    digits = str(step).encode()
    for line in reversed(log.splitlines()):
        if digits not in line:  # this spares parsing most lines
            continue
        try:
            event: dict[str, Any] = orjson.loads(line)
        except orjson.JSONDecodeError:  # the line is still being written
            continue
        if event.get("step") == step:
            return event
    return None
