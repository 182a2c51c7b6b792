"""What the translation of a PTX instruction works with: its operands, and a way to emit operations."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import IntEnum, IntFlag
from typing import NamedTuple

from harness.device.faults import Line
from harness.device.ptx.syntax import Unreadable, bits_of, number

LANES = range(32)
ALL_LANES = 2**32 - 1
SPACE_SHIFT = 56
SHARED_SHIFT = 20
"""As in executor/program.h."""
SPECIAL_REGISTERS = (
    *(f"%{name}.{axis}" for name in ("tid", "ctaid", "ntid", "nctaid") for axis in "xyz"),
    *("%warpid", "activemask", "%dynamic_smem_size", "%clock", "%clock64", "%globaltimer"),
)
_BY_LANE: dict[str, Callable[[int], int]] = {
    "%laneid": lambda lane: lane,
    "%lanemask_eq": lambda lane: 1 << lane,
    "%lanemask_lt": lambda lane: (1 << lane) - 1,
    "%lanemask_le": lambda lane: (2 << lane) - 1,
    "%lanemask_gt": lambda lane: ALL_LANES - ((2 << lane) - 1),
    "%lanemask_ge": lambda lane: ALL_LANES - ((1 << lane) - 1),
    "WARP_SZ": lambda _: len(LANES),
}
_TYPE = re.compile(r"pred|(?:(?:[usbf]|bf|tf)\d+|e\dm\d)(?:x2)?")

Slot = int
"""A register's number, or the complement of a constant's."""


class Flag(IntFlag):
    """The two lowest bits are the rounding."""

    FLUSHES = 4
    NEGATED_GUARD = 8
    RELEASES = 32
    VOLATILE = 64
    ALIGNED = 128
    SATURATES = 256


class Space(IntEnum):
    """Constant memory is global here."""

    GLOBAL = 0
    SHARED = 1
    LOCAL = 2
    PARAMETERS = 3

    @property
    def window(self) -> int:
        """Where its generic addresses start."""
        return self << SPACE_SHIFT


class Address(NamedTuple):
    """Of a variable."""

    space: Space
    offset: int


@dataclass(slots=True)
class Operation:
    """One step of the executor."""

    name: str
    results: tuple[Slot, ...]
    sources: tuple[Slot, ...]
    guard: Slot | None
    lines: tuple[Line, ...]
    opcode: str
    """Of the instruction that it is part of."""
    type: int = 64
    result_type: int = 64
    flags: int = 0
    variant: int = 0
    space: int = 0
    immediate: int = 0
    note: str = ""
    """Why a `stop` stops."""


class Opcode:
    """Its modifiers are taken off one by one. Any that is left over has not been understood."""

    def __init__(self, text: str) -> None:
        self.name, *modifiers = text.split(".")
        self.types = [each for each in modifiers if _TYPE.fullmatch(each)]
        self.modifiers = [each for each in modifiers if not _TYPE.fullmatch(each)]

    @property
    def type(self) -> str:
        return self.types[-1]

    def take(self, *names: str) -> str:
        """The first modifier that is one of these, or an empty string."""
        found = next((each for each in self.modifiers if each in names), "")
        if found:
            self.modifiers.remove(found)
        return found

    def take_matching(self, pattern: str) -> list[str]:
        return [self.take(each) for each in list(self.modifiers) if re.fullmatch(pattern, each)]

    def take_rounding(self) -> int:
        modes = ("rn", "rz", "rm", "rp")
        return modes.index(self.take(*modes, *(f"{each}i" for each in modes))[:2] or "rn")


def integer_type(kind: str) -> int:
    """As the executor has it. Floats count as their bits."""
    bits = bits_of(kind)
    if bits > 64:
        raise Unreadable(f"the type .{kind}")
    return -bits if kind[0] == "s" else bits


@dataclass
class Builder:
    look_up: Callable[[str], Slot | Address]
    """A register or a variable, by its name in the scope at hand."""
    operations: list[Operation] = field(default_factory=list)
    constants: dict[tuple[int, ...], Slot] = field(default_factory=dict)
    registers: int = 0
    widths: dict[Slot, int] = field(default_factory=dict)
    """The bits of each register that the kernel declares."""
    _temporaries: list[Slot] = field(default_factory=list)
    _taken: int = 0
    _guard: Slot | None = None
    _flags: int = 0
    _lines: tuple[Line, ...] = ()
    _opcode: str = ""
    _carry: Slot | None = None

    def begin(self, opcode: str, guard: str, lines: tuple[Line, ...]) -> None:
        """Starts on an instruction. Every operation that follows has its guard."""
        self._taken = 0
        self._guard = None
        self._guard = self.target(guard.lstrip("! ")) if guard else None
        self._flags = Flag.NEGATED_GUARD if guard.startswith("!") else 0
        self._lines = lines
        self._opcode = opcode

    def new_register(self) -> Slot:
        self.registers += 1
        return self.registers - 1

    def temporary(self) -> Slot:
        """It lasts until the next instruction."""
        if self._taken == len(self._temporaries):
            self._temporaries.append(self.new_register())
        self._taken += 1
        return self._temporaries[self._taken - 1]

    @property
    def carry(self) -> Slot:
        if self._carry is None:
            self._carry = self.new_register()
        return self._carry

    def constant(self, value: int) -> Slot:
        return self.constants.setdefault((value % 2**64,), ~len(self.constants))

    def by_lane(self, values: Iterable[int]) -> Slot:
        return self.constants.setdefault(tuple(values), ~len(self.constants))

    def target(self, operand: str) -> Slot:
        found = self.temporary() if operand == "_" else self.look_up(operand.strip())
        if isinstance(found, Address):
            raise Unreadable(f"{operand[:40]} as a register")
        return found

    def is_predicate(self, operand: str) -> bool:
        return number(operand, "b64") is None and self.widths.get(self.target(operand.lstrip("!"))) == 1

    def read(self, operand: str, kind: str = "b64") -> Slot:
        """A register, a number, or the address of a variable."""
        literal = number(operand, kind)
        if literal is not None:
            return self.constant(literal)
        if operand.startswith("!"):
            return self.compute("xor", "pred", self.read(operand[1:].strip()), self.constant(1))
        if operand in _BY_LANE:
            return self.by_lane(map(_BY_LANE[operand], LANES))
        if operand in SPECIAL_REGISTERS:
            found = self.temporary()
            self.emit("special", (found,), (), variant=SPECIAL_REGISTERS.index(operand))
            return found
        base, offset = self._base_and_offset(operand)
        return self.compute("add", "u64", base, self.constant(offset)) if offset else base

    def address(self, operand: str) -> tuple[Slot, int]:
        """The base and the offset of `[a+4]`."""
        if not operand.startswith("["):
            raise Unreadable(f"the address {operand[:40]}")
        return self._base_and_offset(operand.strip("[] "))

    def _base_and_offset(self, text: str) -> tuple[Slot, int]:
        name, _, rest = map(str.strip, text.partition("+"))
        offset = ((number(rest, "s64") or 0) + 2**63) % 2**64 - 2**63
        literal = number(name, "u64")
        if literal is not None:
            return self.constant(literal), offset
        found = self.look_up(name)
        if not isinstance(found, Address):
            return found, offset
        # A shared address has to fit in 32 bits.
        window = 0 if found.space is Space.SHARED else found.space.window
        return self.constant(window + found.offset + offset), 0

    def emit(
        self, name: str, results: Iterable[Slot], sources: Iterable[Slot], flags: int = 0, **fields: int
    ) -> Operation:
        made = Operation(name, tuple(results), tuple(sources), self._guard, self._lines, self._opcode)
        made.flags = flags | self._flags
        for key, value in fields.items():
            setattr(made, key, value)
        self.operations.append(made)
        return made

    def compute(
        self,
        name: str,
        kind: str,
        *sources: Slot,
        to: Slot | None = None,
        result: str = "",
        flags: int = 0,
        variant: int = 0,
    ) -> Slot:
        """`kind` is the type of the sources, and also of the result unless that has its own."""
        if not 0 < len(sources) <= 4:
            raise Unreadable("the number of its operands")
        to = self.temporary() if to is None else to
        types = {"type": integer_type(kind), "result_type": integer_type(result or kind)}
        self.emit(name, (to,), sources, flags, variant=variant, **types)
        return to

    def finish(self, target: str, value: Slot, kind: str = "b64") -> None:
        """Gives an instruction its result, by redirecting the last operation where that is safe."""
        last = self.operations[-1] if self.operations else None
        if last and last.results == (value,) and value in self._temporaries[: self._taken]:
            last.results = (self.target(target),)
        else:
            self.compute("move", kind, value, to=self.target(target))

    def parts(self, value: Slot, bits: int, count: int) -> list[Slot]:
        """Its fields of this width, from the lowest. Each may have other bits above it."""
        shifts = (self.constant(index * bits) for index in range(1, count))
        return [value, *(self.compute("shr", "u64", value, shift) for shift in shifts)]

    def packed(self, parts: list[Slot], bits: int) -> Slot:
        value = parts[-1]
        for part in reversed(parts[:-1]):
            value = self.compute("pack", f"u{bits}", part, value, result="u64")
        return value

    def stop(self, note: str, argument: Slot | None = None) -> None:
        self.emit("stop", (), (self.constant(0) if argument is None else argument,)).note = note
