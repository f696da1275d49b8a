"""A private Ray for one run: on loopback, with no dashboard, quick to start, and gone afterwards."""

import os
import secrets
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import psutil

from raysft.errors import RaysftError
from raysft.pipeline.chatter import replaced, waiting

# Ray's default is 30% of memory, and every page it has once used stays resident.
_STORE_BYTES_PER_CPU = 200_000_000


@contextmanager
def local_ray(**options: Any) -> Iterator[None]:
    """Start Ray with these options of `ray.init`, and stop all its processes when the block ends."""
    import ray
    from ray._private import ray_constants

    nodes: list[Any] = []
    with ExitStack() as stack:
        stack.enter_context(_environment(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"))
        stack.enter_context(replaced(ray_constants, "ENABLE_RAY_CLUSTER", False))
        stack.enter_context(_private_token())
        stack.callback(_stop, nodes)
        try:
            with _bare_node(nodes), waiting(lambda: "a local Ray to start", first=15):
                ray.init(address="local", include_dashboard=False, object_store_memory=_store_bytes(), **options)
        except Exception as error:
            raise RaysftError(
                f"Ray did not start: {str(error).strip().rstrip('.')}. It needs a machine that is not overloaded, and "
                "room in a folder with a short path: RAY_TMPDIR, or /tmp. Its logs are in ray/session_latest there."
            ) from error
        stack.enter_context(_no_helper_actors())
        yield


def _store_bytes() -> int:
    from ray._common.utils import get_system_memory
    from ray._private.utils import get_num_cpus

    return max(100_000_000, min(_STORE_BYTES_PER_CPU * max(2, get_num_cpus()), get_system_memory() // 5))


@contextmanager
def _environment(**values: str) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextmanager
def _private_token() -> Iterator[None]:
    """Where the user has no Ray token, make one for this run. Ray would write one into the home folder."""
    from ray._raylet import AuthenticationTokenLoader

    if {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"} & set(os.environ) or (Path.home() / ".ray" / "auth_token").exists():
        yield
        return
    loader = AuthenticationTokenLoader.instance()
    with _environment(RAY_AUTH_TOKEN=secrets.token_hex(32)):
        loader.reset_cache()
        try:
            yield
        finally:
            loader.reset_cache()


@contextmanager
def _bare_node(nodes: list[Any]) -> Iterator[None]:
    """Have `ray.init` leave out what one machine does not need, for which it has no options.

    Even with the dashboard and usage statistics off, the dashboard's process starts, and asks the metadata services
    of three clouds where it runs. The autoscaler has nothing to scale, and the metrics have no reader.
    """
    from ray._private import utils
    from ray._private.node import Node

    start_head, start_rest = Node.start_head_processes, Node.start_ray_processes

    def note_and_start(node: Any) -> None:
        nodes.append(node)
        start_head(node)

    def start_and_import(node: Any) -> None:
        with replaced(utils, "get_dashboard_dependency_error", lambda: ImportError("not wanted")):
            start_rest(node)
        # The next second goes to waiting for the node's agents.
        import_module("ray.data")

    with (
        replaced(Node, "start_api_server", lambda *arguments, **options: None),
        replaced(Node, "start_monitor", lambda *arguments, **options: None),
        replaced(Node, "start_head_processes", note_and_start),
        replaced(Node, "start_ray_processes", start_and_import),
    ):
        yield


@contextmanager
def _no_helper_actors() -> Iterator[None]:
    """Ray Data starts one actor to feed the dashboard and one to talk to the autoscaler, and here there is neither.

    Together they cost about three seconds of CPU before the first task, and 380 MB.
    """
    import ray
    from ray.data import ExecutionResources
    from ray.data._internal import stats
    from ray.data._internal.execution import streaming_executor

    def nothing(*arguments: Any, **options: Any) -> None:
        return None

    # Ray Data takes about 0.2 s to replace a finished task. Told of more CPUs, it keeps some waiting in Ray's queue.
    resources = ray.cluster_resources()
    spare = 1 + resources.get("CPU", 0) // 4
    everything = ExecutionResources.from_resource_dict(resources | {"CPU": resources.get("CPU", 0) + spare})
    fixed = SimpleNamespace(
        try_trigger_scaling=nothing, on_executor_shutdown=nothing, get_total_resources=lambda: everything
    )
    manager = getattr(stats, "_StatsManager", None)
    with (
        replaced(streaming_executor, "create_cluster_autoscaler", lambda *arguments, **options: fixed),
        replaced(manager, "gen_dataset_id_from_stats_actor", lambda: secrets.token_hex(8)),
        replaced(manager, "register_dataset_to_stats_actor", nothing),
        replaced(manager, "update_execution_metrics", nothing),
        replaced(manager, "update_iteration_metrics", nothing),
    ):
        yield


def _stop(nodes: list[Any]) -> None:
    """`ray.shutdown` does not wait for the workers and agents, and misses a node that was still starting."""
    import ray

    with _uninterrupted():
        started: list[psutil.Process] = []
        for node in nodes:
            for entry in (entry for entries in node.all_processes.values() for entry in entries):
                with suppress(psutil.Error):
                    process = psutil.Process(entry.process.pid)
                    started += [process, *process.children(recursive=True)]
        try:
            ray.shutdown()
        finally:
            for process in started:
                with suppress(psutil.Error):
                    process.kill()


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """A second Ctrl-C must not cut the cleaning short."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)
