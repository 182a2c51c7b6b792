"""How Hopper's tensor cores add up products of 8-bit floats.

They take 32 products and the running sum at a time, align them to the largest exponent among them, and drop
all but 13 bits after the point, of each term and of their sum. Programs notice: a sum of 4096 positive
products comes out 7% too small. `max_num_imprecise_acc` limits how many products are added in that way.
"""

import ml_dtypes
import numpy as np

from harness.device import numbers
from harness.device.numbers import Array
from harness.device.triton.ir import Operation

_STEP = 32
_FRACTION_BITS = 13
_KEPT_BITS = np.int32(-(2 ** (23 - _FRACTION_BITS)))
_ROWS = 64
"""Of one `wgmma` instruction. Smaller products use other instructions, which add precisely."""
_TERMS_AT_ONCE = 2**17
_SPREAD = 6
"""32 powers of 2**6 add up to less than the next power after their largest."""
_NO_EXPONENT = -100


def applies_to(op: Operation) -> bool:
    """Whether Triton would use those tensor cores for this product on Hopper."""
    left, right = op.operand_types[:2]
    return (
        all(kind.element.startswith("f8") for kind in (left, right))
        and op.result_types[0].element == "f32"
        and "maxNumImpreciseAcc" in op.attributes
        and op.integer("maxNumImpreciseAcc") >= _STEP
        and len(left.shape) == 2
        and left.shape[0] % _ROWS == 0
        and left.shape[1] % _STEP == 0
        and right.shape[1] % 8 == 0
    )


def product(op: Operation, left: Array, right: Array, start: Array) -> Array:
    """`left @ right + start`, for operands at their full size. Only its finite elements are right."""
    depth = left.shape[-1]
    part = op.integer("maxNumImpreciseAcc")
    left_weights = _weights(left, op.operand_types[0].element)
    right_weights = _weights(right, op.operand_types[1].element)

    def added(total: Array, first: int, end: int) -> Array:
        for position in range(first, min(end, depth), _STEP):
            step = slice(position, position + _STEP)
            # One matrix product finds the largest exponent among each element's terms.
            weights = left_weights[..., step] @ right_weights[:, step]
            largest = np.where(weights > 0, (np.frexp(weights)[1] - 1) // _SPREAD, _NO_EXPONENT)
            total = _step(left[..., step], right[:, step], total, largest)
        return total

    if part > depth:
        return added(start, 0, depth)
    for first in range(0, depth, part):
        start = start + added(np.zeros(1, np.float32), first, first + part)
    return start


def _weights(values: Array, element: str) -> Array:
    """2**6 to the power of each exponent, and 0 for a zero. A subnormal has the least normal exponent."""
    exponents = np.maximum(np.frexp(values)[1] - 1, ml_dtypes.finfo(numbers.in_memory(element)).minexp)
    return np.ldexp((values != 0).astype(np.float64), _SPREAD * exponents)


def _step(left: Array, right: Array, total: Array, largest: Array) -> Array:
    exponent = np.maximum(largest, np.where(total != 0, np.frexp(total)[1] - 1, _NO_EXPONENT))
    scale = np.ldexp(np.float32(1), _FRACTION_BITS - exponent)
    units = np.trunc(total * scale)
    programs, rows, columns = units.shape
    left = np.broadcast_to(left, (programs, rows, _STEP))
    right = np.broadcast_to(right, (programs, _STEP, columns))
    count = max(_TERMS_AT_ONCE // (_STEP * columns), 1)
    for program in range(programs):
        for first in range(0, rows, count):
            some = (program, slice(first, first + count))
            terms = np.einsum("mk,kn->kmn", left[some], right[program], order="C")
            terms *= scale[some]
            units[some] += np.trunc(terms, out=terms).sum(0)
    return (units.view(np.int32) & _KEPT_BITS).view(np.float32) / scale
