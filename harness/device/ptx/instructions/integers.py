"""Integer arithmetic, logic, and moves."""

from harness.device.ptx.builder import ALL_LANES, Builder, Opcode, Slot
from harness.device.ptx.instructions.registry import translates
from harness.device.ptx.syntax import Unreadable, bits_of, parts_of

LESS, EQUAL, GREATER, UNORDERED = 1, 2, 4, 8
"""The outcomes of a comparison."""


def _single(opcode: Opcode) -> str:
    if "x" in opcode.type:
        raise Unreadable("its packed type")
    return opcode.type


def clamped(b: Builder, value: Slot, source: str, result: str) -> Slot:
    """To the range of the type `result`."""
    bits = bits_of(result)
    least, most = (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) if result[0] == "s" else (0, 2**bits - 1)
    value = b.compute("move", source, value, result="b64")
    if source[0] != "s":
        return b.compute("min", "u64", value, b.constant(most))
    value = b.compute("max", "s64", value, b.constant(least))
    return b.compute("min", "s64", value, b.constant(min(most, 2**63 - 1)))


@translates("mov")
def move(b: Builder, opcode: Opcode, target: str, source: str) -> None:
    targets, sources = parts_of(target), parts_of(source)
    bits = bits_of(opcode.type) // max(len(targets), len(sources))
    value = b.packed(
        [b.read(each, opcode.type if len(sources) == 1 else f"b{bits}") for each in sources], bits
    )
    if len(targets) == 1:
        b.finish(targets[0], value, opcode.type)
        return
    for each, part in zip(targets, b.parts(value, bits, len(targets)), strict=True):
        b.compute("move", f"b{bits}", part, to=b.target(each))


@translates("and", "or", "xor", "shl", "shr", "brev", "bfe", "bfi")
@translates("div", "rem", "min", "max", "abs", of_floats=False)
def as_it_is(b: Builder, opcode: Opcode, target: str, *sources: str) -> None:
    b.finish(target, b.compute(opcode.name, _single(opcode), *map(b.read, sources)))


@translates("popc", "clz")
def count_bits(b: Builder, opcode: Opcode, target: str, source: str) -> None:
    b.finish(target, b.compute(opcode.name, opcode.type, b.read(source), result="u32"))


@translates("not")
def complement(b: Builder, opcode: Opcode, target: str, source: str) -> None:
    b.finish(target, b.compute("xor", opcode.type, b.read(source), b.constant(-1)))


@translates("cnot")
def is_zero(b: Builder, opcode: Opcode, target: str, source: str) -> None:
    b.finish(target, b.compute("compare", opcode.type, b.read(source), b.constant(0), variant=EQUAL))


@translates("neg", of_floats=False)
def negate(b: Builder, opcode: Opcode, target: str, source: str) -> None:
    b.finish(target, b.compute("sub", _single(opcode), b.constant(0), b.read(source)))


@translates("add", "sub", "addc", "subc", of_floats=False)
def add(b: Builder, opcode: Opcode, target: str, left: str, right: str) -> None:
    b.finish(target, _sum(b, opcode, opcode.name[:3], _single(opcode), b.read(left), b.read(right)))


def _sum(b: Builder, opcode: Opcode, name: str, kind: str, left: Slot, right: Slot) -> Slot:
    if opcode.take("sat"):
        return clamped(b, b.compute(name, kind, left, right, result="s64"), "s64", kind)
    total = first = b.compute(name, kind, left, right)
    if opcode.name.endswith("c"):
        total = b.compute(name, kind, first, b.carry)
    if opcode.take("cc"):
        unsigned = f"u{bits_of(kind)}"
        wrapped = LESS if name == "add" else GREATER
        steps = [
            b.compute("compare", unsigned, *pair, variant=wrapped) for pair in ((first, left), (total, first))
        ]
        b.compute("or", "pred", *steps, to=b.carry)
    return total


