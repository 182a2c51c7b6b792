"""Constants, and elementwise arithmetic on integers and floats."""

import re
from typing import Any

import numpy as np
import torch

from harness.device import numbers
from harness.device.faults import CannotExecute
from harness.device.numbers import Array, signed, unsigned
from harness.device.triton import rewrites
from harness.device.triton.ir import Operation, Type
from harness.device.triton.operations import floats
from harness.device.triton.operations.assembly_integers import high_half
from harness.device.triton.operations.registry import BuildContext, Function, builds
from harness.device.triton.values import Affine, Pointer, rearranged

_WIDE_INTEGERS = ("i32", "i64")


@builds("arith.constant")
def constant(op: Operation, _: BuildContext) -> Function:
    kind = op.result_types[0]
    text = op.attributes["value"].partition(" : ")[0].removeprefix("dense<").removesuffix(">")
    if text.startswith('"'):
        raise CannotExecute("a constant table")
    values = np.array([_literal(word, kind.element) for word in re.findall(r"[^\[\], ]+", text)])
    values = values.astype(numbers.in_registers(kind.element))
    if numbers.is_float(kind.element) and np.isfinite(values).all():
        values = numbers.rounder(kind.element)(values)
    if len(values) > 1:
        return lambda: values.reshape(1, *kind.shape)
    return lambda: splat(values, kind)


def _literal(word: str, element: str) -> Any:
    if word in ("true", "false"):
        return word == "true"
    if not numbers.is_float(element):
        return int(word)
    if word.startswith("0x"):
        stored = numbers.in_memory(element)
        return float(np.array(int(word, 16), f"u{stored.itemsize}").view(stored))
    return float(word)


def splat(scalars: Array, kind: Type) -> Any:
    if kind.shape and kind.element in _WIDE_INTEGERS:
        return Affine.splat(scalars, len(kind.shape))
    return scalars.reshape(-1, *(1,) * len(kind.shape))


@builds("ub.poison")
def undefined(op: Operation, _: BuildContext) -> Function:
    """The front end uses it for a variable that no path has assigned yet."""
    kind = op.result_types[0]
    shape = (1,) * (1 + len(kind.shape))
    if kind.is_pointer:
        return lambda: Pointer(None, np.zeros(shape, np.int64), numbers.in_memory(kind.pointee).itemsize)
    return lambda: np.zeros(shape, numbers.in_registers(kind.element))


def add(left: Any, right: Any) -> Any:
    if type(left) is Affine and type(right) is Affine:
        total = left.plus(right)
        if total is not None:
            return total
    return np.add(left, right)


def _subtract(left: Any, right: Any) -> Any:
    if type(left) is Affine and type(right) is Affine:
        negated = right.times(-1)
        if negated is not None:
            return add(left, negated)
    return np.subtract(left, right)


def _multiply(left: Any, right: Any) -> Any:
    if type(left) is Affine and type(right) is Affine:
        varying, factor = (right, left) if left.low == left.high else (left, right)
        product = varying.times(factor.low) if factor.low == factor.high else None
        if product is not None:
            return product
    return np.multiply(left, right)


def _divide(left: Any, right: Any) -> Array:
    """Toward zero."""
    return (left - np.fmod(left, right)) // np.asarray(right)


def _as_unsigned(function: Function) -> Function:
    return lambda left, right: function(unsigned(left), unsigned(right)).view(left.dtype)


def _ones_for_zero(function: Function) -> Function:
    """A division by zero is undefined. The card gives all ones, as the quotient and as the remainder."""

    def apply(left: Any, right: Any) -> Array:
        right = np.asarray(right)
        result = function(left, right)
        if np.count_nonzero(right) == right.size:
            return result
        if result.itemsize == 8:  # Operands that fit in 32 bits are divided in 32 bits.
            return np.where(right, result, np.where(np.asarray(left) >> 32, -1, 2**32 - 1))
        return np.where(right, result, -1)

    return apply


