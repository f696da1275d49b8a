"""A step's `sources` and `worst`, against each sample run alone through the plain model."""

import json
from collections import defaultdict
from dataclasses import replace
from itertools import permutations
from statistics import median_low

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from torch.nn.functional import logsigmoid
from transformers import AutoModelForCausalLM

from raysft.cli.main import main
from raysft.errors import RaysftError
from raysft.modeling import chunks, head
from raysft.samples.scored.group_counts import answers_of, best_answers
from raysft.store.manifest import SourceInfo
from raysft.training import ranks
from raysft.training.loop import Worker
from raysft.types import Sample
from tests import support
from tests.forking import torchrun
from tests.groups import prepared
from tests.loading.stores import random_samples, slow_loss, write_store
from tests.loading.test_loss_index import overlapping_samples
from tests.training.grouped import nearby_model, rated_rows
from tests.training.runs import BARE, model_folder, spec_for
from tests.training.test_distilling import divergence
from tests.training.test_group_losses import logprob, mismatched

load = AutoModelForCausalLM.from_pretrained


def whole_epoch(store):
    return {"global_batch": store.counts["packs"], "uneven": True, "micro_batch": 2, "steps": 1, **BARE}


def first_event(store, run, **options):
    """Return the event of a step that has the whole store, and the worker as it was before the step."""
    events = []
    spec = spec_for(store, run, **whole_epoch(store) | {"learning_rate": 1e-30} | options)
    worker = Worker(spec, torch.device("cpu"), events.append)
    worker.start(0)
    worker.train_step(next(worker.batches.by_step()), 0.0)
    return events[-1], worker


def approximately(records, tolerance=1e-4):
    return [{**record, "loss": pytest.approx(record["loss"], rel=tolerance)} for record in records]


def samples_of(pack):
    return list(pack.samples())


def groups_of(pack):
    """Return each group as its first sample, its answers and the samples that those index."""
    samples = list(pack.samples())
    return [(samples[group[0].samples[0]], group, samples) for group in answers_of(samples)]


def assert_as_alone(event, store, loss_of, items_of=samples_of, tolerance=1e-4):
    """`loss_of` takes samples or groups, and returns the loss of a step that holds only those."""
    source_of_pack = [shard.source for shard in store.shards() for _ in range(shard.packs)]
    by_source = defaultdict(list)
    by_record = defaultdict(list)
    for pack_id in (pack_id for pack_ids in event["ranks"] for pack_id in pack_ids):
        for item in items_of(store.pack(pack_id)):
            sample = item if isinstance(item, Sample) else item[0]
            by_source[source_of_pack[pack_id]].append(item)
            by_record[sample.source, sample.line].append(item)
    with torch.no_grad():
        sources = {name: float(loss_of(items)) for name, items in by_source.items()}
        records = {record: float(loss_of(items)) for record, items in by_record.items()}
    assert len(sources) > 1 and event["sources"] == pytest.approx(sources, rel=tolerance)
    worst = sorted(records, key=records.get, reverse=True)[:5]
    wanted = [{"source": file, "line": line, "loss": records[file, line]} for file, line in worst]
    assert event["worst"] == approximately(wanted, tolerance)
    return records


@pytest.fixture(scope="module")
def trees(tmp_path_factory, shallow_model):
    """Records share trained tokens, one fills several packs, and two sources read one file."""
    random = np.random.default_rng(0)
    opening = random.integers(3, 300, 66)
    alike = []
    for line in range(1, 5):
        ids = np.concatenate([opening, random.integers(3, 300, 3)]).astype(np.int32)
        alike.append(Sample(ids, [(62 + line % 2, len(ids), line / 2)], "alike.jsonl", line))
    large = [replace(sample, source="large.jsonl", line=1) for sample in random_samples(12, weights=(0.5, 2))]
    train = {"a": alike + large, "b": overlapping_samples(3, 0), "again": overlapping_samples(1, 0)}
    store = write_store(tmp_path_factory.mktemp("trees"), train, model=shallow_model, layout="tree", length=80)
    packs = list(store.packs())
    assert sum(any(member.source == "large.jsonl" for member in pack.members) for pack in packs) > 2
    assert any([member.source for member in pack.members].count("alike.jsonl") == 4 for pack in packs)
    return store


@pytest.fixture(scope="module")
def other_model(tmp_path_factory, shallow_model):
    return nearby_model(shallow_model, tmp_path_factory.mktemp("other"))


@pytest.fixture(scope="module")
def grouped(tmp_path_factory, shallow_model):
    folder = tmp_path_factory.mktemp("grouped")
    stores = {}
    for objective, most_answers in (("preference", 4), ("binary", 2)):
        rows_by_file = {folder / f"{objective}{seed}.jsonl": rated_rows(4, most_answers, seed) for seed in range(2)}
        files = [support.write_jsonl(file, rows) for file, rows in rows_by_file.items()]
        stores[objective] = prepared(folder / objective, files, shallow_model, objective, max_length=160)
    return stores


