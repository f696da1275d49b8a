"""A fast path that fails, on one rank or on all, leaves the run exactly as if it had never been tried."""

import json
from itertools import product

import pytest
import torch

from tests.forking import torchrun
from tests.training.runs import assert_same_training, model_folder, weights

CASES = list(product(("ddp", "fsdp"), ("forward", "backward", "head", "compilation"), ("all", "one")))
NEVER_TRIED = {"forward": "no varlen", "backward": "no varlen", "head": "no chunks", "compilation": "clean"}
"""For each place of a failure, the run that does not try the path that fails there."""


@pytest.fixture(scope="module")
def runs(tmp_path_factory, store):
    folder = tmp_path_factory.mktemp("failing")
    model = model_folder(folder / "model", "gemma3_text")  # with two kinds of block, so that a failure is mid-pass
    common = {"model": model, "steps": 2, "global_batch": 2, "precision": "bf16", "checkpoint_every": 1}
    jobs = [(f"{one} clean", "forward", [], {**common, "strategy": one}) for one in ("ddp", "fsdp")]
    for strategy, where in product(("ddp", "fsdp"), ("forward", "head")):
        jobs.append((f"{strategy} {NEVER_TRIED[where]}", where, None, {**common, "strategy": strategy}))
    for strategy, where, ranks in CASES:
        options = {**common, "strategy": strategy}
        jobs.append((f"{strategy} {where} {ranks}", where, [0, 1] if ranks == "all" else [1], options))
    torchrun(2, "tests/training/failing.py", store.path, folder, json.dumps(jobs))
    return folder


@pytest.mark.parametrize(("strategy", "where", "ranks"), CASES)
def test_the_run_goes_on_by_the_next_path_on_every_rank(runs, strategy, where, ranks):
    run = runs / f"{strategy} {where} {ranks}"
    for rank in (0, 1):
        notice, started, *others = json.loads((run / f"{rank}.json").read_text())
        assert "injected" in notice["notice"] or "BackendCompilerFailed" in notice["notice"]
        assert started["attention"] == ("sdpa" if where in ("forward", "backward") else "varlen")
        assert not started["compiled"] and [one["checkpoint"] for one in others if "checkpoint" in one] == [1, 2]
    assert torch.equal(weights(run / "model"), weights(runs / f"{strategy} {NEVER_TRIED[where]}/model"))
    if where != "compilation":  # another path rounds otherwise
        assert_same_training(run / "model", runs / f"{strategy} clean/model", runs / "model", 0.3)
