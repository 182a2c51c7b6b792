"""Floating-point arithmetic, and comparisons of any type.

Narrow floats are computed in float64 and rounded once. Approximate instructions, such as `ex2.approx`, give
the correctly rounded result, from which a card's is a few units in the last place away.
"""

from collections.abc import Callable

from harness.device.ptx.builder import Builder, Flag, Opcode, Slot
from harness.device.ptx.instructions.integers import EQUAL, GREATER, LESS, UNORDERED
from harness.device.ptx.instructions.registry import is_float, translates
from harness.device.ptx.syntax import bits_of

NARROW = {"f16": (5, 10), "bf16": (8, 7), "tf32": (8, 10), "e4m3": (4, 3), "e5m2": (5, 2)}
"""The bits of each format's exponent and mantissa."""
_ORDERED = {
    "eq": EQUAL, "ne": LESS | GREATER, "lt": LESS, "le": LESS | EQUAL, "gt": GREATER, "ge": GREATER | EQUAL,
}  # fmt: skip
_OUTCOMES = {
    **_ORDERED,
    **{f"{name}u": outcomes | UNORDERED for name, outcomes in _ORDERED.items()},
    "lo": LESS,
    "ls": LESS | EQUAL,
    "hi": GREATER,
    "hs": GREATER | EQUAL,
    "num": LESS | EQUAL | GREATER,
    "nan": UNORDERED,
}
_ONE = {"f32": 0x3F800000, "f16": 0x3C00, "bf16": 0x3F80}


def format_of(kind: str) -> int:
    exponent, mantissa = NARROW[kind]
    return exponent << 8 | mantissa


def widened(b: Builder, value: Slot, kind: str, to: str = "f64") -> Slot:
    """From any float to a wider one."""
    if kind == "tf32":
        value = b.compute("shr", "u32", value, b.constant(13))
    if kind in NARROW:
        return b.compute(f"widen.{to}", "b64", value, variant=format_of(kind))
    return value if kind == to else b.compute(f"from_other.{to}", "b64", value)


def narrowed(b: Builder, value: Slot, kind: str, source: str = "f64", flags: int = 0) -> Slot:
    if kind not in NARROW:
        return value if kind == source else b.compute(f"from_other.{kind}", "b64", value, flags=flags)
    value = b.compute(f"narrow.{source}", "b64", value, flags=flags, variant=format_of(kind))
    return b.compute("shl", "u32", value, b.constant(13)) if kind == "tf32" else value


def _flushed(b: Builder, value: Slot, kind: str) -> Slot:
    """A narrow float, with a subnormal one as zero."""
    exponent, mantissa = NARROW[kind]
    size = b.compute("and", "u16", value, b.constant((2**exponent - 1) << mantissa))
    is_subnormal = b.compute("compare", "u16", size, b.constant(0), variant=EQUAL)
    return b.compute("select", "u16", b.compute("and", "u16", value, b.constant(0x8000)), value, is_subnormal)


