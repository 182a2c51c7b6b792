"""Operations that only move elements."""

from typing import Any

import numpy as np

from harness.device.numbers import Array
from harness.device.triton.ir import Operation
from harness.device.triton.operations import arithmetic
from harness.device.triton.operations.registry import BuildContext, Function, builds
from harness.device.triton.values import Affine, Pointer, expanded, rearranged


@builds("tt.make_range")
def make_range(op: Operation, _: BuildContext) -> Function:
    start = op.integer("start")
    end = op.integer("end")
    stride = 1 if end - start > 1 else 0
    return lambda: Affine(np.array([start]), (stride,), (end - start,), start, end - 1, np.dtype(np.int32))


@builds("tt.splat")
def splat(op: Operation, _: BuildContext) -> Function:
    kind = op.result_types[0]
    rank = len(kind.shape)
    if kind.is_pointer:
        return lambda pointer: Pointer(
            pointer.allocation, Affine.splat(pointer.offsets, rank), pointer.itemsize
        )
    return lambda scalars: arithmetic.splat(scalars, kind)


@builds("tt.unsplat")
def unsplat(op: Operation, _: BuildContext) -> Function:
    return lambda value: rearranged(lambda array: array.reshape(-1), value)


@builds("tt.broadcast")
def broadcast(op: Operation, _: BuildContext) -> Function:
    return lambda value: value  # An axis of size 1 already stands for any size.


@builds("tt.expand_dims")
def expand_dims(op: Operation, _: BuildContext) -> Function:
    axis = op.integer("axis")
    index = (*[slice(None)] * (axis + 1), None)

    def with_axis(value: Any) -> Any:
        if type(value) is Pointer:
            return value._replace(offsets=with_axis(value.offsets))
        return value.with_axis(axis) if type(value) is Affine else value[index]

    return with_axis


@builds("tt.reshape")
def reshape(op: Operation, _: BuildContext) -> Function:
    before = op.operand_types[0].shape
    after = op.result_types[0].shape
    return lambda value: rearranged(lambda array: expanded(array, before).reshape(-1, *after), value)


@builds("tt.trans")
def transpose(op: Operation, _: BuildContext) -> Function:
    order = (0, *(axis + 1 for axis in op.integers("order")))
    return lambda value: rearranged(lambda array: array.transpose(order), value)


@builds("tt.join")
def join(op: Operation, _: BuildContext) -> Function:
    return lambda *pair: rearranged(lambda a, b: np.stack(np.broadcast_arrays(a, b), axis=-1), *pair)


@builds("tt.split")
def split(op: Operation, _: BuildContext) -> Function:
    return lambda value: (rearranged(lambda a: a[..., 0], value), rearranged(lambda a: a[..., -1], value))


@builds("tt.cat")
def concatenate(op: Operation, _: BuildContext) -> Function:
    def joined(*arrays: Array) -> Array:
        programs = max(map(len, arrays))
        full = [
            np.broadcast_to(a, (programs, *kind.shape))
            for a, kind in zip(arrays, op.operand_types, strict=True)
        ]
        return np.concatenate(full, axis=1)

    return lambda *pair: rearranged(joined, *pair)


@builds("tt.gather")
def gather(op: Operation, _: BuildContext) -> Function:
    axis = op.integer("axis")
    source_shape, index_shape = (kind.shape for kind in op.operand_types)

    def gathered(source: Any, index: Any) -> Any:
        inside = expanded(index, index_shape) % source_shape[axis]  # Past the end is undefined.
        return rearranged(
            lambda array: np.take_along_axis(expanded(array, source_shape), inside, axis + 1), source
        )

    return gathered
