"""A private Ray for one run: on loopback, with no dashboard and gone afterwards."""

import os
import secrets
import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import psutil

from raysft.cluster import private
from raysft.cluster.output import waiting
from raysft.cluster.signals import handling, sigterm_masked
from raysft.errors import RaysftError

# Ray's default is 30% of memory, and every page it has once used stays resident.
_STORE_BYTES_PER_CPU = 200_000_000
_HUGE_PAGES = "glibc.malloc.hugetlb=1"
"""A heap on huge pages takes about 4% off a split's time."""
_NODE_SECONDS = 5
"""After this long, waiting for the node is left to Ray."""
_DYING_SECONDS = 10
"""Workers have a low priority, and on a busy machine they wait for a core even to end."""


@contextmanager
def local_ray(needed_next: str, **options: Any) -> Iterator[None]:
    """Start Ray with these options of `ray.init`, and stop all its processes when the block ends.

    The module `needed_next` is imported while Ray's processes start.
    """
    import ray

    nodes: list[Any] = []

    def noting(start: Any) -> Any:
        def note_and_start(node: Any) -> None:
            nodes.append(node)
            start(node)

        return note_and_start

    def then_importing(start: Any) -> Any:
        def start_and_import(node: Any) -> None:
            start(node)
            import_module(needed_next)
            deadline = time.monotonic() + _NODE_SECONDS
            while not node.get_gcs_client().get_all_node_info() and time.monotonic() < deadline:
                time.sleep(0.02)

        return start_and_import

    with ExitStack() as stack:
        stack.enter_context(environment(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"))
        stack.enter_context(environment(GLIBC_TUNABLES=os.environ.get("GLIBC_TUNABLES", _HUGE_PAGES)))
        stack.enter_context(private.ON_THE_NETWORK.replaced(lambda own: False))
        stack.enter_context(_private_token())
        stack.callback(_stop, nodes)
        try:
            with (
                private.DASHBOARD.replaced(lambda own: lambda *arguments, **others: None),
                private.START_RAYLET.replaced(then_importing),
                private.DASHBOARD_IMPORTS.replaced(lambda own: lambda: None),
                private.AUTOSCALER.replaced(lambda own: lambda node: None),
                private.START_HEAD.replaced(noting),
                waiting(lambda: "a local Ray to start", first=15),
                sigterm_masked(True),  # a scheduler signals every process, and Ray's must outlive the driver
            ):
                ray.init(address="local", include_dashboard=False, object_store_memory=_store_bytes(), **options)
        except Exception as error:
            raise RaysftError(
                f"Ray did not start: {str(error).strip().rstrip('.')}. It needs a machine that is not overloaded, and "
                "room in a folder with a short path: RAY_TMPDIR, or /tmp. Its logs are in ray/session_latest there."
            ) from error
        yield


def _store_bytes() -> int:
    memory = limit() if (limit := private.MEMORY.get()) else psutil.virtual_memory().total
    return int(max(100_000_000, min(_STORE_BYTES_PER_CPU * max(2, os.cpu_count() or 1), memory // 5)))


@contextmanager
def environment(**values: str) -> Iterator[None]:
    """Set these environment variables for the length of the block."""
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
    if {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"} & set(os.environ) or (Path.home() / ".ray" / "auth_token").exists():
        yield
        return
    forget = loader.instance().reset_cache if (loader := private.TOKENS.get()) else lambda: None
    with environment(RAY_AUTH_TOKEN=secrets.token_hex(32)):
        forget()
        try:
            yield
        finally:
            forget()


def _stop(nodes: list[Any]) -> None:
    """Shut Ray down, and end whatever processes of these nodes that leaves. No second Ctrl-C cuts this short."""
    import ray

    with handling(signal.SIGINT, signal.SIG_IGN), handling(signal.SIGTERM, signal.SIG_IGN):
        started: list[psutil.Process] = []
        for node in nodes:
            for entry in (entry for entries in node.all_processes.values() for entry in entries):
                entry.process.terminate = entry.process.kill  # Ray would wait a second for each to heed SIGTERM
                with suppress(psutil.Error):
                    process = psutil.Process(entry.process.pid)
                    started += [process, *process.children(recursive=True)]
        try:
            ray.shutdown()
        finally:
            for process in started:
                with suppress(psutil.Error):
                    process.kill()
            deadline = time.monotonic() + _DYING_SECONDS
            while any(map(_lives, started)) and time.monotonic() < deadline:
                time.sleep(0.01)


def _lives(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
