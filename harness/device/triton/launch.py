"""One launch: the checks that a GPU's driver makes, the arguments as values, and the run itself."""

import math
import operator
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from harness.device import numbers
from harness.device.backend import graphs
from harness.device.backend.library import Touched
from harness.device.cards import Card
from harness.device.faults import CannotExecute, DeviceFault, FaultKind, KernelError, Line, Traffic
from harness.device.memory import allocations
from harness.device.memory.footprint import Footprint
from harness.device.memory.races import AccessLog, Race
from harness.device.triton import scheduler, writes
from harness.device.triton.ir import Site
from harness.device.triton.memory import Memory
from harness.device.triton.program import Block
from harness.device.triton.values import Descriptor, Pointer

if TYPE_CHECKING:
    from harness.device.triton.kernel import Kernel

_GRID_LIMITS = (2**31 - 1, 65535, 65535)
_WORK_OF_A_STEP = 8000
_WORK_OF_A_POLL = 20_000
"""Programs take their turns at a lock one by one."""
_BYTE = np.dtype(np.uint8)


def checked_grid(grid: Sequence[Any]) -> tuple[int, ...]:
    """Raises as Triton's launcher and CUDA do."""
    sizes = tuple(map(operator.index, grid))
    if any(abs(size) >= 2**31 for size in sizes):
        raise OverflowError("signed integer is greater than maximum")
    if math.prod(sizes) > 0 and any(
        not 0 < size <= limit for size, limit in zip(sizes, _GRID_LIMITS, strict=True)
    ):
        raise RuntimeError(
            f"Triton Error [CUDA]: invalid argument: the grid {sizes} is past the limits {_GRID_LIMITS}"
        )
    return sizes


