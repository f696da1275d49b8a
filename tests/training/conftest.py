import pytest

from tests import support
from tests.loading.stores import random_samples, write_store


@pytest.fixture(scope="session")
def shallow_model(tmp_path_factory):
    """`tiny_model` with one layer, at two thirds of the cost. It takes two to show what untrained tokens attend to."""
    return support.write_model(tmp_path_factory.mktemp("shallow"), layers=1)


@pytest.fixture(scope="session")
def store(tmp_path_factory, shallow_model):
    """Two sources with fractional weights. An epoch is five steps of six packs, and its last is short."""
    train = {"a": random_samples(50, weights=(0.5, 1, 2)), "b": random_samples(15, 1)}
    held_out = {"a": random_samples(7, 2, weights=(0.5, 1)), "other": random_samples(3, 3)}
    made = write_store(tmp_path_factory.mktemp("store"), train, held_out, model=shallow_model)
    assert 24 < sum(shard.packs for shard in made.shards()) < 30
    return made


@pytest.fixture
def train(monkeypatch):
    """`raysft.train` with its one worker in this process. `train.during(event)` is called for each event."""
    from raysft.training.driver import launch
    from tests.training.runs import keep_worker_here

    def run(store, out, **options):
        settings = {"global_batch": 2, "steps": 2, "learning_rate": 3e-3, "eval_every": 0, "checkpoint_every": 1}
        return launch.train(store, out=str(out), **settings | options)

    run.during = lambda event: None
    keep_worker_here(monkeypatch, on_event=lambda event: run.during(event))
    return run
