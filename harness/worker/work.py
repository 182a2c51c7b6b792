"""The work that one call gives a GPU: its launches, its allocations and the distinct bytes that each moves.

The CPU device and the hook on torch's operators write to a `WorkLog`. It gives the totals, and the part of
them that comes from splitting a reduction among programs, as split-K does. That part buys parallelism, so
only a GPU can say whether it pays. docs/performance.md has the rules.
"""

import weakref
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from harness.device.memory.footprint import BytesMoved

_COUNTS = ("launches", "allocations", "bytes_loaded", "bytes_stored")
_LEAST_REDUCTION = 4
"""A kernel's stores pass for partial results only if it loads this many times as much. Otherwise they
cannot be told from an intermediate tensor that a fused kernel would never have written."""


class Work(NamedTuple):
    counts: dict[str, float]
    """By metric."""
    split_costs: dict[str, float]
    """The part of each count that serves to combine the pieces of split reductions."""

    def rank(self) -> tuple[float, ...]:
        """Orders autotune configurations: the least work apart from splitting, then the least in all."""
        unsplit = {name: count - self.split_costs[name] for name, count in self.counts.items()}
        return tuple(
            figure
            for each in (unsplit, self.counts)
            for figure in (each["bytes_loaded"] + each["bytes_stored"], each["launches"], each["allocations"])
        )


@dataclass(eq=False)
class _Buffer:
    """Stands for a storage without keeping it alive. An address would not do, as it can be used again."""

    storage: "weakref.ref[torch.UntypedStorage]"
    allocated_by_call: bool = False

    @property
    def is_temporary(self) -> bool:
        return self.allocated_by_call and self.storage() is None


@dataclass(frozen=True)
class _Launch:
    moved: dict[_Buffer, BytesMoved]
    is_kernel: bool
    """As opposed to one of torch's operators."""

    @property
    def loads(self) -> dict[_Buffer, BytesMoved]:
        return {buffer: moved for buffer, moved in self.moved.items() if moved.loaded}

    @property
    def stores(self) -> dict[_Buffer, BytesMoved]:
        return {buffer: moved for buffer, moved in self.moved.items() if moved.stored}


class WorkLog:
    def __init__(self) -> None:
        self._buffers: weakref.WeakKeyDictionary[torch.UntypedStorage, _Buffer] = weakref.WeakKeyDictionary()
        self._launches: list[_Launch] = []
        self._allocations = 0

    def allocated(self, storage: torch.UntypedStorage) -> None:
        self._buffer(storage).allocated_by_call = True
        self._allocations += 1

    def launched(self, moved: Iterable[tuple[torch.UntypedStorage, BytesMoved]], is_kernel: bool) -> None:
        # A CUDA kernel gets only addresses, so its storages are other objects than those of the tensors.
        known = {storage.data_ptr(): storage for storage in self._buffers}
        buffers = {self._buffer(known.get(storage.data_ptr(), storage)): each for storage, each in moved}
        self._launches.append(_Launch(buffers, is_kernel))

    def total(self) -> Work:
        """To be called while the call's results are held, since that tells them from its temporaries."""
        moved = [each for launch in self._launches for each in launch.moved.values()]
        counts: dict[str, float] = {
            "launches": len(self._launches),
            "allocations": self._allocations,
            "bytes_loaded": sum(each.loaded for each in moved),
            "bytes_stored": sum(each.stored for each in moved),
        }
        split = _cost_of_accumulating(self._launches) + _cost_of_finishing(self._launches)
        return Work(counts, {name: split[name] for name in _COUNTS})

    def _buffer(self, storage: torch.UntypedStorage) -> _Buffer:
        return self._buffers.setdefault(storage, _Buffer(weakref.ref(storage)))


def _cost_of_accumulating(launches: list[_Launch]) -> Counter[str]:
    """Of initialising what a kernel then accumulates into with atomics, and of the atomics' own loads."""
    cost: Counter[str] = Counter()
    next_use: dict[_Buffer, BytesMoved] = {}
    for launch in reversed(launches):
        initialised = [
            min(moved.stored, next_use.get(buffer, BytesMoved()).accumulated) if not moved.accumulated else 0
            for buffer, moved in launch.stores.items()
        ]
        cost["bytes_stored"] += sum(initialised)
        cost["launches"] += bool(initialised) and all(initialised)
        for buffer, moved in launch.moved.items():
            cost["bytes_loaded"] += min(moved.loaded, moved.accumulated)
            if moved.accumulated and buffer.is_temporary and buffer not in next_use:  # Locks or counters.
                cost.update(allocations=1, bytes_stored=moved.accumulated)
        next_use |= launch.moved
    return cost


def _cost_of_finishing(launches: list[_Launch]) -> Counter[str]:
    """Of the launches that only add up partial results or round a wide sum, with the buffers they read."""
    cost: Counter[str] = Counter()
    partials: set[_Buffer] = set()
    sums: set[_Buffer] = set()
    for launch in launches:
        loads, stores = launch.loads, launch.stores
        loaded = sum(moved.loaded for moved in loads.values())
        stored = sum(moved.stored for moved in stores.values())
        elements_in = sum(moved.loaded // moved.itemsize for moved in loads.values())
        elements_out = sum(moved.stored // moved.itemsize for moved in stores.values())
        adds_up = loads.keys() <= partials and 0 < 2 * elements_out <= elements_in
        rounds = loads.keys() <= sums and elements_out == elements_in and 0 < stored < loaded
        if adds_up or rounds:
            cost.update(launches=1, allocations=len(loads), bytes_loaded=loaded, bytes_stored=loaded)
        # Only the next use of a buffer can finish it.
        partials -= launch.moved.keys()
        sums -= launch.moved.keys()
        for buffer, moved in stores.items():
            if buffer.is_temporary and (adds_up or moved.accumulated):
                sums.add(buffer)
            elif buffer.is_temporary and launch.is_kernel and _LEAST_REDUCTION * moved.stored <= loaded:
                partials.add(buffer)
    return cost
