"""This module lists every private name of Ray's that raysft uses, each with its reason. Ray has no option for these.

A test fails when one is gone from the installed Ray. At run time raysft gives a warning, and goes on without it.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cache
from pkgutil import resolve_name
from typing import Any

from raysft.console import say


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute during the block."""
    previous = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, previous)


@dataclass(frozen=True)
class Private:
    """A private attribute of one of Ray's modules or classes."""

    owner: str
    """The module, or `module:Class`."""
    name: str
    reason: str
    """What it is needed for, in words that can follow "raysft cannot"."""

    def get(self) -> Any:
        """Return the attribute. If this Ray lacks it, warn and return None."""
        try:
            return getattr(resolve_name(self.owner), self.name)
        except (ImportError, AttributeError):
            _warn_once(self)
            return None

    @contextmanager
    def replaced(self, make_replacement: Callable[[Any], Any]) -> Iterator[None]:
        """Set the attribute to `make_replacement(original)` during the block, if this Ray has it."""
        original = self.get()
        if original is None:
            yield
            return
        with replaced(resolve_name(self.owner), self.name, make_replacement(original)):
            yield

    def set_to(self, value: Any) -> AbstractContextManager[None]:
        """Set the attribute to this value during the block."""
        return self.replaced(lambda original: value)

    def disabled(self) -> AbstractContextManager[None]:
        """Replace this function by one that does nothing, during the block."""
        return self.set_to(lambda *args, **kwargs: None)


@cache
def _warn_once(missing: Private) -> None:
    say(f"Warning: this Ray has no {missing.owner}.{missing.name}, so raysft cannot {missing.reason}. Ray 2.61 has it.")


# Even with the dashboard and usage statistics off, the dashboard's process starts and asks three clouds where it runs.
DASHBOARD = Private("ray._private.node:Node", "start_api_server", "keep a local Ray from calling cloud metadata")
# Ray reads its variable once, when it is imported.
CLUSTER_MODE = Private("ray._private.ray_constants", "ENABLE_RAY_CLUSTER", "keep a local Ray on loopback")
# `ray.shutdown` does not wait for the workers and agents, and misses a node that was still starting.
START_HEAD = Private("ray._private.node:Node", "start_head_processes", "end every process of a local Ray")
# After this, `ray.init` only waits for the node to be up, and asks for that once a second.
START_RAYLET = Private("ray._private.node:Node", "start_ray_processes", "do other work while a local Ray starts")
# It imports the dashboard's libraries, for half a second, to learn that they are installed. raysft requires them.
DASHBOARD_IMPORTS = Private("ray._private.utils", "get_dashboard_dependency_error", "skip a slow check of a local Ray")
AUTOSCALER = Private("ray._private.node:Node", "start_monitor", "start a local Ray with no autoscaler")
PRINT_LOGS = Private("ray._private.worker", "print_to_stdstream", "keep the workers' output off stdout")
TOKENS = Private("ray._raylet", "AuthenticationTokenLoader", "forget a local Ray's token when it ends")
MEMORY = Private("ray._common.utils", "get_system_memory", "fit a local Ray's object store to the container")
USED_MEMORY = Private("ray._private.utils", "get_used_memory", "fit a checkpoint's copy to the container")
FIND_HEAD = Private("ray._private.services", "canonicalize_bootstrap_address", "check `auto` before joining it")
# Ray's handler exits with 15, and the native one prints a stack dump first.
SET_SIGTERM = Private("ray._private.utils", "set_sigterm_handler", "keep its own answer to SIGTERM while Ray starts")
NO_STACK_DUMP = Private("ray._private.ray_constants", "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", "end quietly on SIGTERM")
# A cluster has one standing request for nodes, and this actor sets it to the sum of those that it has been sent.
COORDINATOR = Private(
    "ray.data._internal.cluster_autoscaler",
    "get_or_create_autoscaling_coordinator",
    "ask for all its nodes at once",
)
DATA_STATISTICS = Private(
    "ray.data._internal.stats", "get_or_create_stats_actor", "keep Ray Data's own actor off the workers' nodes"
)
TRAIN_CALLBACKS = Private(
    "ray.train.v2.api.data_parallel_trainer:DataParallelTrainer",
    "_create_default_callbacks",
    "start and end its workers quickly",
)
