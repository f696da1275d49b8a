"""Joining a Ray cluster or starting a local one, and asking it to grow."""

import json
import logging
import os
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from raysft.console import say
from raysft.errors import RaysftError, UsageError
from raysft.pipeline import chatter
from raysft.pipeline.capacity import Ceiling, ceiling
from raysft.pipeline.local_ray import local_ray
from raysft.storage import redact

_PACKAGE = Path(__file__).resolve().parent.parent
# Never a credential: a runtime environment is shown by the dashboard, and written to Ray's logs.
_PASSED_ON = (
    "RAYSFT_VERBOSE",
    "RAYSFT_RETRY_SECONDS",
    "AWS_ENDPOINT_URL",
    "AWS_ENDPOINT_URL_S3",
    "AWS_REGION",
    "AWS_DEFAULT_REGION",
    "AWS_EC2_METADATA_DISABLED",
)
_HTTP2_HELLO = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + b"\0\0\0\4\0\0\0\0\0"


@contextmanager
def connect(address: str | None = None) -> Iterator[None]:
    """Use the caller's Ray, the cluster that is named, or a local one that lives as long as the block."""
    import ray

    if ray.is_initialized():
        yield
        return
    named = address or os.environ.get("RAY_ADDRESS") or "local"
    options = {"logging_level": logging.INFO, "log_to_driver": True}
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM) or signal.SIG_DFL)
        stack.enter_context(chatter.relayed_output())
        stack.enter_context(chatter.quiet("ray"))
        stack.enter_context(local_ray(**options) if named == "local" else _joined(named, **options))
        stack.enter_context(chatter.quiet_ray_data())
        yield


@contextmanager
def _joined(named: str, **options: Any) -> Iterator[None]:
    import ray

    address = _reachable(named)

    def watch() -> None:
        if _silence(address):
            say(f"Waiting for the Ray cluster at {address}, which has stopped answering.")

    try:
        try:
            with chatter.waiting(lambda: f"the Ray cluster at {address} to accept this job"):
                ray.init(address=address, runtime_env=_runtime_env(), **options)
        except Exception as error:
            raise RaysftError(
                f"cannot join the Ray cluster at {address}: {' '.join(str(error).split()).rstrip('.')}. Run this on "
                "one of its nodes, with its Ray, Python and token, or send it there with `ray job submit`."
            ) from error
        with chatter.repeating(watch, first=10, every=10):
            yield
    finally:
        ray.shutdown()


def _reachable(named: str) -> str:
    """The head's `host:port`, once it has answered. `ray.init` would try a dead one for many minutes."""
    from ray._private.services import canonicalize_bootstrap_address

    remedy = "Correct --address or RAY_ADDRESS, or pass `--address local` for a Ray of raysft's own."
    if "://" in named:
        raise UsageError(
            f"{redact(named)} is the address of a dashboard or of Ray Client, and raysft needs the head's HOST:PORT "
            f"(port 6379 by default). From outside the cluster, use `ray job submit`. {remedy}"
        )
    try:
        address: str = canonicalize_bootstrap_address(named)
        int(address.rpartition(":")[2])
    except ValueError:
        raise UsageError(f"{named!r} is not a Ray address: it takes HOST:PORT, auto or local. {remedy}") from None
    except ConnectionError:
        raise RaysftError(f"no Ray cluster runs on this machine. {remedy}") from None
    if cause := _silence(address):
        raise RaysftError(f"no Ray cluster answers at {address}: {cause}. {remedy}")
    return address


def _silence(address: str) -> str | None:
    """Why no gRPC server answers there, or None if one does."""
    host, _, port = address.rpartition(":")
    try:
        with socket.create_connection((host.strip("[]"), int(port)), timeout=5) as connection:
            if os.environ.get("RAY_USE_TLS", "0").lower() in ("1", "true"):
                return None
            connection.sendall(_HTTP2_HELLO)
            return None if connection.recv(9)[3:4] == b"\4" else "another kind of server has that port"
    except (OSError, OverflowError) as error:
        return str(getattr(error, "strerror", None) or error).lower()


def _runtime_env() -> dict[str, Any]:
    """Send this very raysft and its settings to the workers, but set nothing that the submitted job has set."""
    job = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")).get("runtime_env") or {}
    names = [name for name in _PASSED_ON if name in os.environ and name not in job.get("env_vars", {})]
    wanted: dict[str, Any] = {"env_vars": {name: os.environ[name] for name in names}} if names else {}
    came_with_job = bool(job) and "runtime_resources" in _PACKAGE.parts
    if "py_modules" not in job and not came_with_job:
        wanted["py_modules"] = [str(_PACKAGE)]
    return wanted


@contextmanager
def more_nodes(cpus: int) -> Iterator[None]:
    """Ask the autoscaler for this many CPUs in all, and let them go when the block ends.

    Ray Data alone would double the cluster step by step, waiting for machines to boot each time.
    """
    import ray

    most, now = _most_cpus(ceiling()), ray.cluster_resources().get("CPU", 0)
    with ExitStack() as stack:
        if most:
            stack.enter_context(_at_most(max(most, now)))
        if (cpus if most is None else min(cpus, most)) > now:
            stack.enter_context(_requested(cpus, most))
        yield


@contextmanager
def _at_most(cpus: float) -> Iterator[None]:
    """Once the CPU nodes are all up, Ray Data would go on asking, and be given GPU nodes for their CPUs."""
    from ray.data import DataContext

    options = DataContext.get_current().execution_options
    limits = options.resource_limits
    with chatter.replaced(options, "resource_limits", limits.copy(cpu=min(limits.cpu, cpus))):
        yield


@contextmanager
def _requested(cpus: int, most: int | None) -> Iterator[None]:
    import ray
    from ray.autoscaler.sdk import request_resources
    from ray.data._internal.cluster_autoscaler import get_or_create_autoscaling_coordinator

    def ask() -> None:
        # The autoscaler ignores a request that it cannot meet in full, so an unknown limit is approached in steps.
        with suppress(ray.exceptions.RayError):
            request_resources(num_cpus=min(cpus, most or 2 * int(ray.cluster_resources().get("CPU", 0)) + 1))

    # A cluster has one standing request, which this actor of Ray Data's overwrites every few seconds. So ours must
    # be repeated, and it lapses by itself if this process is killed.
    get_or_create_autoscaling_coordinator()
    say(f"Asking the autoscaler for {min(cpus, most or cpus):,} CPUs.")
    try:
        with chatter.repeating(ask, first=0, every=1):
            yield
    finally:
        with suppress(ray.exceptions.RayError):
            request_resources(bundles=[])


def _most_cpus(cluster: Ceiling | None) -> int | None:
    """The CPUs that can be had without renting GPUs for them: 0 with no autoscaler, and None if it is not known."""
    if cluster is None:
        return None
    if cluster.most_workers is None:
        return 0
    head, *workers = cluster.nodes
    sizes = sorted((node.get("CPU", 0) for node in workers if not node.get("GPU")), reverse=True)
    return int(head.get("CPU", 0) + sum(sizes[: cluster.most_workers]))
