"""`prepare` and `train --recipe` leave an unfinished run all that it needs."""

from pathlib import Path

import pytest

import raysft as package
from raysft.errors import RaysftError
from raysft.store.reader import Store
from raysft.store.runs import pin, pinned, unpin
from tests.accounting.decoded import answers
from tests.support import chat, write_jsonl
from tests.training.runs import run_here


def write_rows(answer):
    return write_jsonl(Path("a.jsonl"), [chat(f"question {index}", answer) for index in range(30)])


@pytest.mark.parametrize("ends", [True, False])
def test_the_shards_of_an_unfinished_run_stay_until_it_ends_or_overwrite(prepared, ends):
    old = prepared(write_rows("old"))
    Path("run").mkdir()
    pin(old.path, old.manifest, "run")
    assert set(answers(prepared(write_rows("new"), overwrite=False))) == {"new"}
    assert set(answers(Store(old.path, pinned(old.path, "run")))) == {"old"}
    if ends:
        unpin(old.path, "run")
    prepared("a.jsonl", overwrite=not ends)
    assert not Path(old.path, old.shards()[0].file).exists()


def test_train_changes_nothing_in_a_store_unless_its_run_can_resume(prepared, tiny_model, tmp_path):
    recipe = {"sources": [write_rows("old")], "model": tiny_model, "out": "store", "max_length": 96}
    old = package.prepare(recipe)
    run_here(old, tmp_path / "run", steps=2, global_batch=2, checkpoint_every=1, eval_every=0)
    write_rows("new")
    with pytest.raises(RaysftError, match="The store is unchanged"):
        package.train(recipe=recipe, out=tmp_path / "run", steps=4)
    assert package.open_store("store").manifest == old.manifest and set(answers(old)) == {"old"}
