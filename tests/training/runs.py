"""Running a spec in this process, with no Ray, and reading what a run leaves."""

from contextlib import nullcontext

import torch
from safetensors.torch import load_file

from raysft import files
from raysft.modeling.weights.compatibility import check_model, starting_model
from raysft.recipe.training import TrainOptions
from raysft.training.loop import Worker
from raysft.training.saving.checkpoints import sound_state
from raysft.training.spec import make_spec
from tests import support
from tests.loading.stores import tiny

BARE = {"eval_every": 0, "checkpoint_every": 0}
"""For a run of which only the steps and the model matter."""
_checked = {}


class Stopped(Exception):
    pass


def model_folder(folder, kind, **changes):
    tiny(kind, None, 512, **changes).save_pretrained(support.write_tokenizer(folder))
    return str(folder)


def _new_ids(store, model):
    """A store is compared with its own model once, since that loads two tokenizers."""
    if model.name != store.model:
        return check_model(store, model)
    if (pair := (store.fingerprint, store.model)) not in _checked:
        _checked[pair] = check_model(store, model)
    return _checked[pair]


def spec_for(store, run, workers=1, **options):
    # A lone worker takes six packs in two passes, since a tiny model's pass costs the same for one pack as for three.
    batch = {"global_batch": 6, "micro_batch": 3 if workers == 1 and "global_batch" not in options else 1}
    options = TrainOptions(**{**batch, "learning_rate": 3e-3, **options})
    state = sound_state(run := files.locate(run))
    model = starting_model(store, options.model, state)
    return make_spec(store, run, model, _new_ids(store, model), options, workers, state)


def run_here(store, run, stop_at=None, **options):
    """The events of a run, which is cut off after step `stop_at`."""
    spec, events = spec_for(store, run, **options), []

    def report(event):
        events.append(event)
        if stop_at is not None and event.get("step") == stop_at:
            raise Stopped

    state = sound_state(spec.run)
    try:
        Worker(spec, torch.device("cpu"), report).run(state["data"]["step"] if state else 0)
    except Stopped:
        return events
    assert stop_at is None
    return events


def keep_worker_here(monkeypatch, on_event=lambda event: None):
    """Make `raysft.train` run its one worker in this process, and start no Ray."""
    from raysft.training.driver import launch, restarts  # Ray Train takes a second to import
    from raysft.training.driver.attempt import AttemptEnding, Reason
    from raysft.training.driver.placement import Placement

    def run_attempt(spec, placement, first_step, lock, metrics, began):
        def report(event):
            metrics.record(event)
            on_event(event)

        worker = Worker(spec, torch.device("cpu"), report)
        worker.lock = lock
        worker.report_phase = metrics.record
        worker.run(first_step)
        return AttemptEnding(Reason.FINISHED)

    placement = Placement(1, False, {})
    monkeypatch.setattr(launch, "connect", lambda *arguments: nullcontext())
    monkeypatch.setattr(restarts, "run_attempt", run_attempt)
    monkeypatch.setattr(restarts, "place_workers", lambda options: placement)
    monkeypatch.setattr(restarts, "reserved", lambda options: nullcontext(placement))
    monkeypatch.setattr(restarts.checks, "check_possible", lambda *arguments: None)
    monkeypatch.setattr(restarts, "_check_nodes", lambda spec: None)


def started_at(events):
    """The step that a run resumed at. Its weights cannot show that: one that began anew equals an unbroken one too."""
    (step,) = (event["started"] for event in events if "started" in event)
    return step


def weights(folder):
    tensors = load_file(f"{folder}/model.safetensors")
    return torch.cat([tensors[name].flatten().float() for name in sorted(tensors)])


def assert_same_training(one, other, start, tolerance=1e-3):
    """Two models differ by a small part of how far training moved them. Adam magnifies rounding in tiny gradients."""
    one, other, start = weights(one), weights(other), weights(start)
    assert (one - other).norm() < tolerance * (other - start).norm()