INTEGER: dict[str, Function] = {
    "arith.addi": add,
    "arith.subi": _subtract,
    "arith.muli": _multiply,
    "arith.divsi": _ones_for_zero(_divide),
    "arith.remsi": _ones_for_zero(np.fmod),
    "arith.divui": _ones_for_zero(_as_unsigned(np.floor_divide)),
    "arith.remui": _ones_for_zero(_as_unsigned(np.remainder)),
    "arith.andi": np.bitwise_and,
    "arith.ori": np.bitwise_or,
    "arith.xori": np.bitwise_xor,
    "arith.shli": np.left_shift,
    "arith.shrsi": np.right_shift,
    "arith.shrui": _as_unsigned(np.right_shift),
    "arith.minsi": np.minimum,
    "arith.maxsi": np.maximum,
    "arith.minui": _as_unsigned(np.minimum),
    "arith.maxui": _as_unsigned(np.maximum),
    "tt.mulhiui": _as_unsigned(high_half),
    "math.absi": np.abs,
}
_BITWISE = ("arith.andi", "arith.ori", "arith.xori")


@builds(*INTEGER)
def integer(op: Operation, _: BuildContext) -> Function:
    function = INTEGER[op.name]
    kind = op.result_types[0]
    if kind.element == "i1" and op.name not in _BITWISE:  # It wraps like any other integer.
        return lambda *operands: (function(*map(signed, operands)) & 1).astype(bool)
    if not kind.shape and op.name in _ON_SCALARS:
        return _ON_SCALARS[op.name]
    return function


_ON_SCALARS: dict[str, Function] = {
    "arith.addi": np.add,
    "arith.subi": np.subtract,
    "arith.muli": np.multiply,
}


def through_torch(function: Function) -> Function:
    """For what numpy lacks."""
    return lambda *operands: function(*(torch.from_numpy(np.array(each)) for each in operands)).numpy()


_ROUNDED: dict[str, Function] = {
    "arith.addf": np.add,
    "arith.subf": np.subtract,
    "arith.mulf": np.multiply,
    "arith.remf": floats.remainder,
    "tt.precise_divf": np.divide,
    "tt.precise_sqrt": np.sqrt,
    "math.sqrt": np.sqrt,
    "math.rsqrt": lambda x: 1 / np.sqrt(x),
    "math.exp": np.exp,
    "math.exp2": np.exp2,
    "math.log": np.log,
    "math.log2": np.log2,
    "math.sin": np.sin,
    "math.cos": np.cos,
    "math.erf": through_torch(torch.erf),
}
EXACT: dict[str, Function] = {
    "arith.negf": np.negative,
    "arith.maxnumf": np.fmax,
    "arith.minnumf": np.fmin,
    "arith.maximumf": np.maximum,
    "arith.minimumf": np.minimum,
    "math.absf": np.abs,
    "math.floor": np.floor,
    "math.ceil": np.ceil,
}
_EXTREMES = ("arith.maxnumf", "arith.maximumf", "arith.minnumf", "arith.minimumf")


@builds(*_ROUNDED, *EXACT)
def floating(op: Operation, _: BuildContext) -> Function:
    if op.name in _EXTREMES:
        return floats.with_ordered_zeros(EXACT[op.name])
    function = EXACT.get(op.name) or _rounded(_ROUNDED[op.name], op)
    if rewrites.FLUSHES not in op.attributes:
        return function
    if op.name == "math.exp2":  # It is the only one here that makes a subnormal of a normal number.
        return lambda x: floats.flushed(function(x))
    return lambda x: function(floats.flushed(x))


def _rounded(function: Function, op: Operation) -> Function:
    element = op.result_types[0].element
    if element not in numbers.NARROW:
        return function
    rounded = numbers.rounder(element)
    return lambda *operands: rounded(function(*operands))


