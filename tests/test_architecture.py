import ast
import inspect
import pickle
import re
import textwrap
from functools import cache
from graphlib import TopologicalSorter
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
ALLOWED = {
    "ray": {"cluster", "preparing", "scoring", "training"},
    "torch": {"loading", "modeling", "scoring", "training"},
}


@cache
def nodes(file):
    return list(ast.walk(ast.parse(file.read_text())))


def imports(file):
    for statement in nodes(file):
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


def test_there_is_no_import_circle():
    files = {".".join(file.relative_to(ROOT).with_suffix("").parts): file for file in (ROOT / "raysft").rglob("*.py")}
    needs = {
        module: {one for name in imports(file) for one in (name, name.rpartition(".")[0]) if one in files}
        for module, file in files.items()
    }
    assert len(list(TopologicalSorter(needs).static_order())) == len(files)


def test_the_page_lists_the_packages_in_their_order():
    table = (ROOT / "docs/architecture.md").read_text().partition("| Package |")[2].partition("\n\n")[0]
    listed = [name for row in table.splitlines()[2:] for name in re.findall(r"`(\w+)`", row.split("|")[1])]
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
    rows, template = [with_tool("city"), with_tool("year")], str(tmp_path / "tools.jinja")
    together = {one.line: one.ids.tolist() for one in prepare(rows, "both", chat_template=template).samples()}
    alone = [next(prepare([row], f"alone{at}", chat_template=template).samples()) for at, row in enumerate(rows)]
    assert [together[1], together[2]] == [one.ids.tolist() for one in alone] and together[1] != together[2]


def test_a_task_sends_back_no_tokens_and_may_run_twice(prepare, monkeypatch):
    rows, sent = [chat(f"question {at}", "a long answer " * 100) for at in range(200)], []
    once, map_splits = prepare(rows, "once", split_bytes=100_000), InProcess.map_splits

    def twice(*given):
        with monkeypatch.context() as lost:  # the first try's receipts, as when its worker dies
            lost.setattr("raysft.preparing.tasks.write_receipt", lambda *receipt: None)
            sent.extend(map_splits(*given))
        return map_splits(*given)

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
