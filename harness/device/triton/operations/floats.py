"""Floating-point arithmetic as NVIDIA's cards do it, where that is not what numpy does.

These are plain functions on arrays. The IR's operations, libdevice and inline assembly share them.
"""

import functools
import gzip
from pathlib import Path

import numpy as np

from harness.device import numbers
from harness.device.numbers import Array, unsigned
from harness.device.triton.operations.registry import Function

_SMALLEST_NORMAL = 2.0**-126
_SPLITTER = 2.0**27 + 1


def flushed(x: Array, smallest: float = _SMALLEST_NORMAL) -> Array:
    """With float32's subnormals as zeros of the same sign. Other types are left alone."""
    if x.dtype != np.float32:
        return x
    is_tiny = np.abs(x) < smallest
    return x * ~is_tiny if is_tiny.any() else x


def flushing(function: Function) -> Function:
    """The function as an instruction with `.ftz`, which flushes its operands and its result."""
    return lambda *operands: flushed(function(*map(flushed, operands)))


def _sum_and_error(a: Array, b: Array) -> tuple[Array, Array]:
    """Knuth's two-sum: the rounded sum, and exactly what the rounding lost."""
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def _halves(x: Array) -> tuple[Array, Array]:
    """Dekker's split of a float64 into two parts whose products are exact."""
    scaled = x * _SPLITTER
    high = scaled - (scaled - x)
    return high, x - high


def wide_multiply_add(a: Array, b: Array, c: Array) -> Array:
    """`a * b + c` as a float64, without rounding the product."""
    if a.dtype != np.float64:
        product = np.multiply(a, b, dtype=np.float64)  # Exact.
        fits = c.size == 1 or c.shape == product.shape
        return np.add(product, c, out=product if fits and c.ndim <= product.ndim else None)
    product = a * b
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
    lost = a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low
    total, error = _sum_and_error(product, c)
    error = error + lost
    return np.where(np.isfinite(error) & (error != 0), total + error, total)


def fused_multiply_add(a: Array, b: Array, c: Array) -> Array:
    return wide_multiply_add(a, b, c).astype(a.dtype, copy=False)


@functools.cache
def _reciprocal_errors() -> Array:
    """The card's error in units of the last place, by the first 15 bits of a divisor's fraction.

    `benchmarks.agreement.arithmetic` records it.
    """
    table = gzip.decompress(Path(__file__).with_name("reciprocal_errors.gz").read_bytes())
    return np.frombuffer(table, np.int8).astype(np.int32)


def reciprocal(x: Array) -> Array:
    """The card's approximation for float32, which is off by one in the last place for 13% of operands.

    Programs notice where a whole quotient comes out just too small. So the result is the card's for operands
    of up to 16 significant bits, as every integer up to 65536 is, and correctly rounded for the rest.
    """
    bits = np.ascontiguousarray(x).reshape(-1).view(np.int32)
    result = np.reciprocal(bits.view(np.float32))
    is_short = bits.astype(np.uint8) == 0
    # Either nearly all are short, as integers and halves are, or nearly none.
    lanes = slice(None) if 8 * np.count_nonzero(is_short) > len(bits) else np.flatnonzero(is_short)
    errors = _reciprocal_errors().take((bits[lanes] >> 8) & 0x7FFF, mode="wrap")
    result.view(np.int32)[lanes] += errors * is_short[lanes]
    return result.reshape(x.shape)


def quotient(a: Array, b: Array, inverse: Function = reciprocal) -> Array:
    """`div.full.f32`, which is what `/` compiles to: a product with the approximate reciprocal."""
    size = np.abs(b)
    if size.min() >= _SMALLEST_NORMAL and size.max() <= 1 / _SMALLEST_NORMAL:
        return a * inverse(b)
    scale = np.where(size < _SMALLEST_NORMAL, 2.0**24, np.where(size > 1 / _SMALLEST_NORMAL, 0.25, 1))
    scale = scale.astype(np.float32)
    return a * scale * inverse(b * scale)


def quotient_by_constant(a: Array, b: Array) -> Array:
    """The assembler computes that reciprocal itself, and rounds it correctly."""
    return quotient(a, b, np.reciprocal)