def _elements(b: Builder, kind: str, operands: tuple[str, ...], flushes: bool) -> list[list[Slot]]:
    """For each element of a packed type, or the only one of another: the operands, as `_held_as` gives."""
    element = kind.removesuffix("x2")
    values = [b.read(each, kind) for each in operands]
    if element not in NARROW:
        return [values]
    split = [b.parts(value, 16, bits_of(kind) // 16) for value in values]
    return [
        [widened(b, _flushed(b, each, element) if flushes else each, element) for each in parts]
        for parts in zip(*split, strict=True)
    ]


def _held_as(kind: str) -> str:
    return "f64" if kind.removesuffix("x2") in NARROW else kind


def _apply(
    b: Builder, opcode: Opcode, target: str, sources: tuple[str, ...], compute: Callable[..., Slot]
) -> None:
    """`compute(kind, flags, *values)` works on float32 or float64."""
    kind = opcode.type
    element = kind.removesuffix("x2")
    held = _held_as(kind)
    flushes = bool(opcode.take("ftz"))
    flags = opcode.take_rounding() | Flag.FLUSHES * flushes
    limit = {"sat": "saturate", "relu": "relu"}.get(opcode.take("sat", "relu"))
    results = []
    for values in _elements(b, kind, sources, flushes):
        value = compute(held, flags, *values)
        value = b.compute(f"{limit}.{held}", held, value) if limit else value
        value = narrowed(b, value, element, held)
        results.append(_flushed(b, value, element) if flushes and element in NARROW else value)
    b.finish(target, b.packed(results, 16))


@translates("fma", "sqrt", "rsqrt", "rcp", "ex2", "lg2", "sin", "cos", "tanh")
@translates("add", "sub", "mul", "mad", "div", "neg", "abs", "min", "max", of_floats=True)
def arithmetic(b: Builder, opcode: Opcode, target: str, *sources: str) -> None:
    name = "fma" if opcode.name == "mad" else opcode.name
    is_fast = opcode.take("approx", "full") == "approx"
    keeps_nans = opcode.take("NaN")
    if len(sources) > (3 if name == "fma" else 2):
        raise ValueError("too many operands")

    def compute(kind: str, flags: int, *values: Slot) -> Slot:
        if name == "div" and is_fast:  # It gives zero where the divisor's reciprocal is subnormal.
            inverse = b.compute(f"rcp.{kind}", kind, values[1], flags=Flag.FLUSHES)
            return b.compute(f"mul.{kind}", kind, values[0], inverse, flags=flags)
        found = b.compute(f"{name}.{kind}", kind, *values, flags=flags)
        if keeps_nans:
            has_nan = b.compute(f"compare.{kind}", kind, *values, variant=UNORDERED)
            found = b.compute("select", kind, b.constant(2 ** (bits_of(kind) - 1) - 1), found, has_nan)
        return found

    _apply(b, opcode, target, sources, compute)


@translates("copysign")
def copy_sign(b: Builder, opcode: Opcode, target: str, sign: str, size: str) -> None:
    kind = opcode.type
    rest = b.constant(bits_of(kind) - 1)
    b.finish(target, b.compute("bfi", kind, b.read(size, kind), b.read(sign, kind), b.constant(0), rest))


@translates("testp")
def classify(b: Builder, opcode: Opcode, target: str, source: str) -> None:
    kind = opcode.type
    infinity = {"f32": 0x7F800000, "f64": 0x7FF << 52}[kind]
    outcomes = {"finite": LESS, "infinite": EQUAL, "number": LESS | EQUAL, "notanumber": GREATER}
    size = b.compute("and", kind, b.read(source, kind), b.constant(2 ** (bits_of(kind) - 1) - 1))
    wanted = outcomes[opcode.take(*outcomes)]
    b.finish(target, b.compute("compare", kind, size, b.constant(infinity), variant=wanted))


def _compared(b: Builder, opcode: Opcode, left: str, right: str) -> list[Slot]:
    """A predicate for each element."""
    kind = opcode.type
    outcomes = _OUTCOMES[opcode.take(*_OUTCOMES)]
    if not is_float(kind):
        return [b.compute("compare", kind, b.read(left), b.read(right), result="pred", variant=outcomes)]
    flushes = bool(opcode.take("ftz"))
    held = _held_as(kind)
    return [
        b.compute(f"compare.{held}", held, *values, flags=Flag.FLUSHES * flushes, variant=outcomes)
        for values in _elements(b, kind, (left, right), flushes)
    ]


def _combined(b: Builder, opcode: Opcode, found: list[Slot], other: tuple[str, ...]) -> list[Slot]:
    logic = opcode.take("and", "or", "xor")
    return [b.compute(logic, "pred", each, b.read(*other)) for each in found] if logic else found


@translates("setp")
def set_predicate(b: Builder, opcode: Opcode, target: str, left: str, right: str, *other: str) -> None:
    targets = target.split("|")
    found = _compared(b, opcode, left, right)
    if len(targets) > len(found):
        found.append(b.compute("xor", "pred", found[0], b.constant(1)))
    pairs = zip(targets, _combined(b, opcode, found, other), strict=True)
    for each, value in reversed(list(pairs)):
        b.finish(each, value, "pred")


@translates("set")
def set_value(b: Builder, opcode: Opcode, target: str, left: str, right: str, *other: str) -> None:
    result = opcode.types[0]
    true = b.constant(_ONE.get(result.removesuffix("x2"), -1))
    found = _combined(b, opcode, _compared(b, opcode, left, right), other)
    bits = bits_of(result) // len(found)
    b.finish(
        target, b.packed([b.compute("select", f"b{bits}", true, b.constant(0), each) for each in found], bits)
    )


@translates("slct")
def select_by_sign(b: Builder, opcode: Opcode, target: str, first: str, second: str, decider: str) -> None:
    result = opcode.types[0]
    opcode.modifiers.append("ge")
    (chosen,) = _compared(b, opcode, decider, "0")
    b.finish(target, b.compute("select", result, b.read(first, result), b.read(second, result), chosen))
