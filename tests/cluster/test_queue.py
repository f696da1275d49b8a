"""Which work goes to tasks, and when those wait in Ray's own queue."""

import time
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path

import pytest

from raysft.cluster.capacity import LargestCluster
from raysft.cluster.choosing import Executors
from raysft.cluster.ray_data import OnRay
from raysft.formats.load_recipe import load_recipe
from raysft.preparing import run
from raysft.preparing.plan import file_units
from tests.support import chat, write_jsonl


@pytest.fixture
def work(cluster, tmp_path):
    recipe = load_recipe(sources=[write_jsonl(tmp_path / "a.jsonl", [chat("q", "a")] * 60)], split_bytes=1000)
    return recipe, file_units(recipe)


@pytest.mark.filterwarnings("error:The maximum number of concurrent tasks")
def test_the_caller_s_limit_on_cpus_holds_and_their_context_stays_as_it_was(work, monkeypatch):
    from ray.data import DataContext

    def spans():
        def visit(*given):
            return time.time(), time.sleep(0.2) or time.time()

        with ExitStack() as stack:
            done = Executors(stack, recipe).on_ray(units).map_splits(visit, None, units, recipe)
            return sorted(one.result for one in done)

    (recipe, units), context = work, DataContext.get_current()
    assert len(spans()) == len(units) > 3
    assert context.op_resource_reservation_enabled
    monkeypatch.setattr(
        context.execution_options, "resource_limits", context.execution_options.resource_limits.copy(cpu=1)
    )
    assert all(end <= start for (_, end), (start, _) in pairwise(spans()))


@pytest.mark.parametrize(
    ("largest", "can_grow"),
    [(LargestCluster([{"CPU": 2}]), False), (LargestCluster([{}, {"CPU": 8, "GPU": 1}], 1), True), (None, True)],
)
def test_any_autoscaler_is_seen_even_one_with_gpu_nodes_alone(work, monkeypatch, largest, can_grow):
    monkeypatch.setattr("raysft.cluster.scaling.largest_cluster", lambda: largest)
    with ExitStack() as stack:
        assert Executors(stack, work[0]).on_ray(work[1]).can_grow == can_grow


def test_tasks_count_lines_as_the_driver_does(work, monkeypatch):
    recipe, units = work
    with ExitStack() as stack:
        by_driver = run.with_line_numbers(units, Executors(stack, recipe))
        monkeypatch.setattr(run, "_COUNTED_HERE", 0)
        by_tasks = run.with_line_numbers(units, Executors(stack, recipe))
    data = Path(units[0].files[0].location).read_bytes()
    assert [unit.first_line for unit in by_driver] == [1 + data.count(b"\n", 0, unit.start) for unit in units]
    assert by_tasks == by_driver


def test_tasks_ask_for_cpus_alone_so_that_any_node_type_can_replace_a_lost_node(cluster):
    def resources_of_task(shared, item):
        import ray

        return ray.get_runtime_context().get_assigned_resources()

    assert OnRay(can_grow=True).map(resources_of_task, None, range(20), "tasks") == [{"CPU": 1}] * 20
