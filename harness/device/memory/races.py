"""Finds races between the programs of a launch, from a log of their accesses.

It is a race when two programs leave different values at an address, when one reads what another writes, or
when a plain access meets an atomic, unless atomics order the two (a lock, a counter, a flag).

Most launches are cleared in one pass, which finds no address that two programs share. Only shared addresses
are then replayed in order, with vector clocks.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, Flag, auto
from typing import NamedTuple

import numpy as np

from harness.device.faults import Site
from harness.device.memory.allocations import Allocation
from harness.device.memory.happens_before import Clocks
from harness.device.memory.places import Lanes, Masked, Place, Tiles
from harness.device.numbers import Array, unsigned

MOST_LANES = 2**23
"""A longer log is checked and started anew, so two programs that far apart in a grid are not compared."""
_MOST_SYNC_LANES = 8
"""For one program. An atomic on a whole tile accumulates data, and is not taken to order anything."""


class AccessKind(Enum):
    READ = "reads"
    WRITE = "writes"
    ATOMIC = "has an atomic on"
    POLL = "polls"  # A volatile load.


class Ordering(Flag):
    NONE = 0
    ACQUIRE = auto()
    RELEASE = auto()


class Access(NamedTuple):
    kind: AccessKind
    ordering: Ordering
    site: Site | None
    programs: Array
    place: Place
    itemsize: int
    values: Array | None = None


class RacingAccess(NamedTuple):
    program: int
    kind: AccessKind
    site: Site | None


@dataclass(frozen=True)
class Race:
    allocation: Allocation
    element: int
    earlier: RacingAccess
    later: RacingAccess


_CONFLICTS = {
    AccessKind.READ: (AccessKind.WRITE, AccessKind.ATOMIC),
    AccessKind.WRITE: (AccessKind.READ, AccessKind.WRITE, AccessKind.ATOMIC),
    AccessKind.ATOMIC: (AccessKind.READ, AccessKind.WRITE),
}


class AccessLog:
    def __init__(self) -> None:
        self.races: list[Race] = []
        self._entries: list[tuple[Allocation, Access]] = []
        self._lanes = 0

    def add(self, allocation: Allocation, access: Access) -> None:
        self._entries.append((allocation, access))
        if access.values is not None:
            self._lanes += access.values.size
        if not isinstance(access.place, Tiles) and isinstance(access.place.offsets, np.ndarray):
            self._lanes += access.place.offsets.size
        self._lanes += 64
        if self._lanes > MOST_LANES:
            self.check()

    def check(self) -> None:
        """Adds at most one race for each allocation, and empties the log."""
        entries = self._entries
        self._entries = []
        self._lanes = 0
        by_allocation: dict[Allocation, dict[int, Access]] = defaultdict(dict)
        for time, (allocation, access) in enumerate(entries):
            by_allocation[allocation][time] = access
        for allocation, accesses in by_allocation.items():
            kinds = {access.kind for access in accesses.values()}
            if AccessKind.WRITE not in kinds and not {AccessKind.READ, AccessKind.ATOMIC} <= kinds:
                continue
            if any(race.allocation is allocation for race in self.races):
                continue
            itemsize = min(access.itemsize for access in accesses.values())
            accesses = {time: _in_units(access, itemsize) for time, access in accesses.items()}
            shared = _shared_elements(accesses, allocation.nbytes // itemsize)
            if shared.size:
                contended = _contended(_Events.at(shared, accesses))
                race = _replay(allocation, contended, accesses, entries)
                if race:
                    self.races.append(race)


def _in_units(access: Access, itemsize: int) -> Access:
    """With a place that can be read, in elements of this size."""
    place = access.place
    if access.itemsize == itemsize:
        return access._replace(place=place.lanes(len(access.programs))) if type(place) is Masked else access
    parts = access.itemsize // itemsize
    lanes = place.lanes(len(access.programs))
    offsets = (lanes.offsets[:, None] * parts + np.arange(parts)).reshape(-1)
    values = None if access.values is None else _flat_values(access).view(f"u{itemsize}")
    return access._replace(place=Lanes(offsets, lanes.rows.repeat(parts)), itemsize=itemsize, values=values)


def _flat_values(access: Access) -> Array:
    assert access.values is not None
    if type(access.place) is Tiles:
        return np.broadcast_to(access.values, (len(access.programs), *access.place.sizes)).flatten()
    return np.ascontiguousarray(access.values)


def _shared_elements(accesses: dict[int, Access], count: int) -> Array:
    """The elements that one program changes and another touches."""
    owners = np.zeros(count, np.int32)  # The system only maps the pages that are touched.
    for access in accesses.values():
        if access.kind in (AccessKind.WRITE, AccessKind.ATOMIC):
            assert not isinstance(access.place, Masked)
            access.place.write(owners, access.place.for_each_lane(access.programs + 1))
    shared = []
    for access in accesses.values():
        assert not isinstance(access.place, Masked)
        found = access.place.read(owners)
        foreign = found != access.place.for_each_lane(access.programs + 1)
        if foreign.any():
            foreign &= found != 0
        if foreign.any():
            shared.append(np.unique(access.place.lanes(len(access.programs)).offsets[foreign.reshape(-1)]))
    return np.unique(np.concatenate(shared)) if shared else np.empty(0, np.int64)


class _Events(NamedTuple):
    """Single lanes of accesses, as parallel arrays."""

    elements: Array
    programs: Array
    times: Array
    kinds: Array
    values: Array

    @staticmethod
    def at(elements: Array, accesses: dict[int, Access]) -> "_Events":
        columns = []
        for time, access in accesses.items():
            lanes = access.place.lanes(len(access.programs))
            chosen = np.isin(lanes.offsets, elements)
            count = int(chosen.sum())
            values = np.zeros(count, np.uint64)
            if access.values is not None:
                values[:] = unsigned(_flat_values(access))[chosen]
            kinds = np.full(count, _KINDS.index(access.kind), np.int8)
            columns.append(
                (
                    lanes.offsets[chosen],
                    access.programs[lanes.rows[chosen]],
                    np.full(count, time, np.int32),
                    kinds,
                    values,
                )
            )
        return _Events(*map(np.concatenate, zip(*columns, strict=True)))

    def where(self, chosen: Array) -> "_Events":
        return _Events(*(column[chosen] for column in self))

    def are(self, kind: AccessKind) -> Array:
        return self.kinds == _KINDS.index(kind)


_KINDS = list(AccessKind)


def _contended(events: _Events) -> _Events:
    """Without the elements where the order of the programs cannot matter, and without flags."""
    events = events.where(np.lexsort((events.times, events.programs, events.elements)))
    new_element = np.diff(events.elements, prepend=-1) != 0
    new_visit = new_element | (np.diff(events.programs, prepend=-1) != 0)
    element = np.cumsum(new_element) - 1
    visit = np.cumsum(new_visit) - 1  # All that one program does to one element.

    def at_elements_with(chosen: Array) -> Array:
        return (np.bincount(element[chosen], minlength=element[-1] + 1) > 0)[element]

    writes = events.are(AccessKind.WRITE)
    plain = writes | events.are(AccessKind.READ)
    # A program that writes an element first reads its own value there, or an equal one.
    reads_another = events.are(AccessKind.READ) & ~writes[new_visit][visit]
    left = np.flatnonzero(writes)
    left = left[np.diff(visit[left], append=-1) != 0]  # Each program's last write.
    differs = np.zeros(len(writes), bool)
    differs[left[1:]] = (np.diff(events.values[left]) != 0) & (np.diff(element[left]) == 0)
    meets_atomic = plain & at_elements_with(events.are(AccessKind.ATOMIC))
    is_flag = at_elements_with(events.are(AccessKind.POLL))
    return events.where(at_elements_with(reads_another | differs | meets_atomic) & ~is_flag)


def _replay(
    allocation: Allocation,
    events: _Events,
    accesses: dict[int, Access],
    entries: list[tuple[Allocation, Access]],
) -> Race | None:
    """The first two conflicting accesses that no atomics order."""
    if not events.elements.size:
        return None
    elements, slots = np.unique(events.elements, return_inverse=True)
    visits: dict[int, list[tuple[int, Array]]] = defaultdict(list)
    order = np.lexsort((events.programs, events.times))
    starts = np.flatnonzero(
        np.diff(events.times[order], prepend=-1) | np.diff(events.programs[order], prepend=-1)
    )
    for lanes in np.split(order, starts[1:]):
        visits[int(events.times[lanes[0]])].append((int(events.programs[lanes[0]]), slots[lanes]))

    clocks = Clocks(np.unique(events.programs))
    history = {kind: _Latest(len(elements)) for kind in _CONFLICTS}
    flags = {
        key
        for holder, access in entries
        if access.kind is AccessKind.POLL
        for _, key in _sync_lanes(holder, access)
    }
    for time, (holder, access) in enumerate(entries):
        for program, touched in visits.get(time, ()):
            for kind in _CONFLICTS[access.kind]:
                unordered = history[kind].unordered(touched, program, clocks)
                if unordered:
                    slot, other, then = unordered
                    earlier = RacingAccess(other, kind, accesses[then].site)
                    return Race(
                        allocation,
                        int(elements[slot]),
                        earlier,
                        RacingAccess(program, access.kind, access.site),
                    )
            history[access.kind].record(touched, program, time)
        if access.ordering or (flags and access.kind is not AccessKind.READ):
            for program, key in _sync_lanes(holder, access):
                if Ordering.ACQUIRE in access.ordering:
                    clocks.acquire(program, key)
                # Whatever sets a flag that others poll publishes what came before it.
                if Ordering.RELEASE in access.ordering or (
                    key in flags and access.kind is not AccessKind.POLL
                ):
                    clocks.release(program, key, time)
    return None


def _sync_lanes(allocation: Allocation, access: Access) -> Iterator[tuple[int, int]]:
    """The program and the address of each lane."""
    lanes = access.place.lanes(len(access.programs))
    if len(lanes.offsets) <= _MOST_SYNC_LANES * len(access.programs):
        addresses = allocation.address + lanes.offsets * access.itemsize
        yield from zip(access.programs[lanes.rows].tolist(), addresses.tolist(), strict=True)


class _Latest:
    """For each element, the two latest programs that made one kind of access, and when."""

    def __init__(self, count: int) -> None:
        self.programs = np.full((2, count), -1, np.int64)
        self.times = np.zeros((2, count), np.int64)

    def record(self, slots: Array, program: int, time: int) -> None:
        displaced = slots[self.programs[0, slots] != program]
        self.programs[1, displaced] = self.programs[0, displaced]
        self.times[1, displaced] = self.times[0, displaced]
        self.programs[0, slots] = program
        self.times[0, slots] = time

    def unordered(self, slots: Array, program: int, clocks: Clocks) -> tuple[int, int, int] | None:
        """An element, another program and the time of its access, if that did not happen before now."""
        others = self.programs[:, slots]
        times = self.times[:, slots]
        racing = (others >= 0) & (others != program)
        if racing.any():
            racing &= times > clocks.known_to(program, others)
        if not racing.any():
            return None
        which, lane = np.argwhere(racing)[0]
        return int(slots[lane]), int(others[which, lane]), int(times[which, lane])
