"""Turns the statements of inline assembly into steps on named registers.

It knows arithmetic, bit operations, conversions and predicates. Branches, memory accesses and anything that
depends on a thread's number raise `UnknownAssembly`, as does any modifier that it does not know.
"""

from collections.abc import Callable, Iterable

import numpy as np

from harness.device.numbers import Array
from harness.device.triton.operations import assembly_floats, assembly_integers, assembly_types
from harness.device.triton.operations.assembly_text import (
    Operand,
    Semantics,
    Statement,
    UnknownAssembly,
    literal,
)
from harness.device.triton.operations.assembly_types import INTEGERS

Registers = dict[str, Array]
Step = Callable[[Registers], None]

_WITHOUT_EFFECT = ("griddepcontrol.wait", "griddepcontrol.launch_dependents", "nanosleep.u32")
"""Launches do not overlap here, and take no time."""
_BARRIERS = ("bar.sync", "barrier.sync")
_SINK = "_"
_LOGIC = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}


def has_effect(statement: Statement) -> bool:
    """A barrier for all the threads of a program has none, since they always run in step here."""
    is_barrier = statement.name in _BARRIERS and len(statement.operands) == 1
    return not is_barrier and statement.name not in _WITHOUT_EFFECT


def steps_of(statements: Iterable[Statement], inputs: Iterable[str], outputs: Iterable[str]) -> list[Step]:
    """The statements may read only numbers, inputs and what they have written, and must write the outputs."""
    known = set(inputs)
    steps = []
    for statement in statements:
        meaning = _meaning(statement)
        if len(statement.operands) != 1 + len(meaning.sources):
            raise UnknownAssembly(statement.name)
        steps.append(_step(statement, meaning, known))
        target = statement.operands[0]
        known.update([target] if isinstance(target, str) else target)
    for name in outputs:
        if name not in known:
            raise UnknownAssembly(f"{name} is never written")
    return steps


def _meaning(statement: Statement) -> Semantics:
    opcode, *suffixes = statement.name.split(".")
    kinds = [each for each in suffixes if each in assembly_types.ALL]
    modifiers = [each for each in suffixes if each not in kinds]
    if not kinds:
        raise UnknownAssembly(statement.name)
    if opcode == "cvt" and len(kinds) == 2:
        return assembly_floats.conversion(modifiers, *kinds)
    is_float = kinds[0] not in (*INTEGERS, "pred")
    if opcode in ("mov", "selp") and not modifiers and kinds[0] in (*INTEGERS, "pred", "f32", "f64"):
        bits = f"b{kinds[0][1:]}" if is_float else kinds[0]  # They keep the bits of a NaN.
        if opcode == "mov":
            return Semantics(np.asarray, bits, (bits,))
        return Semantics(lambda a, b, condition: np.where(condition, a, b), bits, (bits, bits, "pred"))
    if opcode == "setp" and modifiers and not kinds[0].endswith("x2"):
        compare = (assembly_floats if is_float else assembly_integers).comparison(modifiers[0])
        if len(modifiers) == 1:
            return Semantics(compare, "pred", (kinds[0], kinds[0]))
        if len(modifiers) == 2 and (logic := _LOGIC.get(modifiers[1])):
            return Semantics(lambda a, b, c: logic(compare(a, b), c), "pred", (kinds[0], kinds[0], "pred"))
    return (assembly_floats if is_float else assembly_integers).meaning(opcode, modifiers, kinds)


def _step(statement: Statement, meaning: Semantics, known: set[str]) -> Step:
    target, *sources = statement.operands
    readers = [_reader(*pair, known) for pair in zip(sources, meaning.sources, strict=True)]
    guard = _reader(statement.guard, "pred", known) if statement.guard else None
    names = [target] if isinstance(target, str) else target
    part = None if isinstance(target, str) else _part(meaning.target, target)
    if any("|" in name for name in names) or meaning.target not in assembly_types.ALL:
        raise UnknownAssembly(statement.name)

    def run(registers: Registers) -> None:
        result = assembly_types.written(
            meaning.function(*[read(registers) for read in readers]), meaning.target
        )
        is_active = guard(registers) if guard else None
        for position, name in enumerate(names):
            value = result
            if part:
                value = (result >> (position * 8 * INTEGERS[part].itemsize)).astype(INTEGERS[part])
            if is_active is not None:
                # What has never been written is undefined. All ones is a NaN in every float type.
                before = registers.get(name, np.full(1, -1))
                value = np.where(is_active, value, before.astype(value.dtype, copy=False))
            if name != _SINK:
                registers[name] = value

    return run


def _part(kind: str, names: tuple[str, ...]) -> str:
    """The type of each of the registers in braces that make up a value."""
    part = f"b{int(kind[1:]) // len(names)}" if kind in INTEGERS else ""
    if part not in INTEGERS:
        raise UnknownAssembly(f"{len(names)} registers as one {kind}")
    return part


def _reader(operand: Operand, kind: str, known: set[str]) -> Callable[[Registers], Array]:
    if not isinstance(operand, str):
        part = _part(kind, operand)
        parts = [_reader(name, part, known) for name in operand]
        width = 8 * INTEGERS[part].itemsize
        return lambda registers: np.asarray(
            sum(read(registers).astype(INTEGERS[kind]) << (n * width) for n, read in enumerate(parts))
        )
    if operand in known:
        return lambda registers: assembly_types.read(registers[operand], kind)
    if kind == "pred" and operand.startswith("!"):
        positive = _reader(operand[1:], kind, known)
        return lambda registers: ~positive(registers)
    bits = literal(operand, kind)
    if bits is None:
        raise UnknownAssembly(operand.partition("#")[0])
    value = assembly_types.read(bits, kind)
    return lambda _: value
