"""Tensor descriptors, and the copies through them that the card's TMA unit makes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from harness.device.numbers import Array
from harness.device.triton.ir import Operation, Type
from harness.device.triton.launch import Launch
from harness.device.triton.memory import Instruction
from harness.device.triton.operations import atomics, floats
from harness.device.triton.operations.accesses import instruction_of
from harness.device.triton.operations.registry import BuildContext, Function, builds, site_of
from harness.device.triton.values import Descriptor, Pointer, expanded

_PAD_WITH_NAN = 2
_ALIGNMENT = 16
"""In bytes."""
_FIRST_WITH_TMA = 90
"""Older cards use ordinary loads and stores, which have none of its rules."""
_BY_ROWS = ("tt.descriptor_gather", "tt.descriptor_scatter")


@builds("tt.make_tensor_descriptor", needs_launch=True)
def make_descriptor(op: Operation, _: BuildContext) -> Function:
    rank = (len(op.operands) - 1) // 2
    pads_with_nan = "padding" in op.attributes and op.integer("padding") == _PAD_WITH_NAN

    def make(launch: Launch, programs: Array, base: Pointer, *rest: Array) -> Descriptor:
        descriptor = Descriptor(base, rest[:rank], rest[rank:], pads_with_nan)
        in_elements = (base.without_origin().offsets, *descriptor.strides[:-1])
        if launch.card.capability >= _FIRST_WITH_TMA and any(
            (each * base.itemsize % _ALIGNMENT).any() for each in in_elements
        ):
            raise launch.error("a descriptor's base and strides must be multiples of 16 bytes", site_of(op))
        return descriptor

    return make


def _by_program(scalars: Array, rank: int) -> Array:
    return scalars.astype(np.int64).reshape(-1, *(1,) * rank)


def _block(
    launch: Launch, op: Instruction, descriptor: Descriptor, starts: Sequence[Any], is_write: bool
) -> tuple[Pointer, Array]:
    """The pointers of a block, and which of them are accessed.

    A start is a scalar, or for a gather or a scatter a tensor that lists the rows.
    """
    base = descriptor.base
    rank = len(op.shape)
    has_tma = launch.card.capability >= _FIRST_WITH_TMA
    unit = _ALIGNMENT // base.itemsize
    if has_tma and (starts[-1] % unit).any():
        message = "an illegal instruction: a descriptor's block must start at a multiple of 16 bytes"
        raise launch.error(message, op.site)
    if has_tma and is_write and any(np.ndim(start) == 1 and (start < 0).any() for start in starts):
        message = "an illegal instruction: a descriptor's store must not start at a negative index"
        raise launch.error(message, op.site)

    offsets = _by_program(base.offsets, rank)
    inside = np.ones(1, bool)
    for axis, size in enumerate(op.shape):
        start = np.asarray(starts[axis])
        if start.ndim > 1:
            index = expanded(start, (size,)).astype(np.int64)[..., None]
        else:
            index = _by_program(start, rank) + np.arange(size).reshape(-1, *(1,) * (rank - axis - 1))
        offsets = offsets + index * _by_program(descriptor.strides[axis], rank)
        end = _by_program(descriptor.shape[axis], rank)
        within = index < end
        if has_tma and is_write and axis == rank - 1 and (end % unit).any():
            # The card writes whole units of 16 bytes, even where a row ends inside one. Past the end of a
            # storage that does no harm, since allocations are padded to far more.
            padding = index < end + -end % unit
            if base.allocation:
                padding = padding & (offsets < base.allocation.nbytes // base.itemsize)
            within = within | padding
        inside = inside & (index >= 0) & within
    return base._replace(offsets=offsets), inside


def _instruction(op: Operation, value: Type) -> Instruction:
    """A descriptor's block may have more axes of size 1 than the value has."""
    shape = value.shape if op.name in _BY_ROWS else op.operand_types[0].shape
    return instruction_of(op, Type(value.element, shape))


@builds("tt.descriptor_load", "tt.descriptor_gather", needs_launch=True)
def load(op: Operation, _: BuildContext) -> Function:
    result = op.result_types[0]
    instruction = _instruction(op, result)

    def read(launch: Launch, programs: Array, descriptor: Descriptor, *starts: Any) -> Array:
        pointer, inside = _block(launch, instruction, descriptor, starts, is_write=False)
        padding = np.array([np.nan if descriptor.pads_with_nan else 0], instruction.held)
        values = launch.memory.load(instruction, programs, pointer, inside, padding)
        values = values.reshape(-1, *result.shape)
        return floats.to_tf32(values) if descriptor.rounds_to_tf32 else values

    return read


@builds("tt.descriptor_store", "tt.descriptor_reduce", "tt.descriptor_scatter", needs_launch=True)
def store(op: Operation, _: BuildContext) -> Function:
    position = 2 if op.name in _BY_ROWS else 0  # Of the value, among the operands after the descriptor.
    value = op.operand_types[1 + position]
    instruction = _instruction(op, value)
    missing_axes = (1,) * (len(instruction.shape) - len(value.shape))
    update = None
    if op.name == "tt.descriptor_reduce":
        is_unsigned = op.operand_types[0].element.startswith("u")
        update = atomics.update(
            atomics.of_descriptor(op.integer("kind"), is_unsigned), value.element, is_used=False
        )

    def write(launch: Launch, programs: Array, descriptor: Descriptor, *operands: Any) -> None:
        starts = list(operands)
        values = np.asarray(starts.pop(position))
        values = values.reshape(len(values), *missing_axes, *values.shape[1:])
        pointer, inside = _block(launch, instruction, descriptor, starts, is_write=True)
        if update:
            launch.memory.atomic(instruction, programs, pointer, [values], inside, update)
        else:
            launch.memory.store(instruction, programs, pointer, values, inside)

    return write
