import ast

import pytest

from tests.support import ROOT

LAYERS = [
    *("errors", "types", "console", "storage", "recipe", "reading", "formats", "samples", "packing", "store"),
    *("loading", "pipeline", "training", "report", "cli"),
]
ALLOWED = {"ray": {"pipeline", "training"}, "torch": {"loading", "training"}}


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
