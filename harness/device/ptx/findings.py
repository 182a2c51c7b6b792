"""Puts what the executor found into words."""

import ctypes
import struct
from dataclasses import dataclass

from harness.device.faults import CannotExecute, DeviceFault, FaultKind, KernelError, Line
from harness.device.ptx import ordering
from harness.device.ptx.binding import Problem, RawAccess, RawFinding
from harness.device.ptx.builder import SHARED_SHIFT, SPACE_SHIFT, Space
from harness.device.ptx.kernel import CudaKernel, demangled
from harness.device.ptx.lowering import ASSERTION, TRAP

Sizes = tuple[int, int, int]
_TOUCHES = ("reads", "writes", "has an atomic on", "has an atomic on")
_KINDS = {
    Problem.STRAY_READ: FaultKind.STRAY_READ,
    Problem.STRAY_WRITE: FaultKind.STRAY_WRITE,
    Problem.UNINITIALISED: FaultKind.UNINITIALISED,
    Problem.RACE: FaultKind.RACE,
    Problem.SKIPPED_BARRIER: FaultKind.DIVERGENT_BARRIER,
    Problem.DIVERGENT: FaultKind.DIVERGENT_BARRIER,
}


@dataclass(frozen=True)
class Wording:
    """For the findings of one launch."""

    kernel: CudaKernel
    grid: Sizes
    block: Sizes
    parameters: bytes

    def error(self, finding: RawFinding) -> Exception | None:
        """For a finding that ended the launch."""
        operation = self.kernel.lowered.operations[finding.party.instruction]
        thread = self._thread(finding.party)
        match Problem(finding.problem):
            case Problem.MISALIGNED:
                place = f"byte {finding.offset} of {self._memory(finding)}"
                text = f"misaligned address: `{operation.opcode}` at {place}"
            case Problem.NEVER_ENDS:
                text = f"the kernel never ends: {thread} waits for something that no other thread will do"
            case Problem.STOPPED if operation.note == ASSERTION:
                condition = ctypes.string_at(finding.offset).decode(errors="replace")[:200]
                text = f"device-side assert triggered: `{condition}` fails in {thread}"
            case Problem.STOPPED if operation.note == TRAP:
                text = f"unspecified launch failure: {thread} ran into a trap"
            case Problem.STOPPED | Problem.SHUFFLES_APART:
                what = (
                    operation.note or f"a `{operation.opcode}` that the lanes of a warp reach in two places"
                )
                return CannotExecute(
                    f"the CPU device cannot execute {what} ({self.place(finding)}); run on a GPU"
                )
            case _:
                return None
        return KernelError(f"CUDA error: {text} ({self.place(finding)})")

    def place(self, finding: RawFinding) -> str:
        line = self.kernel.line_of(finding.party.instruction)
        return f"in {self.kernel.name}" + (f", {line.file}:{line.number}" if line else "")

    def fault(self, finding: RawFinding) -> DeviceFault | None:
        problem = Problem(finding.problem)
        party, other = finding.party, finding.other
        thread = self._thread(party)
        memory = self._memory(finding)
        if problem is Problem.SKIPPED_BARRIER:
            if not self._lies_past(other.instruction, party.instruction):
                return None
            what = "a block barrier"
            detail = f"{self._thread(other)} went past it while the others were waiting there"
        elif problem is Problem.DIVERGENT:
            what = "a barrier or a warp operation"
            detail = f"{thread} waits there for {self._thread(other)}, which is waiting at another"
        elif problem is Problem.RACE:
            what = f"on {memory}"
            detail = (
                f"{self._thread(other)} {_TOUCHES[other.touch]} byte {finding.offset}, and "
                f"{thread} {_TOUCHES[party.touch]} it, with nothing to order them"
            )
        elif problem is Problem.UNINITIALISED:
            what = f"in {memory}"
            detail = f"{thread} stores, or takes as an address, a value from memory that nothing has written"
        elif finding.start:
            what = f"outside {memory}"
            detail = f"{thread} touches byte {finding.offset} of {finding.size}"
        else:
            what = "outside every tensor"
            detail = f"{thread} touches an address that is not the card's"
        places = (self.kernel.line_of(each.instruction) for each in (party, other) if each.instruction >= 0)
        lines = tuple(Line(self.kernel.sources.paths[each.file], each.number) for each in places if each)
        return DeviceFault(_KINDS[problem], self.kernel.name, what, detail, lines)

    def _lies_past(self, store: int, barrier: int) -> bool:
        """A thread that exits early, on a path of its own, does not count at a barrier."""
        operations = self.kernel.lowered.operations
        # The compiler gives no line to a store that it has merged from two paths.
        has_line = all(line.number for line in operations[store].lines[:1])
        return (
            has_line
            and ordering.reaches(operations, barrier, store)
            and not ordering.reaches(operations, store, barrier)
        )

    def _thread(self, party: RawAccess) -> str:
        return (
            f"thread {_coordinates(party.thread, self.block)} of block {_coordinates(party.block, self.grid)}"
        )

    def _memory(self, finding: RawFinding) -> str:
        space = Space(finding.start >> SPACE_SHIFT)
        if space is Space.SHARED:
            number = (finding.start - space.window >> SHARED_SHIFT) - 2
            if number < 0:
                return "the dynamic shared memory"
            return f"the shared `{demangled(self.kernel.lowered.shared[number].name).rpartition('::')[2]}`"
        if space is not Space.GLOBAL:
            return "its local arrays" if space is Space.LOCAL else "its arguments"
        for number, (offset, size) in enumerate(self.kernel.lowered.parameters, 1):
            words = struct.unpack_from(f"{size // 8}Q", self.parameters, offset)
            if any(0 <= word - finding.start <= finding.size for word in words):
                return f"the tensor of argument {number}"
        return "a tensor"


def _coordinates(number: int, sizes: Sizes) -> str:
    x, y, z = sizes
    return str(number if y == z == 1 else (number % x, number // x % y, number // (x * y)))
