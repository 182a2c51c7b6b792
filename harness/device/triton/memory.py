"""Loads, stores and atomics of one launch. Each address is checked before it is touched."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from harness.device import numbers
from harness.device.backend.library import Shape, TouchedRange
from harness.device.faults import FaultKind, Site
from harness.device.memory import allocations
from harness.device.memory.allocations import Allocation
from harness.device.memory.footprint import Footprint
from harness.device.memory.places import Lanes, Masked, Tiles
from harness.device.memory.races import Access, AccessKind, AccessLog, Ordering
from harness.device.numbers import Array
from harness.device.triton.values import Affine, Pointer

_MOST_SAVED_BYTES = 256 * 2**20

Report = Callable[[FaultKind, str, str, tuple[Site | None, ...]], None]
Update = Callable[..., tuple[Array, bool]]
"""`update(memory, offsets, *operands)` gives the old values, and whether it changed anything."""


@dataclass(frozen=True)
class Instruction:
    """What is fixed about an access."""

    site: Site | None
    stored: np.dtype[Any]
    held: np.dtype[Any]
    """The dtypes in memory and in registers."""
    shape: tuple[int, ...]
    ordering: Ordering = Ordering.NONE


class Memory:
    def __init__(self, report: Report, describe: Callable[[int], str], log: AccessLog | None) -> None:
        self.footprint: Footprint | None = None
        """Set if the distinct bytes are to be counted."""
        self.on_write: Callable[[Allocation, Instruction, Array, Tiles | Lanes], None] | None = None
        self.version = 0
        """Grows whenever memory may have changed."""
        self.undefined_lanes: Site | None = None
        self.has_undefined_lanes = False
        """Whether a load without `other` has masked any lane off."""
        self.poisons_undefined_lanes = False
        self.chosen_lanes: float | None = None
        """As `Monitor.undefined_lanes`."""
        self.saved: dict[Allocation, Array] | None = None
        """If a dictionary, each written allocation's bytes as they were before the launch."""
        self._report = report
        self._describe = describe
        self._log = log
        self._by_address: dict[int, Allocation] = {}
        self._table: tuple[Array, list[Allocation]] | None = None
        self._poison_read: tuple[Site | None, str] | None = None

    def allocation(
        self, name: str, storage: torch.UntypedStorage, tensor: torch.Tensor | None = None
    ) -> Allocation:
        """Arguments that share a storage share an allocation, so that their accesses are seen to meet."""
        address = storage.data_ptr()
        known = self._by_address.get(address)
        if known is None or known.nbytes < storage.nbytes():
            known = self._by_address[address] = Allocation(name, storage, tensor)
        return known

    def touched(self) -> Iterator[TouchedRange]:
        """Without a footprint, only the allocations are known."""
        if self.footprint:
            yield from self.footprint.touched()
            return
        for each in self._by_address.values():
            if each.nbytes and (each.is_read or each.is_written):
                yield TouchedRange(each.address, each.nbytes, Shape.SOMEWHERE, each.is_written)

    def load(
        self, op: Instruction, programs: Array, pointer: Pointer, mask: Array | None, other: Any
    ) -> Array:
        mask = _unless_full(mask)
        if mask is not None and other is None:
            other = self._undefined(op, mask)
        if pointer.allocation is None:
            values = self._load_by_address(op, programs, pointer, mask)
        else:
            values = self._load_from(pointer.allocation, op, programs, pointer.offsets, mask)
        return values if mask is None else np.where(mask, values, other)

    def _load_from(
        self, source: Allocation, op: Instruction, programs: Array, offsets: Any, mask: Array | None
    ) -> Array:
        """The masked lanes of the result hold anything."""
        source.is_read = True
        memory = source.elements(op.stored)
        tiles = _tiles(offsets, len(memory))
        place: Tiles | Masked
        stray = None
        if tiles is not None:
            raw = tiles.read(memory)
            place = tiles if mask is None else Masked(offsets, mask)
        else:
            offsets = np.asarray(offsets)
            mask, stray = self._checked(FaultKind.STRAY_READ, source, op, programs, offsets, mask)
            raw = memory.take(offsets, mode="clip") if len(memory) else np.zeros(offsets.shape, op.stored)
            place = Masked(offsets, mask)
        if self.footprint:
            self.footprint.load(source, place, op.stored.itemsize, len(programs))
        if self._log:
            kind = AccessKind.READ if op.ordering is Ordering.NONE else AccessKind.POLL
            self._log.add(source, Access(kind, op.ordering, op.site, programs, place, op.stored.itemsize))
        if source.may_hold_poison and self._poison_read is None:
            found = allocations.holds_poison(raw)
            if (found if mask is None else found & mask).any():
                self._poison_read = (op.site, source.name)
        values = numbers.from_memory(raw, op.held)
        # A GPU would read garbage there, so it must not look like a masked zero.
        return values if stray is None else np.where(stray, self._chosen_or(_garbage(op.held), op), values)

    def _load_by_address(
        self, op: Instruction, programs: Array, pointer: Pointer, mask: Array | None
    ) -> Array:
        values = np.full(1, _garbage(op.held))
        for source, offsets, lanes in self._resolved(FaultKind.STRAY_READ, op, programs, pointer, mask):
            values = np.where(lanes, self._load_from(source, op, programs, offsets, lanes), values)
        return values.reshape(1, *(1,) * len(op.shape)) if values.size == 1 else values

    def _chosen_or(self, usual: Any, op: Instruction) -> Any:
        return usual if self.chosen_lanes is None or op.held.kind != "f" else op.held.type(self.chosen_lanes)

    def _undefined(self, op: Instruction, mask: Array) -> Array:
        """A GPU happens to give zeros. A second run with poison shows whether a kernel counts on that."""
        if not self.has_undefined_lanes:
            self.has_undefined_lanes = True
            self.undefined_lanes = op.site
        if not self.poisons_undefined_lanes:
            return np.full(1, self._chosen_or(0, op), op.held)
        if op.held.kind != "f":
            return np.ones(1, op.held)  # A large integer could be a loop's bound.
        # A maximum skips NaN, and a product with zero hides what is only large. So lanes take turns.
        turn = np.cumsum(~mask).reshape(mask.shape) % 2
        return np.where(turn, np.nan, 448).astype(op.held)

    def store(
        self, op: Instruction, programs: Array, pointer: Pointer, values: Any, mask: Array | None
    ) -> None:
        mask = _unless_full(mask)
        self.version += 1
        values = np.asarray(values)
        if self._poison_read:
            self._check_for_poison(op, values, mask)
        values = numbers.to_memory(values, op.stored)
        shape = (len(programs), *op.shape)
        for target, offsets, lanes in self._targets(op, programs, pointer, mask):
            memory = target.elements(op.stored)
            tiles = _tiles(offsets, len(memory)) if lanes is None else None
            place: Tiles | Lanes
            if tiles is not None and tiles.sizes == op.shape and len(tiles.starts) == len(programs):
                place = tiles
                written = values
            else:
                offsets = np.asarray(offsets)
                lanes, _ = self._checked(FaultKind.STRAY_WRITE, target, op, programs, offsets, lanes)
                place = Lanes.of(offsets, lanes, shape)
                written = _active(values, lanes, shape)
            self._save(target)
            place.write(memory, written)
            if self.on_write:
                self.on_write(target, op, programs, place)
            if self.footprint:
                self.footprint.store(target, place, op.stored.itemsize)
            if self._log:
                access = Access(
                    AccessKind.WRITE, Ordering.NONE, op.site, programs, place, op.stored.itemsize, written
                )
                self._log.add(target, access)

    def atomic(
        self,
        op: Instruction,
        programs: Array,
        pointer: Pointer,
        operands: list[Any],
        mask: Array | None,
        update: Update,
    ) -> Array:
        """The lanes take turns in the order of their programs."""
        mask = _unless_full(mask)
        shape = (len(programs), *op.shape)
        result = np.zeros(shape, op.held)
        for target, offsets, lanes in self._targets(op, programs, pointer, mask):
            offsets = np.asarray(offsets)
            lanes, _ = self._checked(FaultKind.STRAY_WRITE, target, op, programs, offsets, lanes)
            place = Lanes.of(offsets, lanes, shape)
            memory = target.elements(op.stored)
            if target.may_hold_poison and allocations.holds_poison(place.read(memory)).any():
                self._report(
                    FaultKind.UNINITIALISED,
                    f"in `{target.name}`",
                    "an atomic reads memory that nothing has written",
                    (op.site,),
                )
            self._save(target)
            old, changed = update(
                memory, place.offsets, *(_active(np.asarray(each), lanes, shape) for each in operands)
            )
            self.version += changed
            if self.on_write:
                self.on_write(target, op, programs, place)
            if self.footprint:
                self.footprint.atomic(target, place, op.stored.itemsize)
            if lanes is None:
                result = old.reshape(shape)
            else:
                result[np.broadcast_to(lanes, shape)] = old
            if self._log:
                self._log.add(
                    target,
                    Access(AccessKind.ATOMIC, op.ordering, op.site, programs, place, op.stored.itemsize),
                )
        return result

    def _targets(
        self, op: Instruction, programs: Array, pointer: Pointer, mask: Array | None
    ) -> list[tuple[Allocation, Any, Array | None]]:
        if pointer.allocation is None:
            return list(self._resolved(FaultKind.STRAY_WRITE, op, programs, pointer, mask))
        return [(pointer.allocation, pointer.offsets, mask)]

    def _checked(
        self,
        kind: FaultKind,
        allocation: Allocation,
        op: Instruction,
        programs: Array,
        offsets: Array,
        mask: Array | None,
    ) -> tuple[Array | None, Array | None]:
        """The mask without the lanes that stray, and those lanes if there are any."""
        count = allocation.nbytes // op.stored.itemsize
        stray = offsets.view(np.uint64) >= count  # Unsigned, so an offset below 0 is a huge one.
        if mask is not None:
            stray = stray & mask
        if not stray.any():
            return mask, None
        first = np.unravel_index(np.argmax(stray), stray.shape)
        offset = np.broadcast_to(offsets, stray.shape)[first]
        detail = f"{self._describe(int(programs[first[0]]))} touches element {offset} of a storage of {count}"
        detail += allocation.in_own_indices(int(offset), op.stored.itemsize)
        self._report(kind, f"outside `{allocation.name}`", detail, (op.site,))
        return ~stray if mask is None else mask & ~stray, stray

    def _resolved(
        self, kind: FaultKind, op: Instruction, programs: Array, pointer: Pointer, mask: Array | None
    ) -> Iterator[tuple[Allocation, Array, Array]]:
        """For a pointer without an origin: each allocation that it reaches, with offsets and lanes."""
        if self._table is None:
            for storage in allocations.exposed_storages():
                self.allocation("a tensor passed by address", storage)
            known = sorted(self._by_address.values(), key=lambda each: each.address)
            self._table = (np.array([(each.address, each.address + each.nbytes) for each in known]), known)
        bounds, known = self._table
        itemsize = op.stored.itemsize
        offsets = np.asarray(pointer.offsets)
        index = np.searchsorted(bounds[:, 0], offsets * itemsize, side="right") - 1
        inside = (index >= 0) & (offsets * itemsize < bounds[index, 1])
        active = np.ones(1, bool) if mask is None else mask
        if (active & ~inside).any():
            self._report(
                kind,
                "outside every tensor",
                "an address that was an integer is in no live tensor",
                (op.site,),
            )
        reached = active & inside
        for number in np.unique(np.broadcast_to(index, reached.shape)[reached]):
            yield known[number], offsets - known[number].address // itemsize, reached & (index == number)

    def _save(self, target: Allocation) -> None:
        target.is_written = True
        if self.saved is None or target in self.saved:
            return
        if sum(each.nbytes for each in (*self.saved, target)) > _MOST_SAVED_BYTES:
            self.saved = None
        else:
            self.saved[target] = target.elements(np.dtype(np.uint8)).copy()

    def _check_for_poison(self, op: Instruction, values: Array, mask: Array | None) -> None:
        assert self._poison_read
        if values.dtype.kind == "f" and (np.isnan(values) if mask is None else np.isnan(values) & mask).any():
            site, name = self._poison_read
            detail = "it loads elements that nothing has written, and they reach a store"
            self._report(FaultKind.UNINITIALISED, f"in `{name}`", detail, (site, op.site))
            self._poison_read = None


def _unless_full(mask: Array | None) -> Array | None:
    """None if no lane is masked off. Counting is several times quicker than `all` on a small mask."""
    return None if mask is None or np.count_nonzero(mask) == mask.size else mask


def _tiles(offsets: Any, count: int) -> Tiles | None:
    """None unless every lane, masked or not, is in bounds."""
    if (
        type(offsets) is Affine
        and offsets.low >= 0
        and offsets.high < count
        and min(offsets.strides, default=0) >= 0
    ):
        return Tiles(offsets.base, offsets.strides, offsets.sizes)
    return None


def _active(values: Array, mask: Array | None, shape: tuple[int, ...]) -> Array:
    full = values if values.shape == shape else np.broadcast_to(values, shape)
    return full.reshape(-1) if mask is None else full[np.broadcast_to(mask, shape)]


def _garbage(dtype: np.dtype[Any]) -> Any:
    return dtype.type(np.nan if dtype.kind == "f" else 0x7B)
