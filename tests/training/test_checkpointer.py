"""Checkpoints are written behind the training, and a stop loses nothing."""

import os
import signal
import threading
from contextlib import contextmanager

import pytest
import torch

from raysft import files
from raysft.errors import RaysftError
from raysft.training.loop import Worker
from raysft.training.saving import checkpointer, checkpoints
from tests.forking import run_forked
from tests.training.runs import run_here, spec_for, weights

RUN = {"steps": 8, "checkpoint_every": 2, "eval_every": 0}


def before_writing(monkeypatch, step, action):
    """Call `action` when the file of tensors of this step's checkpoint has just been opened."""
    open_stream = files.open_stream

    @contextmanager
    def opened(location):
        with open_stream(location) as file:
            if f"step-{step:08d}" in location:
                action()
            yield file

    monkeypatch.setattr(files, "open_stream", opened)


def run_watched(store, run, watch, **options):
    """The events of a run from its start. `watch(worker, event)` is called for each."""
    events = []

    def report(event):
        events.append(event)
        watch(worker, event)

    worker = Worker(spec_for(store, run, **options), torch.device("cpu"), report)
    worker.run(0)
    return events


def saved(events):
    return [event["checkpoint"] for event in events if "checkpoint" in event]


def test_training_goes_on_during_a_write_which_holds_the_tensors_of_its_own_step(store, tmp_path, monkeypatch):
    may_write = threading.Event()
    written_by_then = []

    def held():
        assert may_write.wait(60), "training waited for the write"

    def watch(worker, event):
        if event.get("step") == 3:  # the next checkpoint is due after this step
            written_by_then.extend(checkpoints.saved_steps(str(tmp_path / "run")))
            may_write.set()

    before_writing(monkeypatch, 2, held)
    events = run_watched(store, tmp_path / "run", watch, keep_checkpoints=4, **RUN)
    assert written_by_then == [] and saved(events) == [2, 4, 6, 8]
    (tmp_path / "resumed/checkpoints").mkdir(parents=True)
    (tmp_path / "run/checkpoints/step-00000002").rename(tmp_path / "resumed/checkpoints/step-00000002")
    assert run_here(store, tmp_path / "resumed", **RUN)[0]["started"] == 2
    assert torch.equal(weights(tmp_path / "resumed/model"), weights(tmp_path / "run/model"))


def test_a_checkpoint_begins_only_when_the_one_before_is_whole(store, tmp_path, monkeypatch):
    whole = []
    before_writing(monkeypatch, 2, lambda: threading.Event().wait(1))
    before_writing(monkeypatch, 4, lambda: whole.extend(checkpoints.saved_steps(str(tmp_path))))
    run_here(store, tmp_path, **RUN)
    assert whole == [2]


@pytest.mark.parametrize("step", [4, 6, 8])
def test_a_failed_write_fails_the_run(store, tmp_path, monkeypatch, step):
    def fail():
        raise PermissionError(13, "Permission denied")

    before_writing(monkeypatch, step, fail)
    with pytest.raises(RaysftError, match=rf"cannot write the checkpoint \S+step-0000000{step}: .*Permission denied"):
        run_here(store, tmp_path, keep_checkpoints=1, **RUN)
    assert checkpoints.sound_state(str(tmp_path))["data"]["step"] == step - 2
    assert not (tmp_path / "model").exists()


def killed_while_writing(store, run):
    before_writing(pytest.MonkeyPatch(), 4, lambda: os.kill(os.getpid(), signal.SIGKILL))
    run_here(store, run, keep_checkpoints=1, **RUN)


def test_a_kill_in_the_middle_of_a_write_leaves_the_checkpoint_before_whole(store, tmp_path):
    with pytest.raises(AssertionError):
        run_forked(killed_while_writing, store, tmp_path / "run")
    assert list((tmp_path / "run/checkpoints/step-00000004").iterdir())
    assert run_here(store, tmp_path / "run", keep_checkpoints=1, **RUN)[0]["started"] == 2
    assert [folder.name for folder in (tmp_path / "run/checkpoints").iterdir()] == ["step-00000008"]
    run_here(store, tmp_path / "unbroken", **RUN)
    assert torch.equal(weights(tmp_path / "run/model"), weights(tmp_path / "unbroken/model"))


def test_with_no_memory_for_a_copy_training_waits_and_says_so_once(store, tmp_path, monkeypatch):
    writers = []
    monkeypatch.setattr(checkpointer, "free_memory", lambda: 100_000)
    before_writing(monkeypatch, 2, lambda: writers.append(threading.current_thread()))
    events = run_here(store, tmp_path, **RUN)
    assert writers == [threading.current_thread()] and saved(events) == [2, 4, 6, 8]
    (notice,) = [event["notice"] for event in events if "notice" in event]
    assert "Training waits while checkpoints are written" in notice


@pytest.mark.parametrize(("options", "wanted"), [({}, [3, 6, 8]), ({"checkpoint_every": 0}, [])])
def test_by_default_there_is_a_checkpoint_every_quarter_of_an_hour(store, tmp_path, monkeypatch, options, wanted):
    class Clock:
        """Every step takes 5 minutes."""

        minutes = 0

        def monotonic(self):
            return 60.0 * self.minutes

    def accumulate(worker, batches):
        clock.minutes += 5
        return own(worker, batches)

    clock, own = Clock(), Worker.accumulate
    monkeypatch.setattr(checkpointer, "time", clock)
    monkeypatch.setattr(Worker, "accumulate", accumulate)
    assert saved(run_here(store, tmp_path, steps=8, eval_every=0, **options)) == wanted


@pytest.mark.parametrize("stop_after", [0, 2, 3, 4])
def test_a_stop_cuts_an_evaluation_short_and_the_resumed_run_makes_up_for_it(store, tmp_path, stop_after):
    def watch(worker, event):
        if event.get("step", -1) + 1 == stop_after:  # too late for that step's own check, and before its evaluation
            worker.stop.set()

    options = {"steps": 4, "eval_every": 2}
    stopped = run_watched(store, tmp_path / "run", watch, **options)
    assert not (tmp_path / "run/model").exists()
    events = stopped + run_here(store, tmp_path / "run", **options)
    unbroken = run_here(store, tmp_path / "unbroken", **options)
    for key in ("step", "loss", "evaluated", "eval_loss"):
        assert [event[key] for event in events if key in event] == [event[key] for event in unbroken if key in event]
    assert torch.equal(weights(tmp_path / "run/model"), weights(tmp_path / "unbroken/model"))


@pytest.mark.parametrize(("asked_after", "last_step"), [(0, 2), (4, 5), (6, 7)])
def test_asked_to_stop_at_a_checkpoint_a_run_goes_on_to_the_next(store, tmp_path, asked_after, last_step):
    def watch(worker, event):
        if event.get("step") == asked_after:
            worker.stop_at_checkpoint.set()

    events = run_watched(store, tmp_path, watch, **RUN | {"checkpoint_every": 3})
    assert [event["step"] for event in events if "step" in event][-1] == last_step == saved(events)[-1] - 1
    assert (tmp_path / "model").exists() == (last_step == 7)
