import gzip
import json
from pathlib import Path

import pytest

from raysft.cluster import choosing
from raysft.loading.plan import Plan
from tests.support import chat, write_jsonl

GOOD = [chat(f"question {number}", "river " * (number % 9 + 1)) for number in range(40)]


def test_each_kind_of_problem_has_a_count_and_its_first_lines(raysft):
    write_jsonl(Path("a.jsonl"), [*GOOD[:3], *[{"messages": 7}] * 7, GOOD[0]])
    done = raysft("validate", "a.jsonl")
    assert "a.jsonl: format messages, 4 of 11 records kept" in done.out
    assert "problem  7 rejected as wrong_type\n         a.jsonl:4-8: " in done.out
    assert "and 2 more" in done.out
    assert "a.jsonl:11 repeats a.jsonl:1" in done.out
    findings = json.loads(raysft("validate", "a.jsonl", "--json").out)
    (problem,) = findings["problems"]
    assert (problem["count"], [example["line"] for example in problem["examples"]]) == (7, [4, 5, 6, 7, 8])
    assert (findings["ok"], findings["duplicates"]["count"], findings["lengths"]) == (False, 1, None)
    assert [path.name for path in Path().iterdir()] == ["a.jsonl"]


@pytest.mark.parametrize(("limit", "status"), [(0.1, 0), (0.09, 1)])
def test_it_fails_past_max_rejects_and_not_at_it(raysft, limit, status):
    write_jsonl(Path("a.jsonl"), [*GOOD[:9], {"messages": 7}])
    assert raysft("validate", "a.jsonl", "--max-rejects", limit).status == status
    assert raysft("validate", "a.jsonl", "--max-rejects", limit, "--json").status == status


def test_a_file_that_cannot_be_read_still_gives_json(raysft):
    Path("a.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, GOOD)).encode())[:-30])
    done = raysft("validate", "a.jsonl.gz", "--json")
    assert (done.status, json.loads(done.out)["ok"]) == (1, False)


def test_its_sizes_steps_and_epochs_are_those_of_the_store(raysft, prepared, tiny_tokenizer):
    write_jsonl(Path("a.jsonl"), GOOD[:30])
    write_jsonl(Path("b.jsonl"), GOOD[30:])
    sources = ["a.jsonl:1", "b.jsonl:3"]
    flags = ["--model", tiny_tokenizer, "--max-length", 96, "--eval-fraction", 0.2, "--global-batch", 2, "--steps", 50]
    findings = json.loads(raysft("validate", *sources, *flags, "--json").out)
    store = prepared(*sources, eval_fraction=0.2)
    plan = Plan(store, 2)
    assert findings["sides"] == store.counts["sides"]
    assert findings["training"]["steps_per_epoch"] == plan.steps_per_epoch
    origin = [pack.members[0].source for pack in store.packs()]
    drawn = [origin[pack] for step in range(50) for pack in plan.packs(step)]
    for source, asked in zip(findings["training"]["sources"], (0.25, 0.75), strict=True):
        assert source["epochs"] == drawn.count(source["name"]) / origin.count(source["name"])
        assert source["asked_share"] == asked
    lengths = sorted(len(sample.ids) for side in ("train", "eval") for sample in store.samples(side))
    assert 0 <= findings["lengths"]["median"] - lengths[19] < findings["lengths"]["bucket"]
    assert 0 <= findings["lengths"]["longest"] - lengths[-1] < findings["lengths"]["bucket"]
    assert f"an epoch is {plan.steps_per_epoch} steps of 2 packs" in raysft("validate", *sources, *flags).out


def test_what_it_says_of_longer_limits_comes_true(raysft, tiny_tokenizer):
    write_jsonl(Path("a.jsonl"), [chat("q", "the " * words) for words in (5, 70, 150, 700)])

    def findings_at(length):
        return json.loads(
            raysft("validate", "a.jsonl", "--model", tiny_tokenizer, "--max-length", length, "--json").out
        )

    short = findings_at(64)
    assert [limit["max_length"] for limit in short["lengths"]["longer_limits"]] == [128, 256, 1024]
    for longer in short["lengths"]["longer_limits"]:
        assert findings_at(longer["max_length"])["lengths"]["lost_tokens"] == longer["lost_tokens"]
    kept = short["sides"]["train"]["trained_tokens"]
    assert kept + short["lengths"]["lost_tokens"] == findings_at(1024)["sides"]["train"]["trained_tokens"]


def test_large_input_goes_to_ray_and_gives_the_same_findings(raysft, tiny_tokenizer, cluster, monkeypatch):
    write_jsonl(Path("a.jsonl"), [*GOOD, {"messages": 7}, GOOD[0]])
    write_jsonl(Path("held.jsonl"), GOOD[5:7])
    Path("r.yaml").write_text("split_bytes: 2000")
    flags = ["validate", "a.jsonl", "--eval", "held.jsonl", "--recipe", "r.yaml", "--model", tiny_tokenizer, "--json"]
    on_ray = choosing.Executors.on_ray
    started = []

    def note_and_start(*arguments):
        started.append(arguments)
        return on_ray(*arguments)

    monkeypatch.setattr(choosing.Executors, "on_ray", note_and_start)
    here = json.loads(raysft(*flags).out)
    assert (started, here["eval_prompts"]["count"]) == ([], 2)
    monkeypatch.setattr(choosing, "SMALL_BYTES", 100)
    assert json.loads(raysft(*flags).out) == here
    assert started
