"""Steps, formats, groups, executors and sinks: what plugs in is accounted for, and the commands cannot disagree."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import raysft
from raysft.cli.main import main
from raysft.curation.steps import STEPS, Step
from raysft.errors import RaysftError, Skip
from raysft.formats.registry import FORMATS, Format
from raysft.packing.packs import pack_samples
from raysft.preparing.prepare import prepare_store
from raysft.store.shards import from_table
from raysft.types import Chat, Message
from tests.loading.stores import random_samples, tree_samples
from tests.support import chat, write_jsonl


@pytest.fixture
def recipe(tiny_tokenizer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl(Path("a.jsonl"), [chat(f"question {at}", "answer") for at in range(1, 9)])
    return {"sources": ["a.jsonl"], "model": tiny_tokenizer, "max_length": 128, "split_bytes": 300, "out": "store"}


def prepare(recipe, **keys):
    return prepare_store(raysft.load_recipe(recipe, **keys), prefer_here=True)


def command(capsys, recipe, *arguments):
    """The exit status and stdout."""
    Path("recipe.yaml").write_text(json.dumps(recipe))
    capsys.readouterr()
    try:
        main([*arguments, "--recipe", "recipe.yaml"])
    except SystemExit as stop:
        return stop.code, capsys.readouterr().out
    return 0, capsys.readouterr().out


def add_steps(request):
    """Rows: line 1 is doubled, and line 2 gets another answer. Records: every other line is skipped."""

    def edit(entries):
        edits = {
            1: lambda row: (row, chat("an added question", "answer")),
            2: lambda row: {"prompt": "q", "completion": "edited"},
        }
        return [edits.get(entry.line, lambda row: row)(entry.record) for entry in entries]

    def thin(entries):
        stays = [entry.line < 3 or entry.line % 2 for entry in entries]
        return [
            one.record if kept else Skip("thinned", "it is one too many.")
            for one, kept in zip(entries, stays, strict=True)
        ]

    STEPS[:0] = [lambda *_: Step("thin", thin, fingerprint=1), lambda *_: Step("edit", edit, "rows")]
    request.addfinalizer(lambda: STEPS.__delitem__(slice(2)))


def test_a_step_s_results_are_accounted_for_alike_by_prepare_validate_and_inspect(recipe, request, capsys):
    add_steps(request)
    store = prepare(recipe)
    assert sorted(sample.line for sample in store.samples()) == [1, 1, 2, 3, 5, 7]
    assert [(one["line"], one["reason"]) for one in store.rejects()] == [(at, "thinned") for at in (4, 6, 8)]
    found = json.loads(command(capsys, recipe, "validate", "--json")[1])
    assert found["counts"] == {fate: store.counts[fate] for fate in found["counts"]} and found["counts"]["records"] == 9
    assert found["sides"] == store.counts["sides"]
    shown = command(capsys, recipe, "inspect", "a.jsonl:2-4")[1]
    assert "⟦edited" in shown and "a.jsonl:4  skipped as thinned" in shown


def test_a_step_with_another_fingerprint_redoes_its_splits_and_equals_a_fresh_run(recipe, request):
    add_steps(request)
    prepare(recipe)
    STEPS[0] = lambda *_: Step("thin", lambda entries: [one.record for one in entries], fingerprint=2)
    again = prepare(recipe)
    assert again.counts["kept"] == 9 and again.manifest == prepare(recipe, out="fresh").manifest


@pytest.mark.parametrize("apply", [lambda entries: [], lambda entries: [()] * len(entries)])
def test_a_step_cannot_lose_a_record_without_a_reason(recipe, monkeypatch, apply):
    monkeypatch.setattr("raysft.curation.steps.STEPS", [lambda *_: Step("leaky", apply)])
    with pytest.raises(ValueError, match="the step leaky must give a result for each entry"):
        prepare(recipe)


def test_the_lazy_pipeline_on_ray_leaves_out_what_prepare_does(recipe, request, cluster):
    add_steps(request)
    write_jsonl(Path("b.jsonl"), [chat("question 1", "answer"), chat("new", "answer"), chat("kept", "answer")])
    write_jsonl(Path("held.jsonl"), [chat("question 5", "other")])
    names = {name: str(Path(f"{name}.jsonl").absolute()) for name in ("a", "b", "held")}
    recipe |= {"sources": [names["a"], names["b"]], "eval": [names["held"]], "dedup": True}
    recipe["sources"][0] = {"path": names["a"], "take": 3}
    packs = [
        pack for block in raysft.pipeline(recipe).iter_batches(batch_format="pyarrow") for pack in from_table(block)
    ]
    store = prepare(recipe)
    assert store.counts["unlisted"] == 1
    assert {"duplicate", "eval_prompt", "thinned"} == {one["reason"] for one in store.rejects()}
    assert sorted(pack.ids.tolist() for pack in packs) == sorted(pack.ids.tolist() for pack in store.packs())


def test_validate_and_inspect_agree_with_prepare_when_every_training_prompt_is_in_eval(recipe, capsys):
    write_jsonl(Path("held.jsonl"), [chat(f"question {at}", "other") for at in range(1, 9)])
    recipe["eval"] = ["held.jsonl"]
    with pytest.raises(RaysftError, match=r"nothing of a\.jsonl can be trained") as failed:
        prepare(recipe)
    status, printed = command(capsys, recipe, "validate", "--json")
    assert status == 1 and str(failed.value).startswith(json.loads(printed)["failure"])
    assert "skipped as eval_prompt" in command(capsys, recipe, "inspect", "a.jsonl:3")[1]


def test_a_new_format_is_its_functions_and_a_line_in_the_registry(recipe, monkeypatch, capsys):
    def parse(row, context):
        return Chat([Message("user", row["riddle"], -1), Message("assistant", row["solved"], 0)])

    write_jsonl(Path("a.jsonl"), [{"riddle": "What has keys?", "solved": "A piano."}])
    with pytest.raises(RaysftError, match="`format` is 'riddle': should be one of preference"):
        prepare(recipe, format="riddle")
    monkeypatch.setitem(FORMATS, "riddle", Format("riddle", lambda row: "riddle" in row, parse))
    for keys in ({}, {"format": "riddle", "out": "named"}):
        assert prepare(recipe, **keys).manifest.statistics["total"]["formats"] == {"riddle": 1}
    main(["schema"])
    assert '"riddle"' in capsys.readouterr().out


@pytest.mark.parametrize("layout", ["flat", "tree"])
def test_packing_never_parts_a_group(layout):
    grouped = [replace(one, group=at % 2, score=float(at)) for at, one in enumerate(tree_samples(40, turn=4))]
    grouped.sort(key=lambda one: (one.line, one.group))
    samples = [*grouped, *random_samples(30)]
    packs, homes = pack_samples(samples, 64, layout), {}
    for at, pack in enumerate(packs):
        for one in (one for one in pack.samples() if one.group is not None):
            homes.setdefault((one.line, one.group), set()).add(at)
    assert {len(found) for found in homes.values()} == {1} and max(len(pack.ids) for pack in packs) <= 64
    found, wanted = (
        sorted((one.source, one.line, one.score or 0, np.array(one.ids).tolist()) for one in some)
        for some in ([one for pack in packs for one in pack.samples()], samples)
    )
    assert found == wanted


def test_a_small_input_is_prepared_with_no_ray_torch_or_transformers(recipe):
    code = f"import raysft, sys; raysft.prepare({recipe}); print({{'ray', 'torch', 'transformers'}} & set(sys.modules))"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=600)
    assert done.stdout == "set()\n", done.stderr
    assert raysft.open_store("store").manifest == prepare(recipe, out="again").manifest
