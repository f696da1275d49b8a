"""A run's size on a cluster that changes: waiting for room to start, and for room to grow."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace

from raysft.cluster import output
from raysft.cluster.capacity import Resources, lacking, most_that_fit, nodes_that_fit
from raysft.cluster.reserving import Reservation
from raysft.console import counted, say
from raysft.loading.dealing import most_packs
from raysft.recipe.training import TrainOptions
from raysft.training.driver.placement import Placement, place_workers

_POLL_SECONDS = 0.05
_SETTLING_SECONDS = 1.5
"""How long a start that has enough workers waits for one more."""
_RENEWING_SECONDS = 10.0
"""A reservation that is too small is given up after this long, or two runs could each hold what the other needs."""
_LOOKING_SECONDS = 2.0


def worker_counts(options: TrainOptions) -> list[int]:
    """The numbers of workers that a run may have, ascending. Each takes a step in fewer passes than the one before."""
    assert options.worker_range and options.global_batch
    fewest, most = options.worker_range
    sharing = options.context_parallel
    count_by_passes: dict[int, int] = {}
    for count in range(fewest, most + 1, sharing):
        packs_at_once = count // sharing * options.micro_batch
        count_by_passes.setdefault(most_packs(options.global_batch, packs_at_once), count)
    return list(count_by_passes.values())


@contextmanager
def reserved(options: TrainOptions) -> Iterator[Placement]:
    """Wait until the fewest workers have room, and hold room for as many as there can be while the block lasts."""
    counts = worker_counts(options)
    together = options.context_parallel if len(counts) > 1 else counts[0]
    placement = place_workers(options)
    with output.waiting(
        lambda: lacking([placement.resources] * counts[0], f"training on {counted(counts[0], 'worker')}")
    ):
        while True:
            reservation = Reservation(placement.resources, together)
            try:
                room = _settled_room(reservation, _most_possible(counts, placement.resources), counts[0])
            except BaseException:
                reservation.close()
                raise
            if room >= counts[0]:
                break
            reservation.close()
            placement = place_workers(options)  # CPU workers share the cores that are left
    workers = max(count for count in counts if count <= room)
    if workers < room:
        say(f"Using {workers} workers of the {room} that have room, since a step would be no faster on all.")
    with closing(reservation):
        yield replace(placement, workers=workers, nodes=nodes_that_fit(placement.resources))


def _most_possible(counts: list[int], resources: Resources) -> int:
    """The largest of these numbers of workers that the cluster can ever hold, or 0. Room for more would lie idle."""
    fitting = most_that_fit(resources, counts[-1])
    return max((count for count in counts if count <= fitting), default=0)


def _settled_room(reservation: Reservation, wanted: int, fewest: int) -> int:
    """Ask for `wanted` workers, and give the number that have room once no more seem to come."""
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
        self._larger = [count for count in worker_counts(options) if count > placement.workers]
        self._spare = Reservation(placement.resources, options.context_parallel)
        self._looked = 0.0
        self._has_room = False

    def has_room(self) -> bool:
        """Whether the run could be larger now. Call it only once the workers are placed, or it takes their room."""
        if not self._larger or time.monotonic() - self._looked < _LOOKING_SECONDS:
            return self._has_room
        self._looked = time.monotonic()
        workers = self._placement.workers
        self._spare.ask_for(_most_possible(self._larger, self._placement.resources) - workers)
        self._has_room = workers + self._spare.room() >= self._larger[0]
        return self._has_room

    def close(self) -> None:
        self._spare.close()