def fast_quotient(a: Array, b: Array) -> Array:
    """`div.approx.f32`, which gives zero for a divisor whose reciprocal is subnormal."""
    return np.where(np.abs(b) > 1 / _SMALLEST_NORMAL, a * np.copysign(np.float32(0), b), quotient(a, b))


def remainder(a: Array, b: Array) -> Array:
    """What `%` compiles to. Unlike `fmod` it rounds the quotient, so it is far off where that is large."""
    return np.where(np.isinf(b), a, fused_multiply_add(-np.trunc(a / b), b, a))


def _fast_angle(x: Array) -> Array:
    """The card takes an angle as a float32 number of turns, so a large one loses its fraction."""
    turns = numbers.directed(np.multiply(x, np.float32(0.5 / np.pi), dtype=np.float64), "f32", "rz")
    return np.fmod(turns, 1).astype(np.float64) * (2 * np.pi)


def fast_sine(x: Array) -> Array:
    return np.sin(_fast_angle(x)).astype(np.float32)


def fast_cosine(x: Array) -> Array:
    return np.cos(_fast_angle(x)).astype(np.float32)


def with_ordered_zeros(extreme: Function) -> Function:
    """A minimum or a maximum for which -0.0 is less than 0.0. numpy returns either."""
    sign = np.bitwise_and if extreme in (np.fmax, np.maximum) else np.bitwise_or

    def apply(a: Array, b: Array) -> Array:
        result = extreme(a, b)
        if result.all():
            return result
        return np.where(a == b, sign(unsigned(a), unsigned(b)).view(a.dtype), result)

    return apply


def of_magnitudes(extreme: Function) -> Function:
    """`min.xorsign.abs` and its like: the extreme magnitude, with the product of the signs.

    A NaN counts as positive, as all that the card computes are. Those that an x86 computes are negative.
    """

    def apply(a: Array, b: Array) -> Array:
        magnitude = extreme(np.abs(a), np.abs(b))
        is_negative = (np.signbit(a) & (a == a)) ^ (np.signbit(b) & (b == b))
        return np.where(is_negative, -magnitude, magnitude)

    return apply


def _sum_for_rounding(a: Array, b: Array, direction: str) -> Array:
    """An inexact sum is moved one step toward the exact one, so that a far smaller term still counts."""
    if direction == "rd":  # Only in this direction is `x - x` a negative zero.
        return -_sum_for_rounding(-a, -b, "ru")
    total, error = _sum_and_error(a, b)
    looks_exact = (np.abs(error) > 0) & (total == total.astype(np.float64))
    return np.where(looks_exact, np.nextafter(total, error * np.inf), total)


def directed(operation: str, element: str, direction: str) -> Function:
    """`add`, `sub`, `mul`, `fma`, `div`, `rcp` or `sqrt`, rounded as `numbers.directed` does."""
    functions: dict[str, Function] = {
        "add": lambda a, b: _sum_for_rounding(a, b, direction),
        "sub": lambda a, b: _sum_for_rounding(a, -b, direction),
        "fma": lambda a, b, c: _sum_for_rounding(a * b, c, direction),
    }
    nearest = _NEAREST[operation]
    if direction == "rn":
        rounded = numbers.rounder(element)
        return lambda *operands: rounded(nearest(*operands))
    wide = functions.get(operation, nearest)
    return lambda *operands: numbers.directed(
        wide(*(each.astype(np.longdouble) for each in operands)), element, direction
    )


_NEAREST: dict[str, Function] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "fma": wide_multiply_add,
    "div": np.divide,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
}
HAVE_DIRECTIONS = frozenset(_NEAREST)


def to_tf32(x: Array, ties_away: bool = False) -> Array:
    """Rounds float32 to 10 bits of fraction, with ties to even unless they are to go away from zero."""
    bits = x.view(np.int32)
    half = 0x1000 if ties_away else 0xFFF + ((bits >> 13) & 1)
    rounded = np.where(np.isnan(x), bits if ties_away else 0x7FFFFFFF, bits + half)
    return (rounded & -0x2000).view(np.float32)
