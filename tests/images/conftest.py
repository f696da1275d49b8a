import pytest

import raysft
from raysft.preparing.prepare import prepare_store
from tests.images.families import FAMILIES, picture, release
from tests.support import write_jsonl


@pytest.fixture(scope="session")
def qwen(tmp_path_factory):
    return release(FAMILIES["Qwen3-VL"], tmp_path_factory.mktemp("qwen"))


@pytest.fixture
def prepare(qwen, tmp_path):
    """Return a function that prepares a list of rows, a path or a source, beside the images 0.png to 3.png."""
    for number in range(4):
        picture(number).save(tmp_path / f"{number}.png")

    def run(rows, source=None, **keys):
        path = write_jsonl(tmp_path / "rows.jsonl", rows) if isinstance(rows, list) else rows
        source = {"path": str(path), **(source or {})} if rows is not None else source
        keys = {"model": qwen, "out": tmp_path / "store", "max_length": 256, "max_lost": 1, "max_rejects": 1.0} | keys
        return prepare_store(raysft.load_recipe(sources=[source], **keys), prefer_here=True)

    return run
