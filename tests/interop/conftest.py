import random

import pytest

from raysft.formats.load_recipe import load_recipe
from raysft.preparing.prepare import prepare_store
from tests.inspecting.conftest import prepared, raysft  # noqa: F401
from tests.interop.stores import own_template, random_chats, random_trees
from tests.support import write_jsonl


@pytest.fixture(scope="session")
def stores(tiny_model, tmp_path_factory):
    """`trees` has branches, a repeated source and an evaluation side; `flat` has none; `weighted` has fractions.

    Those end a turn with a token that is not the model's EOS. `plain` has another template, which ends it with EOS.
    `added` has another template, a variable, and more added tokens than the model has spare rows.
    """
    folder = tmp_path_factory.mktemp("stores")
    rng = random.Random(0)
    trees = write_jsonl(folder / "trees.jsonl", random_trees(rng, 12))
    chats = write_jsonl(folder / "chats.jsonl", random_chats(rng, 20))
    halves = random_chats(rng, 10)
    for record in halves[::2]:
        record["messages"][1]["weight"] = 0.5
    recipes = {
        "trees": {"sources": [trees, {"path": chats, "repeat": 2}], "layout": "tree", "eval_fraction": 0.2},
        "flat": {"sources": [chats]},
        "weighted": {"sources": [write_jsonl(folder / "halves.jsonl", halves)]},
        "plain": {"sources": [chats], "chat_template": "plain"},
        "added": {"sources": [chats], **own_template(folder)},
    }
    common = {"model": tiny_model, "max_length": 250}
    return {
        name: prepare_store(load_recipe(**common, **keys, out=str(folder / name)), prefer_here=True)
        for name, keys in recipes.items()
    }
