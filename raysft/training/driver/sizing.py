"""A run's size on a cluster that changes: waiting for room to start, and for room to grow.

Room is the number of workers for which the cluster has granted a reservation. Asking for one also makes an autoscaler
start nodes.
"""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace

from raysft.cluster import output
from raysft.cluster.capacity import Resources, describe_shortage, most_that_fit, nodes_that_fit
from raysft.cluster.reserving import Reservation
from raysft.console import counted, say
from raysft.loading.dealing import most_packs
from raysft.recipe.training import TrainOptions
from raysft.training.driver.placement import Placement, place_workers

_POLL_SECONDS = 0.05
_SETTLING_SECONDS = 1.5
"""A start that has enough workers waits this long for one more."""
_RENEWING_SECONDS = 10.0
"""A reservation that is too small is given up after this long, or two runs could each hold what the other needs."""
_GROWTH_POLL_SECONDS = 2.0


def worker_counts(options: TrainOptions) -> list[int]:
    """Return the useful numbers of workers, ascending. A number is useful if no smaller one is as fast at a step."""
    assert options.worker_range and options.global_batch
    fewest, most = options.worker_range
    count_by_passes: dict[int, int] = {}
    for count in range(fewest, most + 1, options.context_parallel):
        packs_at_once = count // options.context_parallel * options.micro_batch
        passes = most_packs(options.global_batch, packs_at_once)
        count_by_passes.setdefault(passes, count)
    return list(count_by_passes.values())


@contextmanager
def reserved(options: TrainOptions) -> Iterator[Placement]:
    """Wait until the fewest workers have room, and hold room for as many as there can be while the block lasts."""
    counts = worker_counts(options)
    fewest = counts[0]
    granted_together = options.context_parallel if len(counts) > 1 else fewest
    placement = place_workers(options)
    purpose = f"training on {counted(fewest, 'worker')}"
    with output.waiting(lambda: describe_shortage([placement.resources] * fewest, purpose)):
        while True:
            reservation = Reservation(placement.resources, granted_together)
            try:
                wanted = _most_possible(counts, placement.resources)
                room = _wait_for_room(reservation, wanted=wanted, fewest=fewest)
            except BaseException:
                reservation.close()
                raise
            if room >= fewest:
                break
            reservation.close()
            placement = place_workers(options)  # CPU workers share the cores that are left
    workers = max(count for count in counts if count <= room)
    if workers < room:
        say(f"Using {workers} workers of the {room} that have room, since a step would be no faster on all.")
    with closing(reservation):
        yield replace(placement, workers=workers, nodes=nodes_that_fit(placement.resources))


def _most_possible(counts: list[int], resources: Resources) -> int:
    """Return the largest of these counts that the cluster can ever hold, or 0. Room for more would lie idle."""
    fitting = most_that_fit(resources, counts[-1])
    return max((count for count in counts if count <= fitting), default=0)


def _wait_for_room(reservation: Reservation, *, wanted: int, fewest: int) -> int:
    """Ask for `wanted` workers, and return the number that have room once no more seem to come."""
    reservation.ask_for(wanted)
    room = 0
    deadline = time.monotonic() + _RENEWING_SECONDS
    while time.monotonic() < deadline:
        room_before = room
        room = reservation.room()
        if room >= max(wanted, fewest):
            break
        if room >= fewest and room > room_before:
            deadline = time.monotonic() + _SETTLING_SECONDS
        time.sleep(_POLL_SECONDS)
    return room


class Growth:
    """While fewer workers train than the run may have, this asks the cluster for the others."""

    def __init__(self, options: TrainOptions, placement: Placement) -> None:
        self._placement = placement
        self._larger_counts = [count for count in worker_counts(options) if count > placement.workers]
        self._spare = Reservation(placement.resources, options.context_parallel)
        self._last_poll = 0.0
        self._has_room = False

    def has_room(self) -> bool:
        """Return whether the run could grow now. Call this only once the workers are placed, or it takes their room."""
        if not self._larger_counts or time.monotonic() - self._last_poll < _GROWTH_POLL_SECONDS:
            return self._has_room
        self._last_poll = time.monotonic()
        workers = self._placement.workers
        self._spare.ask_for(_most_possible(self._larger_counts, self._placement.resources) - workers)
        self._has_room = workers + self._spare.room() >= self._larger_counts[0]
        return self._has_room

    def close(self) -> None:
        self._spare.close()
