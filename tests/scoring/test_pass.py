"""`score` gives each record its true loss, and computes only the parts that are not saved yet."""

import os
import re
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from raysft import files
from raysft.errors import RaysftError
from raysft.recipe.training import TrainOptions
from raysft.scoring import actors
from raysft.scoring import score as scoring
from raysft.scoring.models import load_scoring_model
from raysft.scoring.score import Pool, score
from raysft.store.scores import Wanted
from raysft.store.verify import faults
from raysft.types import Sample
from tests.loading.stores import random_samples, slow_loss, tree_samples, write_store
from tests.training.grouped import nearby_model


@pytest.fixture
def store(tmp_path, tiny_model):
    train = {"trees": tree_samples(14, weights=(0.5, 1))}
    return write_store(tmp_path / "store", train, {"held": random_samples(3)}, model=tiny_model, layout="tree", group=2)


def table_of(store, wanted=None, pool=None, **options):
    return score(store, TrainOptions(**options), wanted or Wanted(), pool or Pool())


def parts(folder):
    return {path.name: path for path in Path(folder).glob("scores/*/*-top*.parquet")}


@pytest.mark.parametrize("options", [{}, {"attention": "padded", "micro_batch": 2}])
def test_each_record_has_the_loss_that_transformers_gives_it(store, tiny_model, options):
    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    all_samples = [*store.samples(), *store.samples("eval")]
    rows = table_of(store, Wanted(ifd=True), **options).to_pylist()
    assert [(row["source"], row["line"]) for row in rows] == sorted(
        {(sample.source, sample.line) for sample in all_samples}
    )
    for row in rows:
        record_samples = [
            sample for sample in all_samples if (sample.source, sample.line) == (row["source"], row["line"])
        ]
        alone = []
        for sample in record_samples:
            [(start, end, weight)] = sample.targets
            ids = np.concatenate([sample.ids[: min(1, start - 1)], sample.ids[start - 1 : end]])
            alone.append(Sample(ids, [(len(ids) - end + start, len(ids), weight)]))
        with torch.no_grad():
            with_prompt = float(slow_loss(model, record_samples))
            without = float(slow_loss(model, alone))
        assert (row["loss"], row["ifd"]) == pytest.approx((with_prompt, with_prompt / without), rel=1e-5)
        assert row["trained_tokens"] == sum(sample.trained_tokens for sample in record_samples)


def test_it_goes_on_where_it_stopped_and_redoes_only_what_is_damaged(store, monkeypatch):
    whole = table_of(store, Wanted(top_k=4))
    scored_parts = []
    score_part = scoring.score_part

    def record_and_score(scorer, part):
        scored_parts.append(part)
        return score_part(scorer, part)

    monkeypatch.setattr(scoring, "score_part", record_and_score)
    assert table_of(store) == whole and not scored_parts  # a pass that kept more serves too
    before = list(parts(store.path).values())
    gone, damaged, *_ = before
    gone.unlink()
    damaged.write_bytes(damaged.read_bytes()[::-1])
    assert [fault for fault in faults(store) if fault.startswith("scores/")] == [
        f"{damaged.relative_to(store.path)}: does not have the size and checksum in its name"
    ]
    assert table_of(store, Wanted(top_k=4)) == whole and len(scored_parts) == 2
    assert sorted(parts(store.path).values()) == sorted(before)


def test_scores_of_other_weights_are_never_taken(store, tiny_model, tmp_path):
    table = table_of(store)
    other = nearby_model(tiny_model, tmp_path / "other")
    [first] = Path(store.path, "scores").iterdir()
    assert table_of(store, model=other)["loss"] != table["loss"]
    [second] = set(Path(store.path, "scores").iterdir()) - {first}
    shutil.rmtree(second)
    first.rename(second)
    with pytest.raises(RaysftError, match="are not of this model"):
        table_of(store, model=other)


def test_a_store_that_is_read_only_keeps_them_elsewhere(store, tmp_path, monkeypatch):
    write = files.write_bytes

    def refusing(location, data):
        if location.startswith(store.path):
            raise files.StorageError("it is read-only")
        write(location, data)

    monkeypatch.setattr(files, "write_bytes", refusing)
    table_of(store, pool=Pool(elsewhere=str(tmp_path / "kept")))
    assert parts(tmp_path / "kept") and not parts(store.path)


def test_a_model_that_is_spread_over_devices_gives_the_same(store, tiny_model):
    from raysft.modeling.weights.pretrained import Pretrained

    devices = [torch.device("cpu")] * 2
    losses = []
    for count in (1, 2):
        model, _ = load_scoring_model(
            store, Pretrained(tiny_model), TrainOptions(), devices[:count], False, pytest.fail
        )
        losses.append(float(slow_loss(model, list(store.samples("eval")))))
    assert losses[0] == losses[1] and model.model.layers[1]._forward_pre_hooks


def test_two_actors_of_which_one_is_lost_give_what_one_process_does(store, tmp_path, cluster, monkeypatch):
    wanted = table_of(store, Wanted(top_k=4, ifd=True))
    died = tmp_path / "died"
    before = {name: path.read_bytes() for name, path in parts(store.path).items()}
    shutil.rmtree(Path(store.path, "scores"))

    def dying(task, part):
        if part.row_group == 1 and not died.exists():
            died.touch()
            os._exit(1)
        task(part)

    on_actors = actors.on_actors
    monkeypatch.setattr(actors, "on_actors", lambda task, *rest, **keys: on_actors(partial(dying, task), *rest, **keys))
    on_actors_table = table_of(store, Wanted(top_k=4, ifd=True), workers=2)
    assert died.exists() and on_actors_table.select(["source", "line"]) == wanted.select(["source", "line"])
    assert np.allclose(on_actors_table["loss"], wanted["loss"], rtol=1e-6) and np.allclose(
        on_actors_table["ifd"], wanted["ifd"], rtol=1e-6
    )
    assert {re.sub(r"-\d+-\w+.parquet", "", name) for name in before} == {
        re.sub(r"-\d+-\w+.parquet", "", name) for name in parts(store.path)
    }
