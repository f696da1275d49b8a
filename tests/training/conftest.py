import os
import sys

import pytest

from tests.loading.stores import random_samples, write_store

os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
# One process less for each start of Ray Train; no node here is ever preempted.
os.environ.setdefault("RAY_TRAIN_ENABLE_PREEMPTION_WATCHER", "0")


@pytest.fixture(scope="session")
def store(tmp_path_factory, tiny_model):
    """Two sources with fractional weights. An epoch is five steps of six packs, and its last is short."""
    train = {"a": random_samples(50, weights=(0.5, 1, 2)), "b": random_samples(15, 1)}
    held_out = {"a": random_samples(12, 2, weights=(0.5, 1)), "other": random_samples(3, 3)}
    made = write_store(tmp_path_factory.mktemp("store"), train, held_out, model=tiny_model)
    assert 24 < sum(shard.packs for shard in made.shards()) < 30
    return made
