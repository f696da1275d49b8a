"""What the releases wrote and offered. These files never change.

Commit 2a7c0aa wrote format-1, e300911 wrote format-2, and 443e880 wrote format-3.
"""

import json
import shutil
from contextlib import nullcontext
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import raysft
from raysft.cli.main import main
from raysft.modeling.weights.pretrained import Pretrained
from raysft.preparing.storing.prepared_files import prepared_files
from raysft.store.manifest import digest
from tests.release import make
from tests.training.runs import assert_same_training, keep_worker_here

RECIPES = make.RECIPES_OF
STORES = [(release, name) for release, recipes in RECIPES.items() for name in recipes]


@pytest.fixture(autouse=True)
def pinned(release, tmp_path, monkeypatch):
    """A copy of the release's files becomes the working folder."""
    shutil.copytree(Path(__file__).with_name(release), tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    for file in make.naming_the_folder():
        file.write_text(file.read_text().replace("FOLDER", str(tmp_path)))
    return json.loads(Path("pinned.json").read_text())


@pytest.fixture(params=RECIPES)
def release(request):
    return request.param


def contents(store):
    """All but the work folder, whose index follows the input's times."""
    return {file: file.read_bytes() for file in Path(store).rglob("*") if file.is_file() and "work" not in file.parts}


@pytest.mark.parametrize("release, name", [*STORES, ("format-1", "dataset")])
def test_a_store_opens_whole_and_gives_the_same_order(name, pinned):
    store = raysft.open_store(name)
    main(["verify", name])
    assert store.fingerprint == pinned["stores"][name]["fingerprint"]
    assert sum(1 for side in ("train", "eval") for _ in store.samples(side)) == store.counts["samples"] > 15
    assert make.order(store) == pinned["stores"][name]["order"]
    assert set(next(iter(raysft.Batches(store, 1)))) >= set(pinned["batch_keys"])


@pytest.mark.parametrize("release, name", STORES)
def test_diff_reads_a_store_without_its_work_files(release, name, capsys):
    shutil.rmtree(Path(name, "work"))
    fresh = raysft.prepare({**make.COMMON, **RECIPES[release][name]}, out="fresh")
    main(["diff", name, "fresh", "--json", "--to", "diff.html"])
    findings = json.loads(capsys.readouterr().out)
    records = findings["records"]
    assert (records["added"], records["removed"], records["same"] + records["changed"]) == (0, 0, fresh.counts["kept"])
    assert (records["changed"] > 0) == ("eval_fraction" in RECIPES[release][name])  # it picks other records now
    assert [setting["key"] for setting in findings["settings"]] == ["revision of raysft's rules"]
    assert findings["template"] == []


@pytest.mark.parametrize("keeps_work", [True, False])
@pytest.mark.parametrize("release, name", STORES)
def test_preparing_a_store_again_leaves_it_as_it_is(release, name, keeps_work):
    before = contents(name)
    if not keeps_work:
        shutil.rmtree(Path(name, "work"))
    # `eval_fraction` picks other records now, so without `work` nothing shows that the input is the same.
    is_unknown = "eval_fraction" in RECIPES[release][name] and not keeps_work
    with pytest.raises(raysft.RaysftError, match="It stays as it is") if is_unknown else nullcontext():
        raysft.prepare({**make.COMMON, **RECIPES[release][name]}, out=name)
    assert contents(name) == before


@pytest.mark.parametrize("release, name", STORES)
def test_the_same_recipe_still_gives_the_same_samples(release, name):
    store = raysft.prepare({**make.COMMON, **RECIPES[release][name]}, out="fresh")
    assert on_both_sides(store) == on_both_sides(raysft.open_store(name))


def on_both_sides(store):
    return sorted((one.ids.tolist(), one.targets) for side in ("train", "eval") for one in store.samples(side))


@pytest.mark.parametrize("release", ["format-1"])
def test_a_store_of_a_dataset_is_left_as_it_is(cluster):
    before = contents("dataset")
    raysft.prepare(make.COMMON, sources=[make.dataset_source()], out="dataset")
    assert contents("dataset") == before


@pytest.fixture
def worker(release, request, monkeypatch):
    """A start on Ray takes some 20 s, so only format-2 has one. No other test trains on preferences there."""
    if release == "format-2":
        request.getfixturevalue("cluster")
    else:
        keep_worker_here(monkeypatch)


@pytest.mark.parametrize(
    "release", [pytest.param(name, marks=pytest.mark.ray) if name == "format-2" else name for name in RECIPES]
)
def test_a_checkpoint_resumes_to_the_weights_of_the_finished_run(release, worker):
    assert_same_training(raysft.train("tree", out="stopped", **make.TRAINING_OF[release]), "finished/model", "model")
    found, wanted = (
        [sorted(sum(event["ranks"], [])) for event in map(json.loads, lines) if "step" in event]  # noqa: RUF017
        for lines in (Path(run, "metrics.jsonl").read_text().splitlines() for run in ("stopped", "finished"))
    )
    assert found == wanted[2:] and len(found) == 2


@pytest.mark.parametrize("release", ["format-3"])
def test_scores_are_read_and_not_computed_again(capsys):
    store, before = raysft.open_store("tree"), contents("tree")
    assert store.manifest.format_version == 3 and store.has_images
    main([*make.SCORING, "--to", "again.parquet"])
    assert "0 parts scored" in capsys.readouterr().err and contents("tree").items() >= before.items()
    assert sorted(file.name[:7] for file in contents("tree").keys() - before.keys()) == ["identit", "records"]
    assert pq.read_table("again.parquet").equals(pq.read_table("records.parquet"), check_metadata=True)


@pytest.mark.parametrize("release, name", STORES)
def test_a_store_shows_which_files_it_was_made_from(release, name):
    recipe = RECIPES[release][name]
    names = {source.partition(":")[0] for source in recipe["sources"] + recipe.get("eval", [])}
    assert {file.name for file in prepared_files(raysft.open_store(name))} == names
    changed = Path(min(names))
    changed.write_text("".join(reversed(changed.read_text().splitlines(keepends=True))))
    assert {file.name for file in prepared_files(raysft.open_store(name))} == names - {changed.name}


@pytest.mark.parametrize("release", ["format-3"])
def test_the_work_files_of_a_failed_run_do_not_vouch_for_its_input(monkeypatch):
    recipe = {**make.COMMON, **RECIPES["format-3"]["flat"], "out": "flat"}
    Path("chats.jsonl").write_text(Path("held.jsonl").read_text() + "{malformed\n" * 5)
    with monkeypatch.context() as as_released, pytest.raises(raysft.RaysftError, match="are malformed"):
        as_released.setattr("raysft.preparing.plan.revision_of", lambda recipe: 7)
        raysft.prepare(recipe)
    with pytest.raises(raysft.RaysftError, match="its input has changed"):
        raysft.prepare(recipe)
    assert not prepared_files(raysft.open_store("flat"))


@pytest.mark.parametrize("is_scored_again", [False, True])
@pytest.mark.parametrize("release", ["format-3"])
def test_the_worst_records_are_never_those_of_earlier_weights(is_scored_again, monkeypatch):
    if is_scored_again:
        main(make.SCORING)
        monkeypatch.delattr(Pretrained, "weights_name")  # the stamp is enough from now on
    main(["inspect", "tree", "--worst", "1"])
    shutil.copy("model/model.safetensors", "teacher/model.safetensors")
    with pytest.raises(SystemExit):
        main(["inspect", "tree", "--worst", "1"])


@pytest.mark.parametrize("release", ["format-3"])
def test_a_run_resumes_from_folders_whose_configs_name_their_weights(worker):
    for model in ("model", "teacher"):
        shutil.copy(f"{model}/model.safetensors", f"{model}/named.safetensors")
        Path(model, "model.safetensors").rename(f"{model}.safetensors")
        config = Path(model, "config.json")
        config.write_text(json.dumps(json.loads(config.read_text()) | {"transformers_weights": "named.safetensors"}))
    file = Path("stopped/checkpoints/step-00000002/state.json")
    state = json.loads(file.read_text())
    state["start_weights"] = state["reference"]["weights"] = digest([])  # the release found no file to hash
    file.write_text(json.dumps(state))
    trained = raysft.train("tree", out="stopped", **make.TRAINING_OF["format-3"])
    Path("model.safetensors").rename("model/model.safetensors")
    assert_same_training(trained, "finished/model", "model")


@pytest.mark.parametrize("release", ["format-3"])
def test_scores_outlive_a_change_of_the_mix(capsys):
    main(["inspect", "tree", "--worst", "1"])
    recipe = {**make.COMMON, **RECIPES["format-3"]["tree"], "out": "tree", "overwrite": True}
    raysft.prepare(recipe, sources=["held.jsonl"])
    assert "of scores by" in capsys.readouterr().err
    raysft.prepare(recipe, sources=["held.jsonl", "questions.jsonl"])
    main([*make.SCORING, "--to", "again.parquet"])
    assert "1 part scored" in capsys.readouterr().err
    rows = [row for row in pq.read_table("again.parquet").to_pylist() if row["source"] == "questions.jsonl"]
    assert rows == pq.read_table("records.parquet").to_pylist()


def test_a_finished_run_is_finished(release, capsys):
    before = contents("finished")
    raysft.train("tree", out="finished", address="127.0.0.1:1", **make.TRAINING_OF[release])
    assert "has finished" in capsys.readouterr().err and contents("finished") == before


def test_every_name_argument_flag_and_recipe_key_is_still_there(pinned):
    was, now = pinned["interface"], json.loads(json.dumps(make.interface()))
    assert {*raysft.__all__} >= {"RaysftError", "Recipe"} and {*now["recipe_keys"]} >= {*was["recipe_keys"]}
    for command, flags in was["commands"].items():
        assert {*now["commands"][command]} >= {*flags}, command
    for name, arguments in was["names"].items():
        positional = [one for one in arguments if one[1] == "POSITIONAL_OR_KEYWORD"]
        assert [one[0] for one in now["names"][name][: len(positional)]] == [one[0] for one in positional], name
        known = {one[0]: one for one in now["names"][name]}
        for argument, kind, default in arguments:
            same = default is None or default.startswith("<") or known[argument][2] == default
            assert known[argument][1] == kind and same, (name, argument)
        added = [one for one in known.values() if one[0] not in [old[0] for old in arguments]]
        assert all(default is not None or kind.startswith("VAR") for _, kind, default in added), name
