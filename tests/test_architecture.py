"""The rules of docs/architecture.md: which modules may import which, and what a task may send and see."""

import ast
import inspect
import pickle
import re
import textwrap
from functools import cache
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest
import ray.data

import raysft
from raysft.cluster.executor import InProcess
from raysft.preparing.prepare import prepare_store
from tests.support import CHATML, ROOT, chat, write_jsonl

LAYERS = """errors types ragged objectives console accounting files recipe images reading formats curation tokenizing
rendering samples packing store loading modeling cluster preparing scoring training interop inspecting
cli""".split()  # noqa: SIM905
LAYERS_THAT_MAY_IMPORT = {
    "ray": {"cluster", "preparing", "scoring", "training"},
    "torch": {"loading", "modeling", "scoring", "training"},
}


def module_name(file):
    return ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


FILE_OF = {module_name(file): file for file in (ROOT / "raysft").rglob("*.py")}
del FILE_OF["raysft"]  # it is only the table of public names, each of which counts as the module that defines it


@cache
def nodes(file):
    return list(ast.walk(ast.parse(file.read_text())))


def imported_names(syntax_nodes, package):
    """Yield the full name of all that import statements ask for, also in functions and under TYPE_CHECKING."""
    for node in syntax_nodes:
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield alias.name
        elif isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                yield f"{source}.{alias.name}"


def imports(file):
    return list(imported_names(nodes(file), package=".".join(file.parent.relative_to(ROOT).parts)))


def module_holding(name):
    """Return the module of raysft that a dotted name leads to, or None."""
    parts = re.split(r"[.:]", name)
    if parts[0] == "raysft" and len(parts) > 1 and parts[1] in raysft.__all__:
        return raysft._MODULE_OF[parts[1]]
    for length in range(len(parts), 0, -1):
        module = ".".join(parts[:length])
        if module in FILE_OF:
            return module
    return None


def modules_matching(pattern, module):
    """Return the modules that an f-string in `module` may name, where each of its variables is one part of a name."""
    regex = ""
    for part in pattern.values:
        if isinstance(part, ast.Constant):
            regex += re.escape(part.value)
        elif ast.unparse(part.value) == "__name__":
            regex += re.escape(module)
        else:
            regex += r"\w+"
    if not regex.startswith("raysft"):
        return []
    return [other for other in FILE_OF if re.fullmatch(regex, other)]


def modules_used(syntax_nodes, module, package):
    """Return the modules of raysft that some code needs, however late it loads them.

    Beside import statements, that is `raysft.name` after `import raysft`, and any string that names a module, since
    `import_module` and `resolve_name` take those.
    """
    names = list(imported_names(syntax_nodes, package))
    names_of_raysft = {"raysft"}
    for node in syntax_nodes:
        if isinstance(node, ast.Import):
            names_of_raysft |= {alias.asname for alias in node.names if alias.name == "raysft"}
    for node in syntax_nodes:
        if isinstance(node, ast.Attribute):
            first, _, rest = ast.unparse(node).partition(".")
            if first in names_of_raysft:
                names.append(f"raysft.{rest}")
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            if re.fullmatch(r"raysft([.:]\w+)+", node.value):
                names.append(node.value)
        elif isinstance(node, ast.JoinedStr):
            names += modules_matching(node, module)
    return {module_holding(name) for name in names} - {None, module}


@cache
def import_graph():
    graph = {}
    for module, file in FILE_OF.items():
        package = ".".join(file.parent.relative_to(ROOT).parts)
        graph[module] = modules_used(nodes(file), module, package)
    return graph


def layer_of(module):
    return module.split(".")[1]


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_from_those_before_it(layer):
    modules = [module for module in FILE_OF if layer_of(module) == layer]
    assert modules
    for module in modules:
        for used in import_graph()[module]:
            assert layer_of(used) in LAYERS[: LAYERS.index(layer) + 1], f"{module} imports {used}"
        for name in imports(FILE_OF[module]):
            library = name.split(".")[0]
            assert layer in LAYERS_THAT_MAY_IMPORT.get(library, {layer}), f"{module} imports {name}"


def test_there_is_no_import_circle():
    order = TopologicalSorter(import_graph()).static_order()  # it raises an error that lists a circle's modules
    assert len(list(order)) == len(FILE_OF)


@pytest.mark.parametrize(
    "code",
    [
        "def late():\n    from raysft.loading.collate import Collator",
        "if TYPE_CHECKING:\n    from raysft.loading import collate",
        "from ..loading.collate import Collator",
        "from raysft import Collator",
        "import raysft\nraysft.Collator(0)",
        "import raysft as public\npublic.Collator(0)",
        "import_module('raysft.loading.collate')",
        "import_module(f'raysft.loading.{name}')",
        "resolve_name('raysft.loading.collate:Collator')",
    ],
)
def test_every_kind_of_lazy_import_counts(code):
    syntax_nodes = list(ast.walk(ast.parse(code)))
    assert "raysft.loading.collate" in modules_used(syntax_nodes, "raysft.store.reader", package="raysft.store")


def test_the_verdict_collator_is_reached_only_as_a_public_name():
    assert [module for module, used in import_graph().items() if "raysft.loading.verdict" in used] == []


def test_the_page_lists_the_packages_in_their_order():
    table = (ROOT / "docs/architecture.md").read_text().partition("| Package |")[2].partition("\n\n")[0]
    first_cells = [row.split("|")[1] for row in table.splitlines()[2:]]
    listed = re.findall(r"`(\w+)`", " ".join(first_cells))
    packages = {
        path.stem for path in (ROOT / "raysft").iterdir() if path.suffix == ".py" or (path / "__init__.py").exists()
    }
    assert listed == LAYERS and packages - {"__init__", "__main__"} == set(LAYERS)