class Launch:
    """What the operations of a running kernel can ask about, and report to."""

    def __init__(self, kernel: "Kernel", grid: tuple[int, ...], card: Card, is_probe: bool = False) -> None:
        self.kernel = kernel
        self.grid = grid
        self.card = card
        self.is_probe = is_probe
        """Whether this is the second run, with poison in masked lanes. It reports and prints nothing."""
        self.programs = max(math.prod(grid), 0)
        self.faults: dict[tuple[FaultKind, str], DeviceFault] = {}
        self.runs_corners_only = kernel.device.monitor.runs_corners_only
        self._blocks: set[Block] = set()
        self._arithmetic = 0
        self.touched: list[Touched] = []
        """Once it has run."""
        self.stopped_programs: dict[Site | None, int] = {}
        """For each `breakpoint()`, the program that it stops."""
        self.is_in_debugger = False
        self.log = AccessLog() if self.programs > 1 and not (is_probe or self.runs_corners_only) else None
        self.memory = Memory(self.report, self.describe, self.log)

    def enter(self, block: Block, programs: int) -> None:
        self._blocks.add(block)
        self._arithmetic += programs * block.arithmetic
        monitor = self.kernel.device.monitor
        monitor.work_left -= len(block.steps) * (
            programs * self.kernel.program.largest_tile + _WORK_OF_A_STEP
        )
        if block.loop and block.loop.polls:
            monitor.work_left -= programs * _WORK_OF_A_POLL
        if monitor.work_left < 0:
            raise CannotExecute("a call this large in good time")

    def coordinates(self, program: int) -> tuple[int, int, int]:
        x, y, _ = self.grid
        return program % x, program // x % y, program // (x * y)

    def describe(self, program: int) -> str:
        return f"program {self.coordinates(program)}"

    def report(self, kind: FaultKind, what: str, detail: str, sites: tuple[Site | None, ...]) -> None:
        if (kind, what) not in self.faults:
            self.faults[kind, what] = DeviceFault(kind, self.kernel.name, what, detail, self.lines(sites))

    def lines(self, sites: Sequence[Site | None]) -> tuple[Line, ...]:
        return tuple(self.kernel.sources.line(site) for site in sites if site)

    def error(self, message: str, site: Site | None) -> KernelError:
        where = "".join(f", line {line.number}" for line in self.lines([site]))
        return KernelError(f"{message} (in {self.kernel.name}{where})")

    def bind(self, arguments: Sequence[Any]) -> list[Any]:
        """The values for `run`. Raises as Triton's launcher does for an argument that it cannot take."""
        expected = len(self.kernel.src.signature)
        if len(arguments) != expected:
            raise TypeError(f"{self.kernel.name} takes exactly {expected} arguments ({len(arguments)} given)")
        return list(self._values(arguments))

    def run(self, values: list[Any]) -> Traffic:
        memory = self.memory
        memory.chosen_lanes = self.kernel.device.monitor.undefined_lanes
        monitor = self.kernel.device.monitor
        if monitor.counts_bytes or (graphs.has_side_streams() and not self.runs_corners_only):
            memory.footprint = Footprint()
        if monitor.traces_writes:
            memory.on_write = writes.Writer(self.kernel.name, self.grid, self.lines).note
        if self.kernel.program.has_undefined_lanes and not self.runs_corners_only:
            memory.saved = {}
        try:
            with np.errstate(all="ignore"):
                program = self.kernel.leaping_program() if self.runs_corners_only else self.kernel.program
                scheduler.run_grid(program, self, values)
                if self.log:
                    self.log.check()
                    for race in self.log.races:
                        self._report_race(race)
                if memory.has_undefined_lanes and memory.saved and not self.faults:
                    self._probe_undefined_lanes(values)
        finally:
            del self.memory  # It refers back to this object, and a cycle would keep the tensors alive.
        self.touched = list(memory.touched())
        moved = memory.footprint.totals() if memory.footprint and monitor.counts_bytes else []
        return Traffic(moved, frozenset().union(*(block.sites for block in self._blocks)), self._arithmetic)

    def _report_race(self, race: Race) -> None:
        earlier = race.earlier
        later = race.later
        detail = (
            f"{self.describe(earlier.program)} {earlier.kind.value} element {race.element}, and "
            f"{self.describe(later.program)} {later.kind.value} it, with nothing to order them"
        )
        tensor = race.allocation.tensor
        if own := tensor is not None and race.allocation.in_own_indices(race.element, tensor.itemsize):
            detail += f". It is {own.removeprefix(', which is ')}"
        self.report(FaultKind.RACE, f"on `{race.allocation.name}`", detail, (earlier.site, later.site))

    def _probe_undefined_lanes(self, values: list[Any]) -> None:
        """Runs the launch again from the same memory, with poison where a masked load has no `other`."""
        assert self.memory.saved
        results = {target: target.elements(_BYTE).copy() for target in self.memory.saved}
        for target, before in self.memory.saved.items():
            target.elements(_BYTE)[:] = before
        probe = Launch(self.kernel, self.grid, self.card, is_probe=True)
        probe.memory.poisons_undefined_lanes = True
        probe.memory.saved = {}
        try:
            scheduler.run_grid(self.kernel.program, probe, values)
            differs = any(
                not np.array_equal(target.elements(_BYTE), result) for target, result in results.items()
            )
        except KernelError:
            differs = True
        finally:
            for target, content in ((probe.memory.saved or {}) | results).items():
                target.elements(_BYTE)[:] = content
            del probe.memory
        if differs:
            detail = "its result depends on lanes that are masked off, which Triton leaves undefined"
            self.report(
                FaultKind.UNINITIALISED,
                "from a masked load without `other`",
                detail,
                (self.memory.undefined_lanes,),
            )

    def _values(self, arguments: Sequence[Any]) -> Iterator[Any]:
        """One for each argument of the kernel's function in the IR."""
        signature = self.kernel.src.signature
        self._is_all_on_host = self.kernel.device.monitor.takes_host_tensors and all(
            each.is_cpu for each in arguments if isinstance(each, torch.Tensor)
        )
        for (name, kind), argument in zip(signature.items(), arguments, strict=True):
            yield from self._flattened(name, kind, argument)

    def _flattened(self, name: str, kind: Any, argument: Any) -> Iterator[Any]:
        if kind == "constexpr":
            return
        if isinstance(kind, tuple):
            for index, (inner, item) in enumerate(zip(kind, argument, strict=True)):
                yield from self._flattened(f"{name}[{index}]", inner, item)
        elif kind.startswith("*"):
            yield self._pointer(name, argument)
        elif kind.startswith("tensordesc"):
            shape = tuple(np.array([size], np.int32) for size in argument.shape)
            strides = tuple(np.array([stride], np.int64) for stride in argument.strides)
            options = (argument.padding == "nan", getattr(argument, "round_f32_to_tf32", False))
            yield Descriptor(self._pointer(name, argument.base), shape, strides, *options)
            yield from (*shape, *strides)
        else:
            yield _scalar(kind, argument)

    def _pointer(self, name: str, argument: Any) -> Pointer:
        """As Triton's launcher does, it takes an address, or anything that has one."""
        if isinstance(argument, torch.Tensor):
            if allocations.is_on_host(argument) and argument.numel() and not self._is_all_on_host:
                raise _out_of_reach(name)
            allocation = self.memory.allocation(name, argument.untyped_storage(), argument)
            return Pointer(allocation, np.array([argument.storage_offset()]), argument.itemsize)
        if not isinstance(argument, int) and not hasattr(argument, "data_ptr"):
            raise TypeError("Pointer argument must be either uint64 or have data_ptr method")
        address = argument if isinstance(argument, int) else argument.data_ptr()
        itemsize = _itemsize(self.kernel.src.signature.get(name), argument)
        storage = allocations.storage_at(address) if address else torch.UntypedStorage()
        if storage is None or (
            storage.device.type == "cpu" and allocations.has_card() and not self._is_all_on_host
        ):
            raise _out_of_reach(name)
        allocation = self.memory.allocation(name, storage)
        return Pointer(allocation, np.array([(address - storage.data_ptr()) // itemsize]), itemsize)


def _out_of_reach(name: str) -> ValueError:
    return ValueError(f"Pointer argument (`{name}`) cannot be accessed from Triton (cpu tensor?)")


def _itemsize(kind: Any, argument: Any) -> int:
    """Of what a pointer points to. A bare address has only its type in the signature, such as `*fp16`."""
    if hasattr(argument, "dtype"):
        return argument.dtype.itemsize
    bits = re.search(r"\d+", kind)
    return max(int(bits[0]) // 8, 1) if bits else 1


def _scalar(kind: str, value: Any) -> numbers.Array:
    """`kind` is as in Triton's signatures: `i32`, `u1`, `fp32`, `bf16`."""
    if kind in ("i1", "u1"):
        return np.array([bool(value)])
    if kind[0] in "iu":
        wrapped = operator.index(value) & (2 ** int(kind[1:]) - 1)
        return np.array([wrapped], f"u{int(kind[1:]) // 8}").view(f"i{int(kind[1:]) // 8}")
    with np.errstate(all="ignore"):
        if kind == "bf16":  # Triton's launcher drops the low bits of a float32, and does not round.
            value = (np.float32(value).view(np.uint32) & np.uint32(0xFFFF0000)).view(np.float32)
        return numbers.rounder(kind.replace("fp", "f"))(np.array([float(value)]))
