import ast
import inspect
import re
import textwrap

import pytest

import raysft
from tests.support import ROOT

LAYERS = [
    *("errors", "types", "console", "files", "recipe", "reading", "formats", "curation", "tokenizing", "rendering"),
    *("samples", "packing", "store", "loading", "cluster", "preparing", "training", "inspecting", "cli"),
]
ALLOWED = {"ray": {"cluster", "preparing", "training"}, "torch": {"loading", "training"}}


def imports(file):
    for statement in ast.walk(ast.parse(file.read_text())):
        if isinstance(statement, ast.Import):
            yield from (alias.name for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom):
            yield from (f"{statement.module}.{alias.name}" for alias in statement.names)


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_from_those_before_it(layer):
    files = [*(ROOT / "raysft" / layer).rglob("*.py"), *(ROOT / "raysft").glob(f"{layer}.py")]
    assert files
    for file in files:
        for name in imports(file):
            top, second = [*name.split("."), ""][:2]
            assert layer in ALLOWED.get(top, {layer}), f"{file} imports {name}"
            if top == "raysft" and second not in ("", "__version__"):
                assert second in LAYERS[: LAYERS.index(layer) + 1], f"{file} imports {name}"


def test_the_page_lists_the_packages_in_their_order():
    table = (ROOT / "docs/architecture.md").read_text().partition("| Package |")[2].partition("\n\n")[0]
    listed = [name for row in table.splitlines()[2:] for name in re.findall(r"`(\w+)`", row.split("|")[1])]
    packages = {
        path.stem for path in (ROOT / "raysft").iterdir() if path.suffix == ".py" or (path / "__init__.py").exists()
    }
    assert listed == LAYERS and packages - {"__init__", "__main__"} == set(LAYERS)


def test_rays_private_names_are_in_one_file():
    using = [file.name for file in (ROOT / "raysft").rglob("*.py") if re.search(r"\bray(\.\w+)*\._", file.read_text())]
    assert using == ["private.py"]


def test_no_caller_asks_which_renderer_it_has():
    for package in ("samples", "packing", "preparing"):
        for file in (ROOT / "raysft" / package).glob("*.py"):
            assert not re.search(r"(?i)(jinja|mistral|steerlm)Renderer|mistral_file|\.renderer ==", file.read_text()), (
                file
            )


@pytest.mark.parametrize("name", raysft.__all__)
def test_a_public_name_is_typed_for_checkers_and_has_an_example(name):
    assert f"import {name} as {name}\n" in (ROOT / "raysft/__init__.py").read_text()
    code = textwrap.dedent(inspect.getdoc(getattr(raysft, name)).partition("Example:\n")[2])
    assert f"raysft.{name}" in code or name in ("Store", "Recipe")
    assert ast.parse(code).body