@translates("mul", "mad", "madc", "mul24", "mad24", of_floats=False)
def multiply(b: Builder, opcode: Opcode, target: str, *sources: str) -> None:
    kind = _single(opcode)
    part = opcode.take("lo", "hi", "wide")
    result = f"{kind[0]}{2 * bits_of(kind)}" if part == "wide" else kind
    left, right, *added = map(b.read, sources)
    if opcode.name.endswith("24"):
        left, right = (b.compute("bfe", kind, each, b.constant(0), b.constant(24)) for each in (left, right))
        product = b.compute("mul", kind, left, right, result="s64")
        product = b.compute("shr", "s64", product, b.constant(16 if part == "hi" else 0), result=kind)
    elif opcode.name == "mad" and part != "hi" and not opcode.modifiers:
        b.finish(target, b.compute("mad", kind, left, right, *added, result=result))
        return
    else:
        product = b.compute("mul.hi" if part == "hi" else "mul", kind, left, right, result=result)
    b.finish(target, _sum(b, opcode, "add", result, product, *added) if added else product)


@translates("sad")
def add_distance(b: Builder, opcode: Opcode, target: str, left: str, right: str, added: str) -> None:
    most, least = (b.compute(name, opcode.type, b.read(left), b.read(right)) for name in ("max", "min"))
    b.finish(target, b.compute("add", opcode.type, b.compute("sub", opcode.type, most, least), b.read(added)))


@translates("dp4a", "dp2a")
def dot_product(b: Builder, opcode: Opcode, target: str, left: str, right: str, added: str) -> None:
    count = int(opcode.name[2])
    first = 2 * (opcode.take("lo", "hi") == "hi")
    total = b.read(added)
    for index in range(count):
        fields = zip(opcode.types, (left, right), (32 // count, 8), (index, first + index), strict=True)
        factors = [
            b.compute("bfe", kind, b.read(operand), b.constant(place * bits), b.constant(bits))
            for kind, operand, bits, place in fields
        ]
        total = b.compute("mad", "s32", *factors, total)
    b.finish(target, total)


@translates("bfind")
def find_bit(b: Builder, opcode: Opcode, target: str, source: str) -> None:
    kind = opcode.type
    top = b.constant(bits_of(kind) - 1)
    value = b.read(source)
    if kind[0] == "s":
        value = b.compute("xor", kind, value, b.compute("shr", kind, value, top))
    zeros = b.compute("clz", kind, value, result="u32")
    if opcode.take("shiftamt"):
        is_empty = b.compute("compare", "u32", zeros, top, variant=GREATER)
        found = b.compute("select", "u32", b.constant(ALL_LANES), zeros, is_empty)
    else:
        found = b.compute("sub", "u32", top, zeros)
    b.finish(target, found)


@translates("prmt")
def permute(b: Builder, opcode: Opcode, target: str, low: str, high: str, selectors: str) -> None:
    b.finish(target, b.compute("prmt", "b32", *map(b.read, (low, high, selectors))))


@translates("lop3")
def look_up_logic(b: Builder, opcode: Opcode, target: str, x: str, y: str, z: str, table: str) -> None:
    b.finish(target, b.compute("lop3", "b32", *map(b.read, (x, y, z)), variant=int(table, 0) % 256))


@translates("shf")
def funnel_shift(b: Builder, opcode: Opcode, target: str, low: str, high: str, amount: str) -> None:
    clamps = opcode.take("clamp", "wrap") == "clamp"
    count = b.compute("min" if clamps else "and", "u32", b.read(amount), b.constant(32 if clamps else 31))
    if opcode.take("l", "r") == "l":
        count = b.compute("sub", "u32", b.constant(32), count)
    b.finish(target, b.compute("shr", "u64", b.packed([b.read(low), b.read(high)], 32), count, result="u32"))


@translates("selp")
def select(b: Builder, opcode: Opcode, target: str, first: str, second: str, condition: str) -> None:
    kind = opcode.type
    b.finish(target, b.compute("select", kind, b.read(first, kind), b.read(second, kind), b.read(condition)))
