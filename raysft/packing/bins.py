"""Bin packing, planned from lengths alone."""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Sequence


def best_fit_decreasing(lengths: Sequence[int], capacity: int) -> list[list[int]]:
    """Indices into `lengths`, a list per bin. Each item, longest first, goes to the fullest bin that takes it."""
    bins: list[list[int]] = []
    rooms: list[int] = []  # the distinct amounts of room that some bin has, ascending
    with_room: defaultdict[int, list[int]] = defaultdict(list)
    for item in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        at = bisect_left(rooms, lengths[item])
        if at == len(rooms):
            room, chosen = capacity, len(bins)
            bins.append([item])
        else:
            room = rooms[at]
            chosen = with_room[room].pop()
            bins[chosen].append(item)
            if not with_room[room]:
                del rooms[at]
        room -= lengths[item]
        if not with_room[room]:
            insort(rooms, room)
        with_room[room].append(chosen)
    return bins


def in_order(lengths: Sequence[int], capacity: int) -> list[list[int]]:
    """Bins that keep the items' order: a new one opens when the next item does not fit."""
    bins: list[list[int]] = []
    room = 0
    for item, length in enumerate(lengths):
        if length > room:
            bins.append([])
            room = capacity
        bins[-1].append(item)
        room -= length
    return bins