@builds("arith.divf")
def divide(op: Operation, _: BuildContext) -> Function:
    if op.result_types[0].element == "f64":
        return np.divide
    if rewrites.HAS_CONSTANT_DIVISOR in op.attributes:
        return _rounded(floats.quotient_by_constant, op)
    return _rounded(floats.quotient, op)


@builds("math.fma")
def multiply_add(op: Operation, _: BuildContext) -> Function:
    rounded = numbers.rounder(op.result_types[0].element)
    negates_product = rewrites.NEGATES_PRODUCT in op.attributes
    negates_addend = rewrites.NEGATES_ADDEND in op.attributes
    return lambda a, b, c: rounded(
        floats.wide_multiply_add(a, -b if negates_product else b, -c if negates_addend else c)
    )


@builds("tt.clampf")
def clamp(op: Operation, _: BuildContext) -> Function:
    at_least, at_most = (np.maximum, np.minimum) if op.integer("propagateNan") else (np.fmax, np.fmin)
    if rewrites.IS_SYMMETRIC in op.attributes:  # So NaN gives the upper limit, and not the lower one.
        limited = floats.of_magnitudes(at_most)
        return lambda x, low, high: limited(x, high)
    return lambda x, low, high: at_most(at_least(x, low), high)


_ORDERS = (np.less, np.less_equal, np.greater, np.greater_equal)


@builds("arith.cmpi")
def compare_integers(op: Operation, _: BuildContext) -> Function:
    """MLIR numbers them eq, ne, slt, sle, sgt, sge, ult, ule, ugt, uge."""
    predicate = op.integer("predicate")
    if predicate < 2:
        return (np.equal, np.not_equal)[predicate]
    order = _ORDERS[(predicate - 2) % 4]
    kind = op.operand_types[0]
    if predicate >= 6:
        return lambda left, right: order(unsigned(left), unsigned(right))
    if kind.element == "i1":
        return lambda left, right: order(signed(left), signed(right))
    if not kind.shape:
        return order
    everywhere = np.ones((1,) * (1 + len(kind.shape)), bool)
    is_less = order in (np.less, np.less_equal)
    least_gap = 1 if order in (np.less, np.greater) else 0

    def compare(left: Any, right: Any) -> Array:
        # The mask of a whole tile is true everywhere, which the bounds show without a look at any lane.
        if type(left) is Affine and type(right) is Affine:
            gap = right.low - left.high if is_less else left.low - right.high
            if gap >= least_gap:
                return everywhere
        return order(left, right)

    return compare


def _unordered(left: Array, right: Array) -> Array:
    return np.isnan(left) | np.isnan(right)


# In MLIR's order. The first seven are false for NaN, and the rest true.
_FLOAT_PREDICATES: list[Function] = [
    np.equal, np.greater, np.greater_equal, np.less, np.less_equal,
    lambda a, b: (a < b) | (a > b),
    lambda a, b: ~_unordered(a, b),
    lambda a, b: ~((a < b) | (a > b)),
    lambda a, b: ~(a <= b), lambda a, b: ~(a < b), lambda a, b: ~(a >= b), lambda a, b: ~(a > b),
    np.not_equal, _unordered,
]  # fmt: skip


@builds("arith.cmpf")
def compare_floats(op: Operation, _: BuildContext) -> Function:
    return _FLOAT_PREDICATES[op.integer("predicate") - 1]


@builds("arith.select")
def select(op: Operation, _: BuildContext) -> Function:
    rank = len(op.result_types[0].shape)

    def choose(condition: Array, if_true: Any, if_false: Any) -> Any:
        if condition.size == 1:
            return if_true if condition.item() else if_false
        if condition.ndim <= rank:  # One condition for a whole tensor.
            condition = condition.reshape(-1, *(1,) * rank)
        return rearranged(lambda *sides: np.where(condition, sides[0], sides[1]), if_true, if_false)

    return choose
