import os
import re
import shlex
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from raysft.cli.main import main
from raysft.recipe.schema import Recipe
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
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


def in_this_process(language, code, capsys):
    """A new process for each example would spend seconds on imports."""
    if language == "python":
        exec(code, {"__name__": "__main__"})
        return capsys.readouterr().out
    for line in code.replace("\\\n", "").splitlines():
        program, *arguments = shlex.split(line)
        assert program == "raysft"
        main(arguments)
    return capsys.readouterr().out


def with_examples():
    for page in PAGES:
        if codes := [code for _, code, _ in BLOCK.findall(page.read_text())]:
            yield pytest.param(page, id=page.name, marks=[pytest.mark.ray] * any(map(USES_RAY.search, codes)))


@pytest.mark.parametrize("page", list(with_examples()))
def test_a_page_s_examples_run_and_print_what_it_shows(page, request, tmp_path, monkeypatch, capsys):
    for folder in ("examples", "jobs"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    monkeypatch.chdir(tmp_path)
    for language, code, shown in BLOCK.findall(page.read_text()):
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
            printed = in_this_process(language, code, capsys)
        assert shown.strip() or not printed.strip(), f"the page shows nothing of what this prints:\n{code}\n{printed}"
        assert shown in printed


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
