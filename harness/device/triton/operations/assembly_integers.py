"""PTX's instructions on integers and bits. libdevice's functions of the same meaning use them too."""

from typing import Any

import numpy as np

from harness.device.numbers import Array, unsigned
from harness.device.triton.operations.assembly_text import Semantics, UnknownAssembly
from harness.device.triton.operations.assembly_types import INTEGERS
from harness.device.triton.operations.registry import Function


def _bits(x: Any) -> Array:
    """With the bits as a last axis, the lowest first."""
    array = np.ascontiguousarray(x)
    return np.unpackbits(array[..., None].view(np.uint8), axis=-1, bitorder="little")


def _first_set(bits: Array) -> Array:
    return np.where(bits.any(-1), bits.argmax(-1), bits.shape[-1])


def set_bits(x: Any) -> Array:
    return _bits(x).sum(-1)


def leading_zeros(x: Any) -> Array:
    return _first_set(_bits(x)[..., ::-1])


def trailing_zeros(x: Any) -> Array:
    return _first_set(_bits(x))


def reversed_bits(x: Any) -> Array:
    return np.packbits(_bits(x)[..., ::-1], axis=-1, bitorder="little").view(x.dtype)[..., 0]


def high_half(a: Array, b: Array) -> Array:
    """Of the product, which is signed if the operands are."""
    wide = f"{a.dtype.kind}8" if a.itemsize < 8 else object
    return ((a.astype(wide) * b.astype(wide)) >> (8 * a.itemsize)).astype(a.dtype)


def _joined(low: Array, high: Array) -> Array:
    return (high.astype(np.uint64) << 32) | low


def permuted_bytes(a: Array, b: Array, selectors: Array) -> Array:
    """Each of four selectors picks one of the eight bytes, or with its high bit spreads that byte's sign."""
    source = _joined(a, b)
    result: Array = np.zeros(1, np.uint64)
    for position in range(4):
        selector = selectors >> (4 * position)
        byte = (source >> (8 * (selector & 7))) & 255
        result = result | (np.where(selector & 8, (byte >> 7) * 255, byte) << (8 * position))
    return result.astype(np.uint32)


def _by_truth_table(a: Array, b: Array, c: Array, table: Array) -> Array:
    result = np.zeros(1, np.uint32)
    for row in range(8):
        is_set = (table >> row) & 1
        if is_set.any():
            term = (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
            result = result | (term * is_set)
    return result


def _shift(function: Function) -> Function:
    """numpy, like the card, shifts everything out when the count is the width."""
    return lambda a, count: function(a, np.minimum(count, 8 * a.itemsize).astype(a.dtype))


def _low_bits(count: Array, like: Array) -> Array:
    return ~_shift(np.left_shift)(np.invert(np.zeros(1, like.dtype)), count)


def _extracted(a: Array, start: Array, length: Array) -> Array:
    start, length = start & 255, length & 255
    field = _shift(np.right_shift)(a, start)
    mask = _low_bits(length, a)
    if a.dtype.kind == "u":
        return field & mask
    is_negative = (length > 0) & (_shift(np.right_shift)(field, length - 1) & 1 == 1)
    return np.where(is_negative, field | ~mask, field & mask)


def _inserted(field: Array, into: Array, start: Array, length: Array) -> Array:
    left = _shift(np.left_shift)
    mask = left(_low_bits(length & 255, into), start & 255)
    return (into & ~mask) | (left(field, start & 255) & mask)


def _funnel_shift(is_left: bool, wraps: bool) -> Function:
    def apply(low: Array, high: Array, count: Array) -> Array:
        count = count & 31 if wraps else np.minimum(count, 32)
        return _joined(low, high) >> (32 - count if is_left else count)

    return apply


def _dot_of_bytes(a: Array, b: Array, c: Array) -> Array:
    left, right = (np.ascontiguousarray(x)[..., None].view(f"{x.dtype.kind}1").astype(int) for x in (a, b))
    return (left * right).sum(-1) + c


_SAME = "="
_WIDE = "2"
"""In the table below these stand for the instruction's type, and for that type at twice the width."""
_INSTRUCTIONS: dict[str, tuple[Function, str]] = {
    # The function, and the types of the target and of the sources.
    "add": (np.add, "= = ="),
    "sub": (np.subtract, "= = ="),
    "mul.lo": (np.multiply, "= = ="),
    "mul.hi": (high_half, "= = ="),
    "mul.wide": (lambda a, b: a.astype(f"{a.dtype.kind}8") * b, "2 = ="),
    "mad.lo": (lambda a, b, c: a * b + c, "= = = ="),
    "mad.hi": (lambda a, b, c: high_half(a, b) + c, "= = = ="),
    "mad.wide": (lambda a, b, c: a.astype(c.dtype) * b + c, "2 = = 2"),
    "min": (np.minimum, "= = ="),
    "max": (np.maximum, "= = ="),
    "abs": (np.abs, "= ="),
    "neg": (np.negative, "= ="),
    "and": (np.bitwise_and, "= = ="),
    "or": (np.bitwise_or, "= = ="),
    "xor": (np.bitwise_xor, "= = ="),
    "not": (np.invert, "= ="),
    "shl": (_shift(np.left_shift), "= = u32"),
    "shr": (_shift(np.right_shift), "= = u32"),
    "popc": (set_bits, "u32 ="),
    "clz": (leading_zeros, "u32 ="),
    "brev": (reversed_bits, "= ="),
    "bfe": (_extracted, "= = u32 u32"),
    "bfi": (_inserted, "= = = u32 u32"),
    "lop3": (_by_truth_table, "= = = = u32"),
    "prmt": (permuted_bytes, "= = = ="),
    **{
        f"shf.{direction}.{mode}": (_funnel_shift(direction == "l", mode == "wrap"), "= = = u32")
        for direction in "lr"
        for mode in ("wrap", "clamp")
    },
}


def meaning(opcode: str, modifiers: list[str], kinds: list[str]) -> Semantics:
    if opcode == "dp4a" and len(kinds) == 2 and not modifiers:
        return Semantics(_dot_of_bytes, "u32", (*kinds, "u32"))
    name = ".".join([opcode, *modifiers])
    if name not in _INSTRUCTIONS or len(kinds) != 1:
        raise UnknownAssembly(name)
    function, signature = _INSTRUCTIONS[name]
    (kind,) = kinds
    names = {_SAME: kind}
    if kind in INTEGERS:
        names[_WIDE] = f"{kind[0]}{16 * INTEGERS[kind].itemsize}"
    target, *sources = (names.get(each, each) for each in signature.split())
    return Semantics(function, target, tuple(sources))


def comparison(name: str) -> Function:
    """`lo`, `ls`, `hi` and `hs` are the unsigned orders."""
    if name in ORDERS:
        return ORDERS[name]
    orders = {"lo": np.less, "ls": np.less_equal, "hi": np.greater, "hs": np.greater_equal}
    if name not in orders:
        raise UnknownAssembly(name)
    return lambda a, b: orders[name](unsigned(a), unsigned(b))


ORDERS: dict[str, Function] = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
