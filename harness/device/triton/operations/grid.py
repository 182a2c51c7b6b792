"""What a program knows of its launch, and what it says: ids, barriers, assertions and printing."""

import math
from typing import Any

import numpy as np

from harness.device.faults import FaultKind
from harness.device.numbers import Array, unsigned
from harness.device.triton import breakpoints
from harness.device.triton.ir import Operation
from harness.device.triton.launch import Launch
from harness.device.triton.operations.registry import BuildContext, Function, builds, site_of
from harness.device.triton.values import Pointer


@builds("tt.get_program_id", needs_launch=True)
def program_id(op: Operation, _: BuildContext) -> Function:
    axis = op.integer("axis")

    def position(launch: Launch, programs: Array) -> Array:
        if launch.grid[axis] == 1:
            return np.zeros(1, np.int32)
        return (programs // math.prod(launch.grid[:axis]) % launch.grid[axis]).astype(np.int32)

    return position


@builds("tt.get_num_programs", needs_launch=True)
def num_programs(op: Operation, _: BuildContext) -> Function:
    axis = op.integer("axis")
    return lambda launch, programs: np.array([launch.grid[axis]], np.int32)


@builds("gpu.barrier", "ttg.barrier")
def barrier(op: Operation, _: BuildContext) -> Function:
    return lambda: None  # The threads of one program always run in step here.


@builds("tt.grid_dependency_wait", "tt.grid_dependency_launch_dependents")
def grid_dependency(op: Operation, _: BuildContext) -> Function:
    return lambda: None  # Launches do not overlap here.


@builds("tt.assert", needs_launch=True)
def device_assert(op: Operation, _: BuildContext) -> Function:
    def check(launch: Launch, programs: Array, condition: Array) -> None:
        if not condition.all():
            raise launch.error(f"device-side assert triggered: {op.text('message')}", site_of(op))

    return check


@builds("llvm.intr.assume", needs_launch=True)
def assume(op: Operation, _: BuildContext) -> Function:
    def check(launch: Launch, programs: Array, condition: Array) -> None:
        if not condition.all():
            launch.report(FaultKind.FALSE_HINT, "`tl.assume`", "the condition is false", (site_of(op),))

    return check


@builds("tt.print", needs_launch=True)
def device_print(op: Operation, _: BuildContext) -> Function:
    prefix = op.text("prefix")
    if breakpoints.is_one(prefix):
        return breakpoints.stop_at(op)

    def show(launch: Launch, programs: Array, *values: Any) -> None:
        if launch.is_probe:
            return
        arrays = []
        for value, kind, is_signed in zip(values, op.operand_types, op.integers("isSigned"), strict=True):
            if isinstance(value, Pointer):
                value = np.asarray(value.without_origin().offsets) * value.itemsize
            elif kind.element[0] == "i" and not is_signed:
                value = unsigned(value)
            arrays.append(np.broadcast_to(value, (len(programs), *kind.shape)))
        for row, program in enumerate(programs.tolist()):
            print(f"pid {launch.coordinates(program)}{prefix}", *(array[row] for array in arrays), sep="")

    return show
