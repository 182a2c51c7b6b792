"""Reductions, scans and other operations that run a function of their own."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from harness.device import numbers
from harness.device.numbers import Array, unsigned
from harness.device.triton import rewrites
from harness.device.triton.ir import Operation
from harness.device.triton.operations import arithmetic
from harness.device.triton.operations.registry import BuildContext, Function, builds
from harness.device.triton.values import expanded

_WARP = 32
"""A histogram has at least one bin for each thread of a warp."""
_UFUNCS: dict[str, Any] = {
    "arith.addf": np.add,
    "arith.mulf": np.multiply,
    "arith.addi": np.add,
    "arith.muli": np.multiply,
    **{
        name: arithmetic.EXACT[name]
        for name in ("arith.maxnumf", "arith.minnumf", "arith.maximumf", "arith.minimumf")
    },
    **{
        name: arithmetic.INTEGER[name]
        for name in ("arith.andi", "arith.ori", "arith.xori", "arith.minsi", "arith.maxsi")
    },
}


def _as_ufunc(op: Operation) -> Any:
    """The ufunc that the combine function is, if any. Narrow floats have none: they round at every step."""
    (block,) = op.regions[0][:1]
    if len(block.operations) != 2 or len(op.operands) != 1:
        return None
    step, result = block.operations
    element = op.operand_types[0].element
    if sorted(step.operands) != block.arguments or result.operands != step.results or element == "i1":
        return None
    if element in numbers.NARROW and step.name not in arithmetic.EXACT:
        return None
    return _UFUNCS.get(step.name)


def _apply(context: BuildContext, arrays: Sequence[Array], captured: Sequence[Array]) -> list[Array]:
    """The operation's function on each element of these arrays, which have one shape."""
    assert context.combine
    shape = arrays[0].shape
    count = math.prod(shape)
    outer = [value if len(value) == 1 else value.repeat(count // shape[0]) for value in captured]
    results = context.combine(count, [*(array.reshape(-1) for array in arrays), *outer])
    return [np.broadcast_to(result, count).reshape(shape) for result in results]


def _operands(op: Operation, values: Sequence[Any]) -> tuple[list[Array], Sequence[Array]]:
    """The tensors at their full size, and the captured scalars."""
    count = len(op.operands)
    programs = max(len(np.asarray(value)) for value in values)
    shape = (programs, *op.operand_types[0].shape)
    return [np.broadcast_to(value, shape) for value in values[:count]], values[count:]


@builds("tt.reduce")
def reduce(op: Operation, context: BuildContext) -> Function:
    axis = op.integer("axis") + 1
    shape = op.operand_types[0].shape
    ufunc = _as_ufunc(op)

    def by_ufunc(value: Any) -> Array:
        array = expanded(value, shape)
        return ufunc.reduce(array, axis=axis, dtype=array.dtype)

    def by_tree(*values: Any) -> Any:
        arrays, captured = _operands(op, values)
        arrays = [np.moveaxis(array, axis, -1) for array in arrays]
        while arrays[0].shape[-1] > 1:  # Sizes are powers of two.
            half = arrays[0].shape[-1] // 2  # As the threads of a warp pair up.
            arrays = _apply(
                context, [*(a[..., :half] for a in arrays), *(a[..., half:] for a in arrays)], captured
            )
        results = [array[..., 0] for array in arrays]
        return results if len(results) > 1 else results[0]

    return by_ufunc if ufunc else by_tree


@builds("tt.scan")
def scan(op: Operation, context: BuildContext) -> Function:
    axis = op.integer("axis") + 1
    direction = -1 if op.attributes["reverse"] == "true" else 1
    ufunc = _as_ufunc(op)

    def scanned(*values: Any) -> Any:
        arrays, captured = _operands(op, values)
        arrays = [np.moveaxis(array, axis, -1)[..., ::direction] for array in arrays]
        if ufunc:
            arrays = [ufunc.accumulate(arrays[0], axis=-1, dtype=arrays[0].dtype)]
        distance = 1
        while not ufunc and distance < arrays[0].shape[-1]:
            earlier = [array[..., :-distance] for array in arrays]
            later = _apply(context, [*earlier, *(array[..., distance:] for array in arrays)], captured)
            arrays = [
                np.concatenate([a[..., :distance], b], axis=-1) for a, b in zip(arrays, later, strict=True)
            ]
            distance *= 2
        results = [np.moveaxis(array[..., ::direction], -1, axis) for array in arrays]
        return results if len(results) > 1 else results[0]

    return scanned


@builds("tt.map_elementwise")
def map_elementwise(op: Operation, context: BuildContext) -> Function:
    """Its function takes `pack` neighbouring elements of each operand at once."""
    pack = op.integer("pack")

    def mapped(*values: Any) -> Any:
        arrays, captured = _operands(op, values)
        shape = arrays[0].shape
        packed = [array.reshape(shape[0], -1, pack)[..., lane] for array in arrays for lane in range(pack)]
        parts = _apply(context, packed, captured)
        results = [
            np.stack(parts[first : first + pack], axis=-1).reshape(shape)
            for first in range(0, len(parts), pack)
        ]
        return results if len(results) > 1 else results[0]

    return mapped


@builds("tt.histogram")
def histogram(op: Operation, _: BuildContext) -> Function:
    (bins,) = op.result_types[0].shape

    def counted(value: Any, mask: Any = True) -> Array:
        values = expanded(value, op.operand_types[0].shape)
        if rewrites.WRAPS in op.attributes:
            values = unsigned(values).astype(np.int64) & (max(bins, _WARP) - 1)
        values, inside = np.broadcast_arrays(values, (values >= 0) & (values < bins) & mask)
        slots = (values + bins * np.arange(len(values))[:, None])[inside]
        return np.bincount(slots, minlength=bins * len(values)).reshape(-1, bins).astype(np.int32)

    return counted
