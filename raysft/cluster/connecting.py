"""This module joins a Ray cluster, or starts a local one. All work on Ray happens inside `connect`."""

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

_PACKAGE_FOLDER = Path(__file__).resolve().parent.parent
# Never list a credential here: a runtime environment is shown by the dashboard, and written to Ray's logs.
_VARIABLES_FOR_WORKERS = (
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
"""A client opens HTTP/2 with this preface and an empty SETTINGS frame. A gRPC server replies with its own SETTINGS."""
_SETTINGS_FRAME_TYPE = b"\4"


def starts_local_ray(address: str | None) -> bool:
    """Return whether `connect` would start a Ray of its own, on this machine."""
    import ray

    return not ray.is_initialized() and _address_or_default(address) == "local"


def _address_or_default(address: str | None) -> str:
    return address or os.environ.get("RAY_ADDRESS") or "local"


@contextmanager
def connect(address: str | None = None, needed_next: str = "ray.data") -> Iterator[None]:
    """Use the caller's Ray, the cluster that is named, or a local one that lives as long as the block.

    To save time, the module `needed_next` is imported while a local one starts.
    """
    import ray

    if ray.is_initialized():
        yield
        return
    address = _address_or_default(address)
    options = {"logging_level": logging.INFO, "log_to_driver": True}
    with ExitStack() as stack:
        stack.enter_context(handling(signal.SIGTERM))
        has_sigterm_handler = callable(signal.getsignal(signal.SIGTERM))
        if has_sigterm_handler:
            stack.enter_context(SET_SIGTERM.disabled())
            stack.enter_context(NO_STACK_DUMP.set_to(True))
        stack.enter_context(output.relayed_output())
        stack.enter_context(output.quiet("ray"))
        if address == "local":
            stack.enter_context(local_ray(needed_next, **options))
        else:
            stack.enter_context(_joined_cluster(address, **options))
        stack.enter_context(output.quiet_ray_data())
        yield


@contextmanager
def _joined_cluster(address: str, **options: Any) -> Iterator[None]:
    """Stay connected to a running cluster during the block, and say so whenever its head stops answering."""
    import ray

    head = _find_head(address)

    def warn_if_silent() -> None:
        if _why_no_answer(head):
            say(f"Waiting for the Ray cluster at {head}, which has stopped answering.")

    try:
        try:
            with output.waiting(lambda: f"the Ray cluster at {head} to accept this job"):
                ray.init(address=head, runtime_env=_runtime_env(), **options)
        except Exception as error:
            cause = " ".join(str(error).split()).rstrip(".")
            raise RaysftError(
                f"cannot join the Ray cluster at {head}: {cause}. Run this on one of its nodes, with its Ray, Python "
                "and token, or send it there with `ray job submit`."
            ) from error
        with output.repeating(warn_if_silent, first=10, every=10):
            yield
    finally:
        ray.shutdown()


def _find_head(address: str) -> str:
    """Return the head's `host:port`, once it has answered. `ray.init` would try a dead one for many minutes."""
    remedy = "Correct --address or RAY_ADDRESS, or pass `--address local` for a Ray of raysft's own."
    if "://" in address:
        raise UsageError(
            f"{redact(address)} is the address of a dashboard or of Ray Client, and raysft needs the head's HOST:PORT "
            f"(port 6379 by default). From outside the cluster, use `ray job submit`. {remedy}"
        )
    try:
        resolve = FIND_HEAD.get()
        head: str = resolve(address) if resolve else address
        int(head.rpartition(":")[2])  # raises ValueError unless it ends with a port
    except ValueError:
        raise UsageError(f"{address!r} is not a Ray address: it takes HOST:PORT, auto or local. {remedy}") from None
    except ConnectionError:
        raise RaysftError(f"no Ray cluster runs on this machine. {remedy}") from None
    cause = _why_no_answer(head)
    if cause:
        raise RaysftError(f"no Ray cluster answers at {head}: {cause}. {remedy}")
    return head


def _why_no_answer(address: str) -> str | None:
    """Return why no gRPC server answers at this address, or None if one does."""
    host, _, port = address.rpartition(":")
    try:
        with socket.create_connection((host.strip("[]"), int(port)), timeout=5) as connection:
            if os.environ.get("RAY_USE_TLS", "0").lower() in ("1", "true"):
                return None
            connection.sendall(_HTTP2_HELLO)
            frame_header = connection.recv(9)
            if frame_header[3:4] == _SETTINGS_FRAME_TYPE:
                return None
            return "another kind of server has that port"
    except (OSError, OverflowError) as error:
        return str(getattr(error, "strerror", None) or error).lower()


def _runtime_env() -> dict[str, Any]:
    """Return the runtime environment that sends this copy of raysft, and its settings, to the workers.

    Under `ray job submit`, it sets nothing that the job has set.
    """
    job_config = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}"))
    job_env = job_config.get("runtime_env") or {}
    variables = {
        name: os.environ[name]
        for name in _VARIABLES_FOR_WORKERS
        if name in os.environ and name not in job_env.get("env_vars", {})
    }
    runtime_env: dict[str, Any] = {}
    if variables:
        runtime_env["env_vars"] = variables
    came_with_job = bool(job_env) and "runtime_resources" in _PACKAGE_FOLDER.parts
    if "py_modules" not in job_env and not came_with_job:
        runtime_env["py_modules"] = [str(_PACKAGE_FOLDER)]
    return runtime_env