@pytest.mark.parametrize(
    "options", [{}, {"attention": "padded"}, {"attention": "varlen"}, {"lora_rank": 2, "lora_targets": ["lm_head"]}]
)
def test_the_losses_are_exact_on_trees(trees, tmp_path, options, monkeypatch):
    monkeypatch.setattr(chunks, "_MOST_ROWS", 16)
    event, _ = first_event(trees, tmp_path, **options)
    model = load(trees.model)
    assert_as_alone(event, trees, lambda samples: slow_loss(model, samples))


def test_the_plain_loss_gives_them_too(trees, tmp_path, monkeypatch):
    monkeypatch.setattr(head, "head_of", lambda model, batch: None)
    model = load(trees.model)
    assert_as_alone(first_event(trees, tmp_path)[0], trees, lambda samples: slow_loss(model, samples))


def test_the_sources_average_to_the_step_s_loss(store, tmp_path):
    event, _ = first_event(store, tmp_path, global_batch=sum(shard.packs for shard in store.shards()))
    source_of_pack = [shard.source for shard in store.shards() for _ in range(shard.packs)]
    weights = defaultdict(float)
    for source, pack in zip(source_of_pack, store.packs(), strict=True):
        weights[source] += float(pack.run_weight @ pack.run_length)
    losses = [event["sources"][name] for name in weights]
    assert event["loss"] == pytest.approx(np.average(losses, weights=list(weights.values())), rel=1e-6)


def test_a_record_s_loss_is_that_of_the_score_table(trees, tmp_path):
    main(["score", trees.path, "--to", str(tmp_path / "scores.parquet")])
    table = pq.read_table(tmp_path / "scores.parquet", columns=["source", "line", "loss"])
    wanted = table.sort_by([("loss", "descending")]).to_pylist()[:5]
    assert first_event(trees, tmp_path / "run")[0]["worst"] == approximately(wanted)


def test_a_pack_that_a_step_has_twice_counts_twice_but_is_no_longer(tmp_path, shallow_model):
    small = random_samples(2, 1, source="small.jsonl", longest=30)
    train = {SourceInfo("a", 1): random_samples(12), SourceInfo("small", 1): small}
    store = write_store(tmp_path / "store", train, model=shallow_model)
    event, _ = first_event(store, tmp_path / "run", global_batch=4)
    assert len(set(event["ranks"][0])) == 3
    model = load(shallow_model)
    records = assert_as_alone(event, store, lambda samples: slow_loss(model, samples))
    assert event["medians"]["small"] == pytest.approx(median_low(records["small.jsonl", line] for line in (1, 2)))
    tokens = {record["line"]: record["tokens"] for record in event["suspects"] if record["name"] == "small"}
    assert tokens and all(small[line - 1].trained_tokens == count for line, count in tokens.items())


def test_the_router_s_loss_is_in_the_step_s_but_in_no_source_s(trees, tmp_path):
    folder = model_folder(tmp_path / "moe", "qwen3_moe")
    event, _ = first_event(trees, tmp_path, model=folder, router_loss=1.0)
    model = load(folder)
    assert_as_alone(event, trees, lambda samples: slow_loss(model, samples))
    assert event["loss"] > max(event["sources"].values()) + 1


def test_under_a_teacher_they_are_divergences(trees, other_model, tmp_path):
    event, _ = first_event(trees, tmp_path, teacher=other_model, top_k=4, sft_weight=0.3)
    student = load(trees.model)
    teacher = load(other_model)
    assert_as_alone(event, trees, lambda samples: divergence(student, teacher, samples, 4, 0.3), tolerance=2e-3)


def slow_group_loss(store, policy, reference, loss="dpo", sft_weight=0.0):
    """Return a function that gives the loss of some groups, by the formulas of docs/preferences.md."""
    beta = 0.1
    baseline = 0.0
    if loss == "kto":
        gains = [logprob(policy, sample) - logprob(reference, sample) for sample in map(mismatched, store.samples())]
        baseline = torch.stack(gains).mean().clamp(min=0)

    def reward_of(answer, samples):
        [sample] = (samples[number] for number in answer.samples)
        if loss == "reward":
            return policy(input_ids=torch.tensor(sample.ids)[None].long()).logits[0, 0]
        gain = logprob(policy, sample)
        if loss != "simpo":
            gain -= logprob(reference, sample)
        if loss in ("dpo", "kto"):
            return beta * gain
        return beta * gain / answer.tokens

    def loss_of_pair(margin):
        if loss == "ipo":
            return ((margin - 0.5) / beta) ** 2
        return -logsigmoid(margin - 0.5 if loss == "simpo" else margin)

    def loss_of_group(group, samples):
        rewards = [(answer.score, reward_of(answer, samples)) for answer in group]
        if loss == "kto":
            [(score, reward)] = rewards
            return torch.sigmoid((beta * baseline - reward) * (1 if score > 0 else -1))
        pairs = [(better, worse) for better, worse in permutations(rewards, 2) if better[0] > worse[0]]
        return torch.stack([loss_of_pair(better[1] - worse[1]) for better, worse in pairs]).mean()

    def loss_of_groups(groups):
        total = torch.stack([loss_of_group(group, samples) for _, group, samples in groups]).mean()
        best = [samples[answer.samples[0]] for _, group, samples in groups for answer in best_answers(group)]
        if sft_weight and best:
            total += sft_weight * slow_loss(policy, best)
        return total

    return loss_of_groups


