"""A new step or format is accounted for, and `prepare`, `validate`, `inspect` and `pipeline` agree on it."""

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
    write_jsonl(Path("a.jsonl"), [chat(f"question {number}", "answer") for number in range(1, 9)])
    return {"sources": ["a.jsonl"], "model": tiny_tokenizer, "max_length": 128, "split_bytes": 300, "out": "store"}


def prepare(recipe, **keys):
    return prepare_store(raysft.load_recipe(recipe, **keys), prefer_here=True)


def command(capsys, recipe, *arguments):
    """Run a command on the recipe, and return its exit status and stdout."""
    Path("recipe.yaml").write_text(json.dumps(recipe))
    capsys.readouterr()
    try:
        main([*arguments, "--recipe", "recipe.yaml"])
    except SystemExit as stop:
        return stop.code, capsys.readouterr().out
    return 0, capsys.readouterr().out


def add_steps(request):
    """Add a row step that doubles line 1 and edits line 2, and a record step that skips the even lines after it."""

    def edit(entries):
        edits = {
            1: lambda row: (row, chat("an added question", "answer")),
            2: lambda row: {"prompt": "q", "completion": "edited"},
        }
        return [edits.get(entry.line, lambda row: row)(entry.record) for entry in entries]

    def thin(entries):
        results = []
        for entry in entries:
            if entry.line < 3 or entry.line % 2 == 1:
                results.append(entry.record)
            else:
                results.append(Skip("thinned", "it is one too many."))
        return results

    STEPS[:0] = [lambda *_: Step("thin", thin, fingerprint=1), lambda *_: Step("edit", edit, "rows")]
    request.addfinalizer(lambda: STEPS.__delitem__(slice(2)))


def test_validate_shows_what_a_new_step_filters_out(recipe, request, capsys):
    def keep_the_first_line(entries):
        return [entry.record if entry.line == 1 else Skip("filtered", "it comes late.") for entry in entries]

    STEPS.append(lambda *_: Step("first", keep_the_first_line, fingerprint=1))
    request.addfinalizer(STEPS.pop)
    status, output = command(capsys, recipe, "validate")
    assert status == 0
    assert "8 read − 7 filtered 1 kept" in " ".join(output.split())


def test_a_failure_names_the_file_of_rejects_only_if_that_lists_a_record(recipe):
    with pytest.raises(RaysftError, match="filtered") as failure:
        prepare(recipe, sources=[{"path": "a.jsonl", "where": "len(messages) > 99"}])
    assert "rejects.jsonl" not in str(failure.value)

    write_jsonl(Path("a.jsonl"), [chat("unanswered")])
    with pytest.raises(RaysftError, match=r"listed in .*rejects\.jsonl"):
        prepare(recipe)
    assert Path("store/rejects.jsonl").read_text().count("\n") == 1


def test_a_step_s_results_are_accounted_for_alike_by_prepare_validate_and_inspect(recipe, request, capsys):
    add_steps(request)
    store = prepare(recipe)
    assert sorted(sample.line for sample in store.samples()) == [1, 1, 2, 3, 5, 7]
    assert [(reject["line"], reject["reason"]) for reject in store.rejects()] == [
        (number, "thinned") for number in (4, 6, 8)
    ]
    report = json.loads(command(capsys, recipe, "validate", "--json")[1])
    assert (
        report["counts"] == {fate: store.counts[fate] for fate in report["counts"]} and report["counts"]["records"] == 9
    )
    assert report["sides"] == store.counts["sides"]
    shown = command(capsys, recipe, "inspect", "a.jsonl:2-4")[1]
    assert "⟦edited" in shown and "a.jsonl:4  skipped as thinned" in shown


def test_a_step_with_another_fingerprint_redoes_its_splits_and_equals_a_fresh_run(recipe, request):
    add_steps(request)
    prepare(recipe)
    STEPS[0] = lambda *_: Step("thin", lambda entries: [entry.record for entry in entries], fingerprint=2)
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
    assert {"duplicate", "eval_prompt", "thinned"} == {reject["reason"] for reject in store.rejects()}
    assert sorted(pack.ids.tolist() for pack in packs) == sorted(pack.ids.tolist() for pack in store.packs())


def test_validate_and_inspect_agree_with_prepare_when_every_training_prompt_is_in_eval(recipe, capsys):
    write_jsonl(Path("held.jsonl"), [chat(f"question {number}", "other") for number in range(1, 9)])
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
    grouped = [
        replace(sample, group=index % 2, score=float(index)) for index, sample in enumerate(tree_samples(40, turn=4))
    ]
    grouped.sort(key=lambda sample: (sample.line, sample.group))
    samples = [*grouped, *random_samples(30)]
    packs = pack_samples(samples, 64, layout)
    packs_by_group = {}
    for index, pack in enumerate(packs):
        for sample in pack.samples():
            if sample.group is not None:
                packs_by_group.setdefault((sample.line, sample.group), set()).add(index)
    assert {len(indices) for indices in packs_by_group.values()} == {1} and max(len(pack.ids) for pack in packs) <= 64

    def comparable(unordered):
        return sorted(
            (sample.source, sample.line, sample.score or 0, np.array(sample.ids).tolist()) for sample in unordered
        )

    assert comparable(sample for pack in packs for sample in pack.samples()) == comparable(samples)


def test_a_small_input_is_prepared_with_no_ray_torch_or_transformers(recipe):
    code = f"import raysft, sys; raysft.prepare({recipe}); print({{'ray', 'torch', 'transformers'}} & set(sys.modules))"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=600)
    assert done.stdout == "set()\n", done.stderr
    assert raysft.open_store("store").manifest == prepare(recipe, out="again").manifest
