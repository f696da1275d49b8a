import json
import shutil

import pytest
import zstandard

from raysft.formats.load_recipe import load_recipe
from raysft.preparing.prepare import prepare_store
from tests.support import ROOT, write_jsonl


@pytest.mark.parametrize("name", ["mistral-finetune", "steerlm", "open-llama", "prompt-completion", "verdict"])
def test_the_recipe_of_each_system_prepares_a_store(name, tiny_tokenizer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples", "examples")
    pair = {"prompt": "the quick", "completion": " fox"}
    files = {"exchanges": pair, "raw": pair, "ids": {"prompt": [5], "completion": [6]}}
    for file, row in (files | {"steps": {"text": "a step", "reward": 1, "I-sample": 1, "I-all": 2}}).items():
        write_jsonl(tmp_path / f"data/{file}.jsonl", [row])
    (tmp_path / "data/instruction_data").mkdir()
    (tmp_path / "data/instruction_data/part-self_instruct-0.jsonl.zst").write_bytes(
        zstandard.compress(json.dumps(pair).encode())
    )

    prepare_store(load_recipe(ROOT / f"jobs/recipes/{name}.yaml", model=tiny_tokenizer), prefer_here=True)

    counts = json.loads((tmp_path / f"stores/{name}/manifest.json").read_text())["counts"]
    assert counts["kept"] > 0 and counts["trained_tokens"] > 0 and counts["rejected"] == 0
