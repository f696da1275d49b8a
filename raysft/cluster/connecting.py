"""Joining a Ray cluster or starting a local one."""

import json
import logging
import os
import signal
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from raysft.cluster import output
from raysft.cluster.local import local_ray
from raysft.cluster.private import FIND_HEAD, NO_STACK_DUMP, SET_SIGTERM
from raysft.cluster.signals import handling
from raysft.console import say
from raysft.errors import RaysftError, UsageError
from raysft.files import redact

_PACKAGE = Path(__file__).resolve().parent.parent
# Never a credential: a runtime environment is shown by the dashboard, and written to Ray's logs.
_PASSED_ON = (
    "RAYSFT_VERBOSE",
    "RAYSFT_RETRY_SECONDS",
    "HF_ENDPOINT",
    "AWS_ENDPOINT_URL",
    "AWS_ENDPOINT_URL_S3",
    "AWS_REGION",
    "AWS_DEFAULT_REGION",
    "AWS_EC2_METADATA_DISABLED",
)
_HTTP2_HELLO = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + b"\0\0\0\4\0\0\0\0\0"


def is_local(address: str | None) -> bool:
    """Whether `connect` would start a Ray of its own, on this machine."""
    import ray

    return not ray.is_initialized() and _named(address) == "local"


def _named(address: str | None) -> str:
    return address or os.environ.get("RAY_ADDRESS") or "local"


@contextmanager
def connect(address: str | None = None, needed_next: str = "ray.data") -> Iterator[None]:
    """Use the caller's Ray, the cluster that is named, or a local one that lives as long as the block.

    A local one starts while the module `needed_next` is imported.
    """
    import ray

    if ray.is_initialized():
        yield
        return
    named = _named(address)
    options = {"logging_level": logging.INFO, "log_to_driver": True}
    with ExitStack() as stack:
        stack.enter_context(handling(signal.SIGTERM))
        if callable(signal.getsignal(signal.SIGTERM)):
            stack.enter_context(SET_SIGTERM.replaced(lambda own: lambda handler: None))
            stack.enter_context(NO_STACK_DUMP.replaced(lambda own: True))
        stack.enter_context(output.relayed_output())
        stack.enter_context(output.quiet("ray"))
        stack.enter_context(local_ray(needed_next, **options) if named == "local" else _joined(named, **options))
        stack.enter_context(output.quiet_ray_data())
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
            with output.waiting(lambda: f"the Ray cluster at {address} to accept this job"):
                ray.init(address=address, runtime_env=_runtime_env(), **options)
        except Exception as error:
            raise RaysftError(
                f"cannot join the Ray cluster at {address}: {' '.join(str(error).split()).rstrip('.')}. Run this on "
                "one of its nodes, with its Ray, Python and token, or send it there with `ray job submit`."
            ) from error
        with output.repeating(watch, first=10, every=10):
            yield
    finally:
        ray.shutdown()


def _reachable(named: str) -> str:
    """The head's `host:port`, once it has answered. `ray.init` would try a dead one for many minutes."""
    remedy = "Correct --address or RAY_ADDRESS, or pass `--address local` for a Ray of raysft's own."
    if "://" in named:
        raise UsageError(
            f"{redact(named)} is the address of a dashboard or of Ray Client, and raysft needs the head's HOST:PORT "
            f"(port 6379 by default). From outside the cluster, use `ray job submit`. {remedy}"
        )
    try:
        address: str = (FIND_HEAD.get() or str)(named)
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
