"""Bin packing, which needs only the lengths of the items. Each bin is a list of indices into `lengths`."""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Sequence


def best_fit_decreasing(lengths: Sequence[int], capacity: int) -> list[list[int]]:
    """Put each item, longest first, into the fullest bin that has room for it."""
    bins: list[list[int]] = []
    rooms: list[int] = []  # the distinct amounts of room that some bin has, ascending
    bins_by_room: defaultdict[int, list[int]] = defaultdict(list)
    for index in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        tightest = bisect_left(rooms, lengths[index])
        if tightest == len(rooms):
            room = capacity
            bin_number = len(bins)
            bins.append([index])
        else:
            room = rooms[tightest]
            bin_number = bins_by_room[room].pop()
            bins[bin_number].append(index)
            if not bins_by_room[room]:
                del rooms[tightest]
        room -= lengths[index]
        if not bins_by_room[room]:
            insort(rooms, room)
        bins_by_room[room].append(bin_number)
    return bins


def next_fit(lengths: Sequence[int], capacity: int) -> list[list[int]]:
    """Keep the items in their order, and open a new bin whenever the next item does not fit."""
    bins: list[list[int]] = []
    room = 0
    for index, length in enumerate(lengths):
        if length > room:
            bins.append([])
            room = capacity
        bins[-1].append(index)
        room -= length
    return bins