@pytest.mark.parametrize(
    "options",
    [
        {"loss": "dpo", "sft_weight": 0.5},
        {"loss": "dpo_norm"},
        {"loss": "ipo"},
        {"loss": "simpo"},
        {"loss": "reward"},
        {"loss": "kto", "sft_weight": 0.5},
    ],
    ids=lambda options: options["loss"],
)
def test_each_loss_over_groups_gives_them(grouped, other_model, tmp_path, options):
    store = grouped["binary" if options["loss"] == "kto" else "preference"]
    others = {"attention": "padded"} if options["loss"] == "ipo" else {}
    if options["loss"] not in ("simpo", "reward"):
        others["reference"] = other_model
    event, worker = first_event(store, tmp_path, **options, **others)
    policy = worker.model.eval() if options["loss"] == "reward" else load(store.model)
    assert_as_alone(event, store, slow_group_loss(store, policy, load(other_model), **options), groups_of)


def test_two_workers_give_the_numbers_of_one(trees, grouped, other_model, tmp_path, monkeypatch):
    monkeypatch.setattr(ranks, "_FIRST_CAPACITY", 16)  # so that the gather has to grow
    dpo = {"reference": other_model, "sft_weight": 0.5}
    jobs = {
        "trees": (trees, {}),
        "fsdp padded": (trees, {"strategy": "fsdp", "attention": "padded"}),
        "an idle worker": (trees, {"global_batch": 1, "steps": 2}),
        "slices": (trees, {"context_parallel": 2}),
        "dpo": (grouped["preference"], dpo),
        "dpo slices": (grouped["preference"], {"context_parallel": 2, **dpo}),
        "kto and an idle worker": (grouped["binary"], {"reference": other_model, "global_batch": 1}),
    }
    listed = [(store.path, str(tmp_path / name), whole_epoch(store) | more) for name, (store, more) in jobs.items()]
    torchrun(2, "tests/training/grouped.py", tmp_path, json.dumps([(2, listed)]))

    for name, (store, options) in jobs.items():
        shared = next(event for event in torch.load(tmp_path / f"{name}.pt") if "step" in event)
        alone, _ = first_event(store, tmp_path / "alone", **options | {"context_parallel": 1})
        for key in ("sources", "medians"):
            assert shared[key] == pytest.approx(alone[key], rel=1e-4), name
        for key in ("worst", "suspects"):
            assert shared[key] == approximately(alone[key]), name
        if name == "trees":
            for pack_ids in shared["ranks"]:
                files = {member.source for pack_id in pack_ids for member in store.pack(pack_id).members}
                assert "large.jsonl" in files


def test_a_gather_is_one_collective_call_unless_an_object_outgrows_all_before_it(monkeypatch):
    sent_rows = []

    def all_gather(row):
        sent_rows.append(row)
        return torch.stack([row, row])

    monkeypatch.setattr(ranks.dist, "is_initialized", lambda: True)
    monkeypatch.setattr(ranks, "_all_gather", all_gather)
    gather = ranks.ObjectGather(torch.device("cpu"))
    for size, calls in ((10, 1), (100_000, 2), (120_000, 1), (10, 1)):
        sent_rows.clear()
        assert gather("x" * size) == ["x" * size] * 2 and len(sent_rows) == calls


@pytest.mark.parametrize("fault", [float("nan"), float("inf")])
def test_a_record_whose_loss_is_not_finite_comes_first_and_is_named(tmp_path, shallow_model, train, monkeypatch, fault):
    samples = random_samples(12, source="bad.jsonl")
    samples[6].ids[-1] = 200
    sources = {"bad": samples, "good": random_samples(4, 1)}
    store = write_store(tmp_path / "store", sources, model=shallow_model)
    losses_and_gradient = chunks._losses_and_gradient

    def faulty(raw, ids, *arguments):
        losses, gradient = losses_and_gradient(raw, ids, *arguments)
        return losses.masked_fill(ids[:, None] == 200, fault), gradient

    def break_the_loss(event):
        if "started" in event:  # the check before training is over
            monkeypatch.setattr(chunks, "_losses_and_gradient", faulty)

    train.during = break_the_loss
    with pytest.raises(RaysftError, match=rf"worst records:\n  loss +{fault}  raysft inspect \S+ --line bad.jsonl:7\n"):
        train(store, tmp_path / "run", **whole_epoch(store))
    last_line = (tmp_path / "run/metrics.jsonl").read_text().splitlines()[-1]
    event = json.loads(last_line, parse_constant=pytest.fail)
    first, *others = event["worst"]
    assert first == {"source": "bad.jsonl", "line": 7, "loss": None} and all(record["loss"] > 0 for record in others)
    assert event["sources"]["bad"] is None and event["sources"]["good"] > 0
