"""Every command that shows a mix shows it as it will be trained, and says what a weight does to other sources."""

from collections import Counter
from pathlib import Path

import pytest
import yaml

from raysft.loading.plan import Plan
from raysft.store.reader import open_store
from raysft.training.batches import Batches
from tests.support import chat, write_jsonl

NOTE = "each source without one gets weight 1"


@pytest.fixture
def prepare(raysft, tiny_tokenizer):
    write_jsonl(Path("long.jsonl"), [chat(f"q{number:02}", "the river " * 9) for number in range(40)])
    write_jsonl(Path("short.jsonl"), [chat(f"q{number:02} " + "the river " * 8, "no") for number in range(10)])

    def run(*sources, **keys):
        recipe = {"sources": list(sources), "model": tiny_tokenizer, "out": "store", "max_length": 96, **keys}
        Path("recipe.yaml").write_text(yaml.safe_dump(recipe))
        done = raysft("prepare", "--recipe", "recipe.yaml")
        assert done.status == 0, done.err
        return done.out

    return run


def printed_mix(text):
    """Return each source's share of the trained tokens, and how many times it is seen."""
    rows = [line.split() for line in text.splitlines() if line.startswith("mix") and line.endswith(".jsonl")]
    return {name: (float(share[:-1]) / 100, float(times)) for *_, share, times, name in rows}


def trained_mix(plan, steps):
    packs = list(plan.store.packs())
    tokens = Counter()
    for step in range(steps):
        for pack_id in plan.packs(step):
            for sample in packs[pack_id].samples():
                tokens[sample.source] += sample.trained_tokens
    stored = plan.store.counts["sources"]
    return {
        name: pytest.approx((count / tokens.total(), count / stored[name]["trained_tokens"]), abs=0.01)
        for name, count in tokens.items()
    }


@pytest.mark.parametrize(
    "short, has_note",
    [("short.jsonl", False), ("short.jsonl:3", True), ({"path": "short.jsonl", "repeat": 4}, False)],
)
def test_prepare_prints_the_shares_and_the_times_seen_of_an_epoch(prepare, short, has_note):
    printed = prepare("long.jsonl", short)
    plan = Plan(open_store("store"), 8)
    assert printed_mix(printed) == trained_mix(plan, plan.steps_per_epoch)
    assert (NOTE in printed) == has_note
    assert ("~" in printed) == has_note  # only the weights make a part of a pass, whose tokens are estimated


def test_prepare_prints_the_mix_of_the_recipe_s_own_run(prepare):
    weights = {"short.jsonl": 1, "long.jsonl": 2}
    train = {"weights": weights, "mix_by": "tokens", "steps": 30, "global_batch": 4}
    printed = prepare("long.jsonl", "short.jsonl", train=train)
    assert printed_mix(printed) == trained_mix(Plan(open_store("store"), 4, weights=weights, mix_by="tokens"), 30)
    assert NOTE not in printed
    assert "would stop: a weight is given for 'x'" in prepare("long.jsonl", "short.jsonl", train={"weights": {"x": 1}})


def test_a_weight_says_what_it_does_to_the_other_sources(prepare, raysft, capsys):
    prepare("long.jsonl", {"path": "short.jsonl", "repeat": 4})
    assert raysft("batches", "store").err == ""
    assert raysft("batches", "store", "--weight", "long.jsonl:0").err == ""
    said = raysft("batches", "store", "--weight", "long.jsonl:9").err
    assert NOTE in said and "short.jsonl 0.40 times (without weights, 4)" in said
    assert raysft("inspect", "store", "--step", 0, "--weight", "long.jsonl:9", "--brief").err == said
    assert said in raysft("export", "store", "--to", "a.jsonl", "--steps", 1, "--weight", "long.jsonl:9").err
    assert said in raysft("export", "store", "--for", "trl", "--to", "for-trl", "--weight", "long.jsonl:9").err
    Batches("store", 1, weights={"long.jsonl": 9})
    assert capsys.readouterr().err == said
    prepare("long.jsonl:9", "short.jsonl")
    assert NOTE in raysft("validate", "--recipe", "recipe.yaml").out
