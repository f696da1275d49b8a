"""Scores outlive a change of the mix, are never deleted without a word, and are never taken for another model's."""

import json
import os
import shlex
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import raysft
from raysft import files
from raysft.cli.main import main
from raysft.errors import RaysftError
from raysft.inspecting.report.page import report_html
from raysft.modeling.weights.pretrained import Pretrained
from raysft.recipe.training import TrainOptions
from raysft.scoring import score as scoring
from raysft.scoring.models import weights_identity
from raysft.scoring.packs import Scorer
from raysft.scoring.score import Pool, score
from raysft.store.lock import reading
from raysft.store.score_files import shard_keys
from raysft.store.scores import Wanted
from raysft.training import startup
from raysft.training.hf_trainer import _weights_checksum
from tests.groups import prepared
from tests.support import write_jsonl, write_model
from tests.training.grouped import nearby_model, rated_rows
from tests.training.runs import BARE, run_here, weights


@pytest.fixture
def prepare(shallow_model, tmp_path, monkeypatch):
    """It prepares a mix of the files a, b and c, whose shards have several parts each."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("raysft.store.shards._GROUP_TOKENS", 320)
    for seed, name in enumerate("abc"):
        write_jsonl(Path(f"{name}.jsonl"), rated_rows(12, 2, seed))

    def run(*sources, out="store", objective="preference", **keys):
        return prepared(out, list(sources), shallow_model, objective, max_length=160, **keys)

    return run


@pytest.fixture
def computed(monkeypatch):
    """It counts the packs of each file that go through a scoring model."""
    packs_by_file = Counter()
    real = Scorer.__call__

    def counting(scorer, packs):
        packs_by_file.update(next(pack.samples()).source for pack in packs)
        return real(scorer, packs)

    monkeypatch.setattr(Scorer, "__call__", counting)
    return packs_by_file


@pytest.fixture(scope="module")
def shallow_model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), layers=1)


def table_of(store, pool=None, **options):
    return score(store, TrainOptions(**options), Wanted(), pool or Pool())


def packs_of(store, *names):
    return {name: store.counts["sources"][name]["packs"] for name in names}


def saved_parts():
    return set(Path("store").glob("scores/*/*-top*.parquet"))


@pytest.mark.parametrize("objective, overwrite", [("preference", False), ("binary", True)])
def test_a_change_of_the_mix_costs_only_the_changed_shards(prepare, computed, objective, overwrite, capsys):
    def scored_anew(*sources):
        computed.clear()
        table_of(prepare(*sources, objective=objective, overwrite=overwrite))
        return set(computed)

    assert scored_anew("a.jsonl", "b.jsonl") == {"a.jsonl", "b.jsonl"}
    assert not scored_anew({"path": "b.jsonl", "name": "renamed", "weight": 3}, "a.jsonl:1")
    assert not scored_anew("b.jsonl")
    assert scored_anew("c.jsonl", "a.jsonl", "b.jsonl") == {"c.jsonl"}
    write_jsonl(Path("a.jsonl"), rated_rows(11, 2))
    assert scored_anew("c.jsonl", "a.jsonl", "b.jsonl") == {"a.jsonl"}

    fresh = prepare("c.jsonl", "a.jsonl", "b.jsonl", out="fresh", objective=objective)
    changed = computed.total()
    said = capsys.readouterr().err
    assert f"Scoring {changed} packs in 1 shard with" in said
    assert f"reusing the scores of {fresh.counts['packs'] - changed} packs in 2 shards" in said
    assert table_of(raysft.open_store("store")) == table_of(fresh)


@pytest.mark.parametrize("objective, role", [("preference", "reference"), ("sft", "teacher")])
def test_training_on_a_larger_mix_scores_only_the_new_source(prepare, computed, shallow_model, objective, role):
    options = {role: nearby_model(shallow_model, Path("other")), **BARE}
    run_here(prepare("a.jsonl", objective=objective), "first", **options)
    computed.clear()
    store = prepare("b.jsonl", "a.jsonl", objective=objective)
    run_here(store, "second", **options)
    assert computed == packs_of(store, "b.jsonl")
    run_here(prepare("b.jsonl", "a.jsonl", out="fresh", objective=objective), "third", **options)
    assert weights(Path("second/model")).allclose(weights(Path("third/model")), atol=1e-4)


def test_only_a_second_overwrite_deletes_scores_and_both_runs_say_so(prepare, computed, shallow_model, capsys):
    table_of(prepare("a.jsonl"))
    of_a = saved_parts()
    table_of(prepare("a.jsonl", "b.jsonl"))
    of_both = saved_parts()
    capsys.readouterr()

    def said_by_prepare(**keys):
        prepare("a.jsonl", **keys)
        return [line for line in capsys.readouterr().err.splitlines() if "scores" in line]

    for keys in ({"overwrite": True}, {}):
        [line] = said_by_prepare(**keys)
        assert line.startswith("Kept ") and f"kB of scores by {shallow_model} for 1 shard" in line
    with reading(os.path.abspath("store")):
        [line] = said_by_prepare(overwrite=True)
    assert line.startswith("Kept ") and saved_parts() == of_both
    [line] = said_by_prepare(overwrite=True)
    assert line.startswith("Deleting ") and f"kB of scores by {shallow_model} for 1 shard" in line
    assert saved_parts() == of_a and not said_by_prepare(overwrite=True)
    main(["inspect", "store", "--worst", "1"])


def test_the_worst_records_are_never_those_of_another_mix(prepare, computed, shallow_model, capsys):
    other = nearby_model(shallow_model, Path("it's another").absolute())
    prepare("a.jsonl", "b.jsonl", out="my store")
    main(["score", "my store", "--model", other])
    for sources, new_files in ((["b.jsonl", "a.jsonl"], []), (["b.jsonl", "c.jsonl"], ["c.jsonl"])):
        store = prepare(*sources, out="my store")
        assert 'id="worst"' not in report_html(store)
        with pytest.raises(SystemExit):
            main(["inspect", "my store", "--worst", "1"])
        computed.clear()
        main(shlex.split(capsys.readouterr().err.partition("Run: raysft")[2]))
        assert computed == packs_of(store, *new_files)
        worst = capsys.readouterr().out.splitlines()[1].split()[-1]
        main(["inspect", "my store", "--worst", "1"])
        assert f"{worst}  loss" in capsys.readouterr().out


def test_the_worst_records_are_never_those_of_a_link_s_earlier_model(prepare, computed, shallow_model, capsys):
    store = prepare("a.jsonl")
    other = nearby_model(shallow_model, Path("other"))
    Path("latest").symlink_to(shallow_model)
    main(["score", "store", "--model", "latest"])
    for target, packs in ((other, store.counts["packs"]), (shutil.copytree(other, "copy"), 0)):
        Path("latest").unlink()
        Path("latest").symlink_to(target)
        with pytest.raises(SystemExit):
            main(["inspect", "store", "--worst", "1"])
        computed.clear()
        main(shlex.split(capsys.readouterr().err.partition("Run: raysft")[2]))
        assert computed.total() == packs
        loss = float(capsys.readouterr().out.splitlines()[1].split()[0])
        main(["inspect", "store", "--worst", "1"])
        assert float(capsys.readouterr().out.partition("  loss ")[2].split()[0]) == pytest.approx(loss, abs=0.006)


@pytest.mark.parametrize("keep_in", [None, "kept"])
def test_read_only_stores_share_the_scores_of_their_common_shards(prepare, computed, tmp_path, monkeypatch, keep_in):
    small = prepare("a.jsonl", out="stores/small")
    large = prepare("b.jsonl", "a.jsonl", out="stores/large")
    write = files.write_bytes

    def refusing(location, data):
        if location.startswith(str(tmp_path / "stores")):
            raise files.StorageError("it is read-only")
        write(location, data)

    monkeypatch.setattr(files, "write_bytes", refusing)
    pool = Pool(elsewhere=keep_in and files.locate(keep_in))
    first = table_of(small, pool)
    table_of(large, pool)
    assert table_of(small, pool) == first and computed == packs_of(large, "a.jsonl", "b.jsonl")
    assert len(list(Path(keep_in or "cache/raysft").glob("scores/*/records-*"))) == 2


def test_a_run_says_that_it_reuses_every_score(prepare):
    store = prepare("a.jsonl")
    for run, verb in (("first", "Scoring"), ("second", "Reusing the scores of")):
        [notice] = [event["notice"] for event in run_here(store, run, **BARE) if "notice" in event]
        assert notice.startswith(f"{verb} {store.counts['packs']} packs")


@pytest.mark.parametrize("command", ["score", "train"])
def test_a_shard_that_two_sources_have_is_scored_once(prepare, computed, command):
    store = prepare({"path": "a.jsonl", "name": "one"}, {"path": "a.jsonl", "name": "two"})
    if command == "score":
        table_of(store)
    else:
        run_here(store, "run", **BARE)
    assert computed.total() == store.counts["packs"] / 2


def test_deleting_a_model_s_last_scores_deletes_its_folder(prepare):
    table_of(prepare("a.jsonl"))
    prepare("b.jsonl")
    prepare("b.jsonl", overwrite=True)
    assert not list(Path("store/scores").iterdir())


def test_untouched_weights_are_hashed_once(prepare, monkeypatch):
    hashed = []
    monkeypatch.setattr("raysft.modeling.weights.pretrained.file_checksum", lambda path: hashed.append(path))
    table_of(prepare("a.jsonl"))
    assert len(hashed) == 1


def advice_of_inspect(capsys):
    with pytest.raises(SystemExit):
        main(["inspect", "store", "--worst", "1"])
    return capsys.readouterr().err.rpartition("has changed since. ")[2].strip()


def advised_flags(capsys):
    return shlex.split(advice_of_inspect(capsys).removeprefix("Run: "))[3:]


def test_another_model_s_records_do_not_stand_in_for_those_of_a_changed_one(prepare, shallow_model, capsys):
    table_of(prepare("a.jsonl"))
    other = nearby_model(shallow_model, Path("other").absolute())
    main(["score", "store", "--model", other, "--top-k", "4"])
    change_weights("other/model.safetensors")
    assert advised_flags(capsys) == ["--model", other, "--top-k", "4"]
    shutil.rmtree(other)
    prepare("a.jsonl", "b.jsonl")
    assert advised_flags(capsys) == []


def test_the_advised_command_reuses_the_scores_of_the_present_shards(prepare, capsys):
    table_of(prepare("b.jsonl", objective="sft"))
    prepare("a.jsonl", objective="sft")
    main(["score", "store", "--ifd"])
    prepare("b.jsonl", "c.jsonl", objective="sft")
    assert advised_flags(capsys) == []
    prepare("a.jsonl", "c.jsonl", objective="sft")
    assert advised_flags(capsys) == ["--ifd"]


def test_the_advised_command_goes_by_the_cache_only_for_its_own_shards(prepare, shallow_model, capsys):
    other = nearby_model(shallow_model, Path("other").absolute())
    table_of(prepare("a.jsonl"), model=other)
    shutil.move("store/scores", files.cache_folder() / "scores")
    prepare("a.jsonl", "b.jsonl")
    assert advised_flags(capsys) == ["--model", other]
    prepare("b.jsonl")
    assert advised_flags(capsys) == ["--ifd"]


def test_no_command_is_advised_with_a_model_that_lacks_the_added_tokens(prepare, capsys):
    run_here(prepare("a.jsonl", add_tokens=["<x>"]), "run", **BARE)
    assert advice_of_inspect(capsys) == "Run it with a --model that was trained with the store's added tokens."
    main(["score", "store", "--model", "run/model"])
    prepare("a.jsonl", "b.jsonl", add_tokens=["<x>"])
    assert advised_flags(capsys) == ["--model", os.path.abspath("run/model")]


def test_a_key_changes_with_what_decides_the_scores_and_with_nothing_else(prepare):
    store = prepare("a.jsonl", "b.jsonl")
    text_shard, image_shard = store.manifest.shards
    manifest = replace(store.manifest, shards=[text_shard, replace(image_shard, images=1)])

    def keys(**changes):
        return list(shard_keys(replace(store, manifest=replace(manifest, **changes))).values())

    def changed(**changes):
        return [before != after for before, after in zip(keys(), keys(**changes), strict=True)]

    assert changed(images={"processor": {"preprocessor_config.json": "{}"}}) == [False, True]
    assert changed(group_packs=7) == [True, True]
    assert changed(tokenizer=replace(manifest.tokenizer, vocab_size=600)) == [True, True]
    assert changed(recipe=manifest.recipe | {"objective": "binary"}) == [True, True]
    assert changed(tokenizer=replace(manifest.tokenizer, pad_id=9, files={}), fingerprint="other") == [False, False]
    encoded_anew = [replace(shard, checksum=shard.checksum[::-1]) for shard in manifest.shards]
    assert changed(shards=encoded_anew) == [False, False]


def test_a_precision_that_is_asked_for_is_not_served_by_another(prepare, computed):
    store = prepare("a.jsonl")
    table_of(store, precision="bf16")
    table_of(store)
    assert computed.total() == store.counts["packs"]
    table_of(store, precision="fp32")
    assert computed.total() == 2 * store.counts["packs"]


def change_weights(path):
    """Overwrite a weight file in place, keeping its size and its modification time."""
    before = os.stat(path)
    save_file({name: tensor * 1.5 for name, tensor in load_file(path).items()}, "changed", {"format": "pt"})
    Path(path).write_bytes(Path("changed").read_bytes())
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert os.stat(path).st_size == before.st_size


def change_config(folder, **changes):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def identity_of(name):
    model = Pretrained.find(name)
    return weights_identity(model, model.weights_name())


def test_a_model_is_known_by_its_weights_and_config_however_it_is_reached(shallow_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for copy in ("one", "two", "configured", "named"):
        shutil.copytree(shallow_model, copy)
    shutil.copytree(tmp_path / "one", "linked files", copy_function=os.symlink)
    Path("latest").symlink_to("one")
    first = identity_of(shallow_model)
    assert {identity_of(name) for name in ("one", "two", "linked files", "latest")} == {first}

    change_weights("one/model.safetensors")
    assert identity_of("latest") == identity_of("linked files") == identity_of("one") != first
    Path("latest").unlink()
    Path("latest").symlink_to("two")
    assert identity_of("latest") == first

    change_config("configured", rms_norm_eps=0.1)
    assert identity_of("configured") != first
    shutil.copy("named/model.safetensors", "named/other.safetensors")
    change_config("named", transformers_weights="other.safetensors")
    before = identity_of("named")
    change_weights("named/other.safetensors")
    assert identity_of("named") != before


def test_a_hub_name_is_known_by_its_commit(shallow_model, tmp_path, monkeypatch):
    identities = set()
    for commit in ("a" * 40, "b" * 40):
        snapshot = shutil.copytree(shallow_model, tmp_path / commit)
        monkeypatch.setattr(Pretrained, "folder", lambda model, snapshot=snapshot: snapshot)
        identities.add(identity_of("someone/model"))
    assert len(identities) == 2


def test_an_adapter_is_never_taken_for_its_base_or_for_another(shallow_model, tmp_path):
    def adapted(**settings):
        torch.manual_seed(0)
        return get_peft_model(AutoModelForCausalLM.from_pretrained(shallow_model), LoraConfig(r=2, **settings))

    models = [adapted(init_lora_weights=False, lora_alpha=alpha) for alpha in (2, 4, 4)]
    next(weight for name, weight in models[2].named_parameters() if "lora_A" in name).data += 1
    assert len({_weights_checksum(model) for model in [adapted(), *models]}) == 4

    folder = shutil.copytree(shallow_model, tmp_path / "both")
    models[0].save_pretrained(folder)
    with pytest.raises(RaysftError, match="holds an adapter beside its weights"):
        identity_of(str(folder))


@pytest.mark.parametrize("command", ["score", "train"])
def test_weights_that_change_before_they_are_loaded_save_no_scores(prepare, shallow_model, monkeypatch, command):
    store = prepare("a.jsonl")
    shutil.copytree(shallow_model, "latest")
    module, name = {"score": (scoring, "load_scoring_model"), "train": (startup, "build_reference")}[command]
    load = getattr(module, name)

    def change_and_load(*arguments, **keys):
        change_weights("latest/model.safetensors")
        return load(*arguments, **keys)

    monkeypatch.setattr(module, name, change_and_load)
    with pytest.raises(RaysftError, match="have changed since this command started"):
        if command == "score":
            table_of(store, model="latest")
        else:
            run_here(store, "run", reference="latest")
    assert not saved_parts()