def test_no_stage_compares_an_objective_s_name():
    for file in (ROOT / "raysft").rglob("*.py"):
        assert not re.search(r"""objective (==|!=) ["']""", file.read_text()), file


def test_rays_private_names_are_in_one_file():
    using = [file.name for file in (ROOT / "raysft").rglob("*.py") if re.search(r"\bray(\.\w+)*\._", file.read_text())]
    assert using == ["private.py"]


def test_no_caller_asks_which_renderer_it_has():
    for package in ("samples", "packing", "preparing"):
        for file in (ROOT / "raysft" / package).rglob("*.py"):
            assert not re.search(r"(?i)(jinja|mistral|steerlm)Renderer|mistral_file|\.renderer ==", file.read_text()), (
                file
            )


@pytest.mark.parametrize("name", raysft.__all__)
def test_a_public_name_is_typed_for_checkers_and_has_an_example(name):
    assert f"import {name} as {name}\n" in (ROOT / "raysft/__init__.py").read_text()
    code = textwrap.dedent(inspect.getdoc(getattr(raysft, name)).partition("Example:\n")[2])
    assert f"raysft.{name}" in code or name in ("Store", "Recipe")
    assert ast.parse(code).body


def test_raysft_uses_no_reader_writer_or_shuffle_of_ray_data_s():
    of_ray = {name for name in dir(ray.data) if name.startswith("read_")}
    of_ray |= {name for name in dir(ray.data.Dataset) if name.startswith("write_")} - {"write_json"}
    of_ray |= {"random_shuffle", "repartition", "groupby", "streaming_split"}
    for file in (ROOT / "raysft").rglob("*.py"):
        if any(name.split(".")[0] == "ray" for name in imports(file)):
            called = {node.attr for node in nodes(file) if isinstance(node, ast.Attribute)}
            assert not called & of_ray, file


@pytest.fixture
def prepare(tiny_tokenizer, tmp_path):
    def run(rows, out, **keys):
        keys |= {"sources": [write_jsonl(tmp_path / "a.jsonl", rows)], "model": tiny_tokenizer, "out": tmp_path / out}
        return prepare_store(raysft.load_recipe(**keys), prefer_here=True)

    return run


def test_no_record_gets_another_s_tool_schema(prepare, tmp_path):
    def with_tool(parameter):
        parameters = {"type": "object", "properties": {parameter: {"type": "string"}}}
        return chat("q", "a", tools=[{"type": "function", "function": {"name": "f", "parameters": parameters}}])

    (tmp_path / "tools.jinja").write_text("{{ tools | tojson }}" + CHATML)
    rows = [with_tool("city"), with_tool("year")]
    template = str(tmp_path / "tools.jinja")
    together = {sample.line: sample.ids.tolist() for sample in prepare(rows, "both", chat_template=template).samples()}
    alone = [
        next(prepare([row], f"alone{number}", chat_template=template).samples()) for number, row in enumerate(rows)
    ]
    assert [together[1], together[2]] == [sample.ids.tolist() for sample in alone] and together[1] != together[2]


def test_a_task_sends_back_no_tokens_and_may_run_twice(prepare, monkeypatch):
    rows = [chat(f"question {number}", "a long answer " * 100) for number in range(200)]
    sent = []
    once = prepare(rows, "once", split_bytes=100_000)
    map_splits = InProcess.map_splits

    def twice(*args):
        with monkeypatch.context() as lost:  # the first try's receipts, as when its worker dies
            lost.setattr("raysft.preparing.tasks.write_receipt", lambda *receipt: None)
            sent.extend(map_splits(*args))
        return map_splits(*args)

    monkeypatch.setattr(InProcess, "map_splits", twice)
    again = prepare(rows, "twice", split_bytes=100_000)
    assert again.manifest == once.manifest and len(list(Path(again.path).glob("train/*"))) == len(sent) > 2
    assert len(pickle.dumps(sent)) < once.counts["tokens"] / 20


def test_the_tests_change_no_setting_of_ray_torch_or_transformers_that_users_have():
    keep_traffic_here = """RAY_USAGE_STATS_ENABLED RAY_USAGE_STATS_REPORT_URL RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER
    HF_HUB_OFFLINE HF_HUB_DISABLE_TELEMETRY HF_ENDPOINT"""
    name_places_and_keys = """RAY_ADDRESS RAY_TMPDIR RAY_AUTH RAY_AUTH_MODE RAY_AUTH_TOKEN HF_HOME HF_HUB_CACHE
    HF_DATASETS_CACHE HF_TOKEN AUTOSCALER_METRIC_PORT"""
    fit_a_cluster_on_one_machine = """RAY_FAKE_CLUSTER RAY_CLOUD_INSTANCE_ID RAY_OVERRIDE_NODE_ID_FOR_TESTING
    RAY_enable_autoscaler_v2 RAY_DASHBOARD_STARTUP_TIMEOUT_S RAY_DASHBOARD_SUBPROCESS_MODULE_WAIT_READY_TIMEOUT"""
    allowed = set(f"{keep_traffic_here} {name_places_and_keys} {fit_a_cluster_on_one_machine}".split())
    variable = r"(?:RAY|AUTOSCALER|HF|TRANSFORMERS|TORCH[A-Z]*|OMP|MKL)_\w+"
    setting = re.compile(rf"""\b{variable}(?=["'=])|torch\.(?:backends|_\w+\.config)""")
    for file in [*(ROOT / "tests").rglob("*.py"), ROOT / ".ci/run", ROOT / "Makefile"]:
        if file != Path(__file__):
            assert set(setting.findall(file.read_text())) <= allowed, file
