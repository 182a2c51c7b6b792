"""Conversions between integers, floats and pointers, and the arithmetic of pointers."""

import numpy as np

from harness.device import numbers
from harness.device.numbers import signed, unsigned
from harness.device.triton.ir import Operation
from harness.device.triton.operations.arithmetic import add
from harness.device.triton.operations.registry import BuildContext, Function, builds
from harness.device.triton.values import Affine, Pointer


@builds("arith.extsi")
def extend_signed(op: Operation, _: BuildContext) -> Function:
    dtype = numbers.in_registers(op.result_types[0].element)
    return lambda value: value.widened() if type(value) is Affine else signed(value).astype(dtype)


@builds("arith.extui")
def extend_unsigned(op: Operation, _: BuildContext) -> Function:
    dtype = numbers.in_registers(op.result_types[0].element)
    return lambda value: unsigned(value).astype(dtype)


@builds("arith.trunci")
def truncate(op: Operation, _: BuildContext) -> Function:
    dtype = numbers.in_registers(op.result_types[0].element)
    if dtype == np.bool_:
        return lambda value: (np.asarray(value) & 1).astype(bool)
    return lambda value: np.asarray(value).astype(dtype)


@builds("arith.extf", "arith.truncf", "tt.fp_to_fp")
def between_floats(op: Operation, _: BuildContext) -> Function:
    source = op.operand_types[0].element
    target = op.result_types[0].element
    if numbers.in_memory(target).itemsize > numbers.in_memory(source).itemsize:
        dtype = numbers.in_registers(target)
        return lambda value: value.astype(dtype, copy=False)
    if "rounding" in op.attributes and op.integer("rounding") == 0:
        return lambda value: numbers.directed(value, target, "rz")
    return numbers.rounder(target)


@builds("arith.sitofp", "arith.uitofp")
def to_float(op: Operation, _: BuildContext) -> Function:
    read = signed if op.name == "arith.sitofp" else unsigned
    target = op.result_types[0].element
    if target not in numbers.NARROW:
        return lambda value: read(value).astype(numbers.in_registers(target))
    rounded = numbers.rounder(target)
    return lambda value: rounded(read(value).astype(np.float64))


@builds("arith.fptosi", "arith.fptoui")
def from_float(op: Operation, _: BuildContext) -> Function:
    dtype = numbers.in_registers(op.result_types[0].element)
    # A GPU has no conversion to fewer than 16 bits. It saturates there, and a store drops the high bits.
    width = max(dtype.itemsize, 2)
    converted = np.dtype(f"{'i' if op.name == 'arith.fptosi' else 'u'}{width}")
    return lambda value: numbers.to_integer(value, converted).astype(dtype)


@builds("tt.bitcast", "arith.bitcast")
def bitcast(op: Operation, _: BuildContext) -> Function:
    source = op.operand_types[0]
    target = op.result_types[0]
    if target.is_pointer:
        itemsize = numbers.in_memory(target.pointee).itemsize
        return lambda pointer: _in_elements_of(pointer, itemsize)
    before = numbers.in_memory(source.element)
    after = numbers.in_memory(target.element)
    held = numbers.in_registers(target.element)
    return lambda value: numbers.from_memory(numbers.to_memory(np.asarray(value), before).view(after), held)


def _in_elements_of(pointer: Pointer, itemsize: int) -> Pointer:
    if pointer.itemsize == itemsize:
        return pointer
    in_bytes = np.asarray(pointer.offsets) * pointer.itemsize
    # A misaligned address faults on a GPU. Here it becomes one that is in no tensor.
    return Pointer(
        pointer.allocation, np.where(in_bytes % itemsize, -(2**40), in_bytes // itemsize), itemsize
    )


@builds("tt.ptr_to_int")
def pointer_to_integer(op: Operation, _: BuildContext) -> Function:
    return lambda pointer: np.asarray(pointer.without_origin().offsets) * pointer.itemsize


@builds("tt.int_to_ptr")
def integer_to_pointer(op: Operation, _: BuildContext) -> Function:
    itemsize = numbers.in_memory(op.result_types[0].pointee).itemsize
    return lambda address: _in_elements_of(Pointer(None, address, 1), itemsize)


@builds("tt.addptr")
def add_to_pointer(op: Operation, _: BuildContext) -> Function:
    """The offset has wrapped in its own width by now, as on a GPU. The sum has 64 bits."""
    if op.operand_types[1].element == "i1":
        return lambda pointer, step: Pointer(
            pointer.allocation, np.add(pointer.offsets, signed(step)), pointer.itemsize
        )
    return lambda pointer, step: Pointer(pointer.allocation, add(pointer.offsets, step), pointer.itemsize)
