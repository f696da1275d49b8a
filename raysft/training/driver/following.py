"""The driver's thread that follows an attempt: it records the workers' events, and tells them when to stop.

They stop after a SIGTERM, or so that the run can start again on more workers.
"""

import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.util.queue import Empty, Queue
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raysft.console import say
from raysft.errors import RaysftError
from raysft.training.driver.messages import Crash, Order, Placed, PreemptionNotice
from raysft.training.driver.sizing import Growth
from raysft.training.reporting.metrics import Metrics

_SILENCE_SECONDS = 30.0
_GROWING_SECONDS = 60.0
"""New room waits this long for a checkpoint that is due anyway. Nodes that were started together come in this time."""


@dataclass
class Progress:
    """What the driver knows of an attempt."""

    nodes: list[str] = field(default_factory=list)
    """The node of each worker that has begun."""
    placement_group: Any = None
    started: bool = False
    """Whether the workers have begun their steps."""
    terminated: bool = False
    """Whether the driver has had a SIGTERM."""
    has_notice: bool = False
    """Whether a worker's node has given notice of preemption."""
    was_told_to_grow: bool = False
    refusals: list[RaysftError] = field(default_factory=list)
    """The workers' errors that are raysft's own. Another attempt would only meet them again."""
    crashes: list[str] = field(default_factory=list)
    """The workers' other errors, as they came. The first is the cause: the other ranks only lost that one."""


class Follower:
    """The workers put their events in `events`, and rank 0 takes its orders from `orders`."""

    def __init__(self, progress: Progress, metrics: Metrics, growth: Growth, began: float) -> None:
        # ray.train.report would hold every worker until the controller's next poll.
        this_node = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        self.events = Queue(actor_options={"num_cpus": 0, "scheduling_strategy": this_node})
        self.orders = Queue(actor_options={"num_cpus": 0, "scheduling_strategy": this_node})
        self._progress = progress
        self._metrics = metrics
        self._growth = growth
        self._began = began
        self._last_heard = time.monotonic()
        self._activity = "starting"
        self._room_since: float | None = None
        self._has_ordered_stop = False

    @contextmanager
    def following(self) -> Iterator[None]:
        """Follow the workers in a thread while the block lasts, and then record the events that are still queued."""
        workers_ended = threading.Event()
        with ThreadPoolExecutor(1) as pool:
            thread = pool.submit(self._follow, workers_ended)
            try:
                yield
            finally:
                workers_ended.set()
        for queue in (self.events, self.orders):
            queue.shutdown(force=True)
        thread.result()

    def _follow(self, workers_ended: threading.Event) -> None:
        while True:
            is_over = workers_ended.is_set()
            if not is_over:
                self._give_orders()
            try:
                self._receive(self.events.get(timeout=0.2))
            except Empty:
                if is_over:
                    return
                self._break_long_silence()

    def _break_long_silence(self) -> None:
        if time.monotonic() - self._last_heard > _SILENCE_SECONDS:
            self._last_heard = time.monotonic()
            say(f"Still {self._activity} ({self._last_heard - self._began:.0f} s in all).")

    def _give_orders(self) -> None:
        progress = self._progress
        if self._has_ordered_stop or progress.has_notice or not progress.nodes:
            return
        has_room = self._growth.has_room()  # this also asks for the room, which should not wait for the first step
        if not progress.started:
            return
        if progress.terminated:
            say("SIGTERM: stopping after this step, with a checkpoint.")
            self._order_stop()
        else:
            self._order_growth(has_room=has_room)

    def _order_growth(self, *, has_room: bool) -> None:
        """Have the workers stop at their next checkpoint while there is room for more, or sooner if that is far off."""
        if self._room_since is None:
            if has_room:
                self._progress.was_told_to_grow = True
                self._room_since = time.monotonic()
                say("There is room for more workers. The run grows at its next checkpoint.")
                self.orders.put(Order.STOP_AT_CHECKPOINT)
        elif not has_room:
            self._room_since = None
            say("That room has gone again.")
            self.orders.put(Order.GO_ON)
        elif time.monotonic() - self._room_since > _GROWING_SECONDS:
            self._order_stop()

    def _order_stop(self) -> None:
        self._has_ordered_stop = True
        self.orders.put(Order.STOP)

    def _receive(self, message: Any) -> None:
        progress = self._progress
        if isinstance(message, Placed):
            progress.nodes.append(message.node)
            progress.placement_group = message.placement_group
        elif isinstance(message, PreemptionNotice):
            progress.has_notice = True
        elif isinstance(message, RaysftError):
            progress.refusals.append(message)
        elif isinstance(message, Crash):
            progress.crashes.append(message.cause)
        else:
            self._record(message)

    def _record(self, event: dict[str, Any]) -> None:
        if self._activity == "starting":
            self._metrics.record({"phase": "starting", "took": time.monotonic() - self._began})
        if "started" in event:
            self._progress.started = True
        self._metrics.record(event)
        self._last_heard = time.monotonic()
        if "phase" in event and "took" not in event:
            self._activity = event["phase"]
        else:
            self._activity = "working"
