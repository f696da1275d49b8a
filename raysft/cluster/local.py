"""This module starts a private Ray for one run. It listens only on loopback, has no dashboard, and is gone afterwards.

Ray has no options for most of this, so some of its functions are replaced while it starts. `private.py` lists them.
"""

import os
import secrets
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import psutil

from raysft.cluster import private
from raysft.cluster.output import waiting
from raysft.cluster.signals import handling, sigterm_masked
from raysft.errors import RaysftError

_OBJECT_STORE_BYTES_PER_CPU = 200_000_000
"""Ray's default is 30% of memory, and every page that it has once used stays resident."""
_SMALLEST_OBJECT_STORE_BYTES = 100_000_000
_HUGE_PAGES = "glibc.malloc.hugetlb=1"
"""A heap on huge pages takes about 4% off a split's time."""
_NODE_START_SECONDS = 5
"""After this long, waiting for the node is left to Ray."""
_PROCESS_END_SECONDS = 10
"""Workers have a low priority, and on a busy machine they wait for a core even to end."""

_StartMethod = Callable[[Any], None]
"""A method of Ray's `Node` that starts some of its processes."""


@contextmanager
def local_ray(needed_next: str, **options: Any) -> Iterator[None]:
    """Start Ray with these options of `ray.init`, and stop all its processes when the block ends.

    The module `needed_next` is imported while Ray's processes start.
    """
    import ray

    nodes: list[Any] = []
    with ExitStack() as stack:
        stack.enter_context(environment(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"))
        stack.enter_context(environment(GLIBC_TUNABLES=os.environ.get("GLIBC_TUNABLES", _HUGE_PAGES)))
        stack.enter_context(private.CLUSTER_MODE.set_to(False))
        stack.enter_context(_private_token())
        stack.callback(_stop_ray, nodes)
        try:
            with (
                private.DASHBOARD.disabled(),
                private.START_RAYLET.replaced(partial(_with_import, needed_next)),
                private.DASHBOARD_IMPORTS.disabled(),
                private.AUTOSCALER.disabled(),
                private.START_HEAD.replaced(partial(_with_node_recorded, nodes)),
                waiting(lambda: "a local Ray to start", first=15),
                sigterm_masked(True),  # a scheduler signals every process, and Ray's must outlive the driver
            ):
                ray.init(address="local", include_dashboard=False, object_store_memory=_object_store_bytes(), **options)
        except Exception as error:
            cause = str(error).strip().rstrip(".")
            raise RaysftError(
                f"Ray did not start: {cause}. It needs a machine that is not overloaded, and room in a folder with a "
                "short path: RAY_TMPDIR, or /tmp. Its logs are in ray/session_latest there."
            ) from error
        yield


def _with_node_recorded(nodes: list[Any], start: _StartMethod) -> _StartMethod:
    """Wrap `start` so that it first adds its node to `nodes`. A node that fails to start can then be stopped too."""

    def record_and_start(node: Any) -> None:
        nodes.append(node)
        start(node)

    return record_and_start


def _with_import(module: str, start: _StartMethod) -> _StartMethod:
    """Wrap `start` so that it imports the module while the node comes up, and then waits for the node."""

    def start_and_import(node: Any) -> None:
        start(node)
        import_module(module)
        deadline = time.monotonic() + _NODE_START_SECONDS
        while not node.get_gcs_client().get_all_node_info() and time.monotonic() < deadline:
            time.sleep(0.02)

    return start_and_import


def _object_store_bytes() -> int:
    get_memory_limit = private.MEMORY.get()
    memory = get_memory_limit() if get_memory_limit else psutil.virtual_memory().total
    cpus = max(2, os.cpu_count() or 1)
    size = min(_OBJECT_STORE_BYTES_PER_CPU * cpus, memory // 5)
    return int(max(_SMALLEST_OBJECT_STORE_BYTES, size))


@contextmanager
def environment(**variables: str) -> Iterator[None]:
    """Set these environment variables during the block."""
    previous = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in previous.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextmanager
def _private_token() -> Iterator[None]:
    """If the user has no Ray token, make one for this run. Ray would write one into the home folder."""
    is_in_environment = "RAY_AUTH_TOKEN" in os.environ or "RAY_AUTH_TOKEN_PATH" in os.environ
    if is_in_environment or (Path.home() / ".ray" / "auth_token").exists():
        yield
        return
    loader_class = private.TOKENS.get()
    loader = loader_class.instance() if loader_class else None

    def forget_cached_token() -> None:
        if loader is not None:
            loader.reset_cache()

    with environment(RAY_AUTH_TOKEN=secrets.token_hex(32)):
        forget_cached_token()
        try:
            yield
        finally:
            forget_cached_token()


def _stop_ray(nodes: list[Any]) -> None:
    """Shut Ray down, and kill any process of these nodes that is left. A second Ctrl-C cannot cut this short."""
    import ray

    with handling(signal.SIGINT, signal.SIG_IGN), handling(signal.SIGTERM, signal.SIG_IGN):
        processes: list[psutil.Process] = []
        for popen in _subprocesses_of(nodes):
            popen.terminate = popen.kill  # Ray would wait a second for each to heed SIGTERM
            with suppress(psutil.Error):
                process = psutil.Process(popen.pid)
                processes += [process, *process.children(recursive=True)]
        try:
            ray.shutdown()
        finally:
            for process in processes:
                with suppress(psutil.Error):
                    process.kill()
            deadline = time.monotonic() + _PROCESS_END_SECONDS
            while any(map(_is_alive, processes)) and time.monotonic() < deadline:
                time.sleep(0.01)


def _subprocesses_of(nodes: list[Any]) -> Iterator[Any]:
    """Yield the `Popen` of each process that these nodes have started."""
    for node in nodes:
        for process_infos in node.all_processes.values():
            for process_info in process_infos:
                yield process_info.process


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
