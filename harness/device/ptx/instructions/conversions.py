"""Conversions between types, and between the addresses of different spaces."""

from harness.device.ptx.builder import Builder, Flag, Opcode, Slot, Space
from harness.device.ptx.instructions.accesses import take_space
from harness.device.ptx.instructions.floats import NARROW, narrowed, widened
from harness.device.ptx.instructions.integers import EQUAL, LESS, clamped
from harness.device.ptx.instructions.registry import is_float, translates
from harness.device.ptx.syntax import bits_of


@translates("cvt")
def convert(b: Builder, opcode: Opcode, target: str, *operands: str) -> None:
    result, source = opcode.types
    values = [b.read(each, source) for each in reversed(operands)]  # The first goes to the upper half.
    if source.endswith("x2"):
        values = b.parts(values[0], bits_of(source) // 2, 2)
    modifiers = opcode.modifiers
    converted = []
    for value in values:
        opcode.modifiers = list(modifiers)
        converted.append(_converted(b, opcode, value, source.removesuffix("x2"), result.removesuffix("x2")))
    if len(converted) != 1 + result.endswith("x2"):
        raise ValueError("the operands do not fill the result")
    b.finish(target, b.packed(converted, bits_of(result) // 2), result)


def _converted(b: Builder, opcode: Opcode, value: Slot, source: str, result: str) -> Slot:
    saturates = opcode.take("sat")
    if not is_float(source) and not is_float(result):
        return (
            clamped(b, value, source, result)
            if saturates
            else b.compute("move", source, value, result=result)
        )
    if result == "tf32" and opcode.take("rna"):
        return _tf32_ties_away(b, value)
    rounds_to_whole = any(each in ("rni", "rzi", "rmi", "rpi") for each in opcode.modifiers)
    flags = opcode.take_rounding() | Flag.FLUSHES * bool(opcode.take("ftz"))
    if not is_float(source):
        held = "f32" if result == "f32" else "f64"
        value = b.compute(f"from_integer.{held}", source, value, flags=flags)
    elif source in NARROW:
        held = "f32"
        value = widened(b, value, source, held)
    else:
        held = source
    if not is_float(result):
        return b.compute(f"to_integer.{held}", held, value, result=result, flags=flags)
    steps = (
        ["round"] * rounds_to_whole + ["saturate"] * bool(saturates) + ["relu"] * bool(opcode.take("relu"))
    )
    for step in steps or ["move"] * (result == held and bool(flags & Flag.FLUSHES)):
        value = b.compute(f"{step}.{held}", held, value, flags=flags)
    return narrowed(b, value, result, held, flags | Flag.SATURATES * bool(opcode.take("satfinite")))


def _tf32_ties_away(b: Builder, value: Slot) -> Slot:
    size = b.compute("and", "u32", value, b.constant(0x7FFFFFFF))
    is_finite = b.compute("compare", "u32", size, b.constant(0x7F800000), variant=LESS)
    moved = b.compute("select", "u32", b.compute("add", "u32", value, b.constant(0x1000)), value, is_finite)
    return b.compute("and", "u32", moved, b.constant(0xFFFFE000))


@translates("cvta")
def convert_address(b: Builder, opcode: Opcode, target: str, source: str) -> None:
    to_space = opcode.take("to")
    space = take_space(opcode)
    value = b.read(source)
    if space is not Space.GLOBAL:
        value = b.compute("move", "u32", value)
        value = value if to_space else b.compute("add", "u64", value, b.constant(space.window))
    b.finish(target, value)


@translates("isspacep")
def is_in_space(b: Builder, opcode: Opcode, target: str, source: str) -> None:
    top = b.compute("and", "u64", b.read(source), b.constant(Space.PARAMETERS.window))
    b.finish(target, b.compute("compare", "u64", top, b.constant(take_space(opcode).window), variant=EQUAL))
