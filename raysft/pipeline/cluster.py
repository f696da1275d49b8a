"""Joining a Ray cluster, or starting a local one."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def connect(address: str | None = None) -> Iterator[None]:
    """Use the caller's Ray, the cluster that is named, or a local one that lives as long as the block."""
    import ray

    if ray.is_initialized():
        yield
        return
    named = address or os.environ.get("RAY_ADDRESS")
    ray.init(address=named or "local", include_dashboard=False, logging_level=logging.ERROR, log_to_driver=False)
    try:
        yield
    finally:
        ray.shutdown()
