"""`tl.dot_scaled`: products of the microscaling (MX) formats, whose elements share scales in groups."""

from typing import Any

import ml_dtypes
import numpy as np

from harness.device import numbers
from harness.device.faults import CannotExecute
from harness.device.numbers import Array, unsigned
from harness.device.triton.ir import Operation, Type
from harness.device.triton.launch import Launch
from harness.device.triton.operations.products import matrix_product
from harness.device.triton.operations.registry import BuildContext, Function, builds
from harness.device.triton.values import expanded

_E2M1 = 4
"""In Triton's list of formats. It comes as bytes, two elements to each. The other formats come as floats."""
_E2M1_VALUES = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)
_E8M0_VALUES = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e8m0fnu).astype(np.float32)
_FIRST_WITH_MX = 100


@builds("tt.dot_scaled", needs_launch=True)
def dot_scaled(op: Operation, _: BuildContext) -> Function:
    """Without tensor cores for these formats, Triton scales each operand in 16 bits and multiplies those."""
    *_counts, has_left_scale, has_right_scale = op.integers("operandSegmentSizes")
    left_type, right_type = op.operand_types[:2]
    left_elements = _elements(op, left_type, "a_elem_type", -1 if _flag(op, "lhs_k_pack") else -2)
    right_elements = _elements(op, right_type, "b_elem_type", -2 if _flag(op, "rhs_k_pack") else -1)
    elements = {left_type.element, right_type.element}
    in_16_bits = numbers.rounder("f16" if "f16" in elements else "bf16")
    may_be_native = elements.isdisjoint({"f16", "bf16"})
    is_fast = _flag(op, "fastMath")

    def scaled(rows: Array, scale: Any, kind: Type, is_native: bool) -> Array:
        """`rows` has the summed axis last, as every scale has."""
        factors = expanded(scale, kind.shape)
        if kind.element == "i8":
            exponents = unsigned(factors)
            factors = _E8M0_VALUES[exponents]
            if not is_native:  # The exponent is shifted into place, and its NaN is then selected.
                shifted = (exponents.astype(np.uint32) << 23).view(np.float32)
                factors = in_16_bits(shifted if is_fast else np.where(np.isnan(factors), factors, shifted))
        values = rows * factors.repeat(rows.shape[-1] // factors.shape[-1], axis=-1)
        return values if is_native else in_16_bits(values)

    def product(launch: Launch, programs: Array, left: Any, right: Any, start: Array, *scales: Any) -> Array:
        is_native = may_be_native and launch.card.capability >= _FIRST_WITH_MX
        left = left_elements(left)
        right = right_elements(right)
        if has_left_scale:
            left = scaled(left, scales[0], op.operand_types[3], is_native)
        if has_right_scale:
            right = scaled(right.swapaxes(-1, -2), scales[-1], op.operand_types[-1], is_native)
            right = right.swapaxes(-1, -2)
        return matrix_product(left, right) + start

    return product


def _flag(op: Operation, attribute: str) -> bool:
    return op.attributes[attribute] == "true"


def _elements(op: Operation, kind: Type, attribute: str, packed_axis: int) -> Function:
    """Gives an operand's elements as float32, at their full size."""
    if numbers.is_float(kind.element):
        return lambda values: expanded(values, kind.shape)
    if op.integer(attribute) != _E2M1:
        raise CannotExecute(f"tt.dot_scaled with the format number {op.integer(attribute)}")
    shape = list(kind.shape)
    shape[packed_axis] *= 2

    def unpacked(values: Any) -> Array:
        pairs = unsigned(expanded(values, kind.shape))
        return _E2M1_VALUES[np.stack([pairs & 15, pairs >> 4], axis=packed_axis)].reshape(-1, *shape)

    return unpacked
