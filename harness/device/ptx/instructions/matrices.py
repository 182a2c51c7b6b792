"""Tensor-core instructions: `mma`, `wmma`, and the loads and stores of their fragments.

A fragment is a matrix spread over a warp in tiles of eight rows. Four neighbouring lanes share a row of each
tile, and each holds one register of it. Products are summed exactly and rounded once.
"""

import functools
import re
from dataclasses import dataclass

from harness.device.ptx.builder import ALL_LANES, LANES, Builder, Opcode, Slot
from harness.device.ptx.instructions.accesses import emit_load, emit_store, take_space
from harness.device.ptx.instructions.floats import narrowed, widened
from harness.device.ptx.instructions.integers import clamped
from harness.device.ptx.instructions.registry import is_float, translates
from harness.device.ptx.instructions.warps import sync_warp, value_of_lane
from harness.device.ptx.syntax import bits_of, parts_of

_TOWARD_ZERO = 1
_MOST_ELEMENTS = 2048
"""Of the three matrices together, as in executor/collectives.h."""


@dataclass(frozen=True)
class _Fragment:
    role: str
    """a, b or c."""
    rows: int
    columns: int
    kind: str

    @property
    def per_register(self) -> int:
        return max(32 // bits_of(self.kind), 1)

    @functools.cached_property
    def places(self) -> list[list[tuple[int, int]]]:
        """For each element that a lane holds, in order: every lane's row and column."""
        if (self.role, self.rows, self.columns) == ("c", 8, 32):  # The card computes its transpose.
            return [[(y, x) for x, y in lanes] for lanes in _Fragment("c", 32, 8, self.kind).places]
        run = 2 if self.role == "c" else self.per_register
        across, along = (self.columns, self.rows) if self.role == "b" else (self.rows, self.columns)
        tiles = [(first, second) for second in range(along // (4 * run)) for first in range(across // 8)]
        if len(tiles) * 32 * run != self.rows * self.columns or bits_of(self.kind) == 1:
            raise ValueError("a layout of another kind")
        found = [
            [(8 * first + lane // 4, (4 * second + lane % 4) * run + index) for lane in LANES]
            for first, second in (sorted(tiles) if self.role == "b" else tiles)
            for index in range(run)
        ]
        return [[(y, x) for x, y in lanes] for lanes in found] if self.role == "b" else found

    def elements(self, b: Builder, operand: str) -> list[Slot]:
        """`wmma` repeats some fragments to fill its registers, and the repeats are left out."""
        registers = [b.read(each, self.kind) for each in parts_of(operand)]
        needed = len(self.places) // self.per_register
        if len(registers) < needed:
            raise ValueError("too few registers")
        return [
            part
            for each in registers[:needed]
            for part in b.parts(each, bits_of(self.kind), self.per_register)
        ]

    def assign(self, b: Builder, operand: str, elements: list[Slot]) -> None:
        step = self.per_register
        registers = [
            b.packed(elements[at : at + step], bits_of(self.kind)) for at in range(0, len(elements), step)
        ]
        for index, target in enumerate(parts_of(operand)):
            b.compute("move", "b64", registers[index % len(registers)], to=b.target(target))


def _take_shape(opcode: Opcode) -> tuple[int, ...]:
    opcode.take_matching("sync|aligned")
    (shape,) = opcode.take_matching(r"m\d\d?n\d\d?(k\d\d?)?")
    return tuple(map(int, re.findall(r"\d+", shape)))


def _fragment(role: str, shape: tuple[int, ...], kind: str) -> _Fragment:
    m, n, k = shape
    return _Fragment(role, *{"a": (m, k), "b": (k, n), "c": (m, n)}[role], kind)


def _multiply(b: Builder, opcode: Opcode, types: list[str], target: str, *operands: str) -> None:
    shape = m, n, k = _take_shape(opcode)
    result, *kinds = types
    sources = []
    start = 0
    for role, kind, operand in zip("abc", kinds, operands, strict=True):
        fragment = _fragment(role, shape, kind)
        for lanes, value in zip(fragment.places, fragment.elements(b, operand), strict=True):
            sources.append(b.by_lane(start + row * fragment.columns + column for row, column in lanes))
            sources.append(
                widened(b, value, kind) if is_float(kind) else b.compute("from_integer.f64", kind, value)
            )
        start += fragment.rows * fragment.columns
    if start > _MOST_ELEMENTS:
        raise ValueError("too large")
    sums = [b.temporary() for _ in range(m * n // 32)]
    b.emit("multiply_matrices", sums, [*sources, b.constant(ALL_LANES)], variant=m << 16 | n << 8 | k)
    opcode.take("rn")
    if is_float(result):
        sums = [narrowed(b, each, result, flags=_TOWARD_ZERO * (result == "f32")) for each in sums]
    else:
        sums = [b.compute("to_integer.f64", "f64", each, result="s64") for each in sums]
        sums = [clamped(b, each, "s64", result) for each in sums] if opcode.take("satfinite") else sums
    _fragment("c", shape, result).assign(b, target, sums)


@translates("mma")
def multiply(b: Builder, opcode: Opcode, *operands: str) -> None:
    if (opcode.take("row", "col"), opcode.take("row", "col")) != ("row", "col"):
        raise ValueError("a layout of another kind")
    _multiply(b, opcode, opcode.types, *operands)


@translates("wmma")
def whole_matrices(b: Builder, opcode: Opcode, *operands: str) -> None:
    step = opcode.take("load", "store", "mma")
    by_rows = opcode.take_matching("row|col") == ["row"]
    if step == "mma":  # A fragment is the same here whichever way it lay in memory.
        types = opcode.types if len(opcode.types) == 4 else [opcode.types[0], "f16", "f16", opcode.types[1]]
        _multiply(b, opcode, types, *operands)
        return
    role = opcode.take("a", "b", "c", "d").replace("d", "c")
    fragment = _fragment(role, _take_shape(opcode), opcode.type)
    space = take_space(opcode)
    registers, address = operands[:2] if step == "load" else operands[1::-1]
    usual = fragment.columns if by_rows else fragment.rows
    stride = b.read(operands[2]) if operands[2:] else b.constant(usual)
    base, offset = b.address(address)
    width = bits_of(fragment.kind) // 8
    row_bytes = b.compute("mul", "u32", stride, b.constant(width), result="u64")
    b.emit("check_alignment", [], [base], space=space, variant=min(2 * width, 4), immediate=offset)
    elements = (
        fragment.elements(b, registers) if step == "store" else [b.temporary() for _ in fragment.places]
    )
    sync_warp(b)
    for lanes, element in zip(fragment.places, elements, strict=True):
        outer, inner = zip(*(place if by_rows else place[::-1] for place in lanes), strict=True)
        start = b.compute("add", "u64", base, b.by_lane(each * width for each in inner))
        at = b.compute("mad", "u64", row_bytes, b.by_lane(outer), start)
        (emit_load if step == "load" else emit_store)(b, f"b{8 * width}", [element], at, offset, space)
    sync_warp(b)
    if step == "load":
        fragment.assign(b, registers, elements)


@translates("ldmatrix", "stmatrix")
def move_matrices(b: Builder, opcode: Opcode, first: str, second: str) -> None:
    """Each of eight lanes gives the address of one row of a matrix of 8 by 8."""
    loads = opcode.name == "ldmatrix"
    registers, address = (first, second) if loads else (second, first)
    is_transposed = opcode.take("trans")
    if _take_shape(opcode) != (8, 8) or int(opcode.take("x1", "x2", "x4")[1:]) != len(parts_of(registers)):
        raise ValueError("another shape")
    space = take_space(opcode)
    base, offset = b.address(address)
    own = b.temporary()
    b.compute("move", "b64", base, to=own)  # A result may overwrite it.
    for matrix, register in enumerate(parts_of(registers)):
        cells = [[(lane // 4, lane % 4 * 2) for lane in LANES]]
        if is_transposed:
            cells = [[(column + half, row) for row, column in cells[0]] for half in range(2)]
        kind = f"b{32 // len(cells)}"
        values = [b.temporary() for _ in cells] if loads else b.parts(b.read(register), 16, len(cells))
        for lanes, value in zip(cells, values, strict=True):
            start = value_of_lane(b, own, b.by_lane(8 * matrix + row for row, _ in lanes))
            b.emit("check_alignment", [], [start], space=space, variant=16, immediate=offset)
            at = b.compute("add", "u64", start, b.by_lane(2 * column for _, column in lanes))
            (emit_load if loads else emit_store)(b, kind, [value], at, offset, space)
        if loads:
            b.finish(register, b.packed(values, 16))
    sync_warp(b)


@translates("movmatrix")
def transpose(b: Builder, opcode: Opcode, target: str, source: str) -> None:
    if _take_shape(opcode) != (8, 8) or not opcode.take("trans"):
        raise ValueError("another shape")
    halves = []
    for half in range(2):
        pair = value_of_lane(
            b, b.read(source), b.by_lane(4 * (lane % 4 * 2 + half) + lane // 8 for lane in LANES)
        )
        halves.append(b.compute("shr", "u32", pair, b.by_lane(lane // 4 % 2 * 16 for lane in LANES)))
    b.finish(target, b.packed(halves, 16))
