import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raysft.cli.main import main
from raysft.recipe.schema import Recipe
from tests.curation.hub import Hub
from tests.support import ROOT

TUTORIAL = ROOT / "docs" / "tutorial.md"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
DATA_SET = "HuggingFaceH4/no_robots"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# An example that prints anything is followed by a text block with a part of that.
BLOCK = re.compile(r"^```(sh|python) test\n(.*?)^```(?:\n\n```text\n(.*?)^```)?", re.DOTALL | re.MULTILINE)
USES_RAY = re.compile(r"\bray\.|raysft[. ](pipeline|read|train)\b")


def in_a_process(language, code, request):
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    if USES_RAY.search(code):
        environment["RAY_ADDRESS"] = request.getfixturevalue("cluster")
    command = ["bash", "-euo", "pipefail", "-c", code] if language == "sh" else [sys.executable, "-c", code]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, f"{code}\n{done.stdout}\n{done.stderr}"
    return done.stdout


def in_this_process(language, code, capsys, monkeypatch):
    """A new process for each example would spend seconds on imports."""
    if language == "python":
        exec(code, {"__name__": "__main__"})
        return capsys.readouterr().out
    for line in code.replace("\\\n", "").splitlines():
        program, *arguments = shlex.split(os.path.expandvars(line))
        if "=" in program:
            monkeypatch.setenv(*program.split("=", 1))
        elif program in ("cp", "sed"):
            subprocess.run([program, *arguments], check=True)
        else:
            assert program == "raysft"
            main(arguments)
    return capsys.readouterr().out


def examples_of(page):
    """Return each example's language, code and output. The tutorial shows the output of its offline file."""
    return BLOCK.findall(page.read_text().replace(f"DATA={DATA_SET}", "DATA=examples/chats.jsonl"))


def with_examples():
    for page in PAGES:
        codes = [code for _, code, _ in examples_of(page)]
        if any(USES_RAY.search(code) for code in codes):
            yield pytest.param(page, id=page.name, marks=pytest.mark.ray)
        elif codes:
            yield pytest.param(page, id=page.name)


@pytest.mark.parametrize("page", list(with_examples()))
def test_a_page_s_examples_run_and_print_what_it_shows(page, request, tmp_path, monkeypatch, capsys):
    for folder in ("examples", "jobs"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    monkeypatch.chdir(tmp_path)
    for language, code, shown in examples_of(page):
        if "AutoModelForCausalLM" in code and not USES_RAY.search(code):
            from transformers import AutoModelForCausalLM as Auto

            # A real model's name and vocabulary, with random weights: its own would take half a minute.
            small = {"num_hidden_layers": 1, "hidden_size": 18, "intermediate_size": 8, "ignore_mismatched_sizes": True}
            small |= {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 8, "dtype": "float32"}
            monkeypatch.setattr(Auto, "from_pretrained", partial(Auto.from_pretrained, **small))
        if "ray.init" in code:
            printed = in_a_process(language, code, request)
        else:
            if USES_RAY.search(code):
                request.getfixturevalue("cluster")
            printed = in_this_process(language, code, capsys, monkeypatch)
        assert shown.strip() or not printed.strip(), f"the page shows nothing of what this prints:\n{code}\n{printed}"
        assert shown.removesuffix("\n") in printed


def write_no_robots(folder):
    """Write the example chats with the columns, splits and card of the tutorial's data set."""
    rows = []
    for line in (ROOT / "examples/chats.jsonl").read_text().splitlines():
        messages = json.loads(line)["messages"]
        prompt = messages[0]["content"]
        rows.append({"prompt": prompt, "prompt_id": f"{len(rows):064x}", "messages": messages, "category": "Chat"})
    (folder / "data").mkdir(parents=True)
    data_files = []
    for split, split_rows in {"train": rows, "test": rows[:2]}.items():
        pq.write_table(pa.Table.from_pylist(split_rows), folder / "data" / f"{split}-00000-of-00001.parquet")
        data_files.append({"split": split, "path": f"data/{split}-*"})
    card = {"configs": [{"config_name": "default", "data_files": data_files}]}
    (folder / "README.md").write_text(f"---\n{json.dumps(card)}\n---\n")


@pytest.fixture
def tutorial_folder(tmp_path, monkeypatch):
    """Work in a folder where the tutorial's model is a tiny local one with the real tokenizer."""
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes)).save_pretrained(tmp_path / MODEL)
    tokenizer.save_pretrained(tmp_path / MODEL)
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_the_tutorial_prepares_its_data_set_by_its_hub_name(tutorial_folder, request, monkeypatch):
    write_no_robots(tutorial_folder / "hub" / DATA_SET / "main")
    script = "".join(code for _, code, _ in BLOCK.findall(TUTORIAL.read_text()))
    assert f"DATA={DATA_SET}" in script
    with Hub(tutorial_folder / "hub") as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.delenv("HF_TOKEN", raising=False)
        monkeypatch.setenv("no_proxy", "*")
        monkeypatch.setenv("HF_HOME", str(tutorial_folder / "cache"))
        try:
            printed = in_a_process("sh", script, request)
        finally:
            hub.shutdown()
    for _, _, shown in examples_of(TUTORIAL):
        assert shown.strip() in printed


@pytest.mark.ray
@pytest.mark.usefixtures("cluster", "tutorial_folder")
def test_the_tutorial_trains_a_model_that_answers(capsys, monkeypatch):
    for language, code, _ in examples_of(TUTORIAL):
        in_this_process(language, code, capsys, monkeypatch)
    [command] = re.findall(r"^raysft train .*", TUTORIAL.read_text(), re.MULTILINE)
    assert in_this_process("sh", command, capsys, monkeypatch).strip().endswith("run/model")
    [question] = re.findall(r"^```python\n(.*?)^```", TUTORIAL.read_text(), re.DOTALL | re.MULTILINE)
    assert in_this_process("python", question, capsys, monkeypatch).strip()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_s_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_every_recipe_key_is_on_the_recipes_page():
    text = (ROOT / "docs" / "recipes.md").read_text()
    assert [key for key in Recipe.model_fields if f"`{key}`" not in text] == []
