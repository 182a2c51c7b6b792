"""Matrix products."""

import numpy as np

from harness.device import numbers
from harness.device.numbers import Array
from harness.device.triton.ir import Operation
from harness.device.triton.launch import Launch
from harness.device.triton.operations import fp8_sums
from harness.device.triton.operations.registry import BuildContext, Function, builds
from harness.device.triton.values import expanded

_TF32 = 0
_TF32_BITS = np.int32(-(2**13))
_FIRST_WITH_TF32 = 80
_HOPPER = 90


def is_tf32(op: Operation) -> bool:
    has_precision = "inputPrecision" in op.attributes
    return op.operand_types[0].element == "f32" and has_precision and op.integer("inputPrecision") == _TF32


@builds("tt.dot", needs_launch=True)
def dot(op: Operation, _: BuildContext) -> Function:
    left_type, right_type = op.operand_types[:2]
    result = op.result_types[0].element
    asks_for_tf32 = is_tf32(op)
    may_be_imprecise = fp8_sums.applies_to(op)
    rounded = numbers.rounder(result) if numbers.is_float(result) else None

    def product(launch: Launch, programs: Array, left: Array, right: Array, start: Array) -> Array:
        if asks_for_tf32 and launch.card.capability >= _FIRST_WITH_TF32:
            # Tensor cores ignore the last 13 bits: they truncate, and do not round.
            left, right = ((each.view(np.int32) & _TF32_BITS).view(np.float32) for each in (left, right))
        left = expanded(left, left_type.shape)
        right = expanded(right, right_type.shape)
        if rounded is None:  # float64 holds these sums exactly, and has a far quicker product.
            exact = left.astype(np.float64) @ right.astype(np.float64)
            return exact.astype(np.int64).astype(start.dtype) + start
        total = rounded(matrix_product(left, right) + start)
        if may_be_imprecise and launch.card.capability == _HOPPER:
            return np.where(np.isfinite(total), fp8_sums.product(op, left, right, start), total)
        return total

    return product


def matrix_product(left: Array, right: Array) -> Array:
    return _for_blas(left) @ _for_blas(right)


def _for_blas(matrices: Array) -> Array:
    """numpy falls back on a slow loop unless the rows or the columns are contiguous."""
    inner = matrices.strides[-2:]
    return matrices if matrices.itemsize in inner and min(inner) > 0 else np.ascontiguousarray(matrices)
