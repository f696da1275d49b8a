"""The fixture `through` runs a log's rows through the sample builder, with Qwen3's template."""

import pytest

from tests.formats.runs import run
from tests.support import write_jsonl


@pytest.fixture
def through(tmp_path, tiny_tokenizer):
    return lambda rows, **keys: run(write_jsonl(tmp_path / "a.jsonl", rows), tiny_tokenizer, "qwen3", **keys)
