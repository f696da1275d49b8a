import random

import pytest

from raysft.formats.load_recipe import load_recipe
from raysft.preparing.prepare import prepare_store
from tests.inspecting.conftest import prepared, raysft  # noqa: F401
from tests.interop.stores import random_chats, random_trees
from tests.support import write_jsonl


@pytest.fixture(scope="session")
def stores(tiny_tokenizer, tmp_path_factory):
    """`trees` has branches, a repeated source and an evaluation side; `flat` has none; `weighted` has fractions."""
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
    }
    common = {"model": tiny_tokenizer, "max_length": 250}
    return {
        name: prepare_store(load_recipe(**common, **keys, out=str(folder / name)), prefer_here=True)
        for name, keys in recipes.items()
    }
