"""Loads, stores and atomics through pointers."""

from harness.device import numbers
from harness.device.faults import CannotExecute
from harness.device.memory.races import Ordering
from harness.device.triton.ir import Operation, Type
from harness.device.triton.memory import Instruction
from harness.device.triton.operations import atomics
from harness.device.triton.operations.registry import BuildContext, Function, builds, site_of

_ORDERINGS = {
    1: Ordering.NONE,
    2: Ordering.ACQUIRE,
    3: Ordering.RELEASE,
    4: Ordering.ACQUIRE | Ordering.RELEASE,
}
_VOLATILE_CACHE = "cv"  # It fetches again each time.


def instruction_of(op: Operation, value: Type, ordering: Ordering = Ordering.NONE) -> Instruction:
    if value.is_pointer:
        raise CannotExecute("a pointer to pointers")
    return Instruction(
        site_of(op),
        numbers.in_memory(value.element),
        numbers.in_registers(value.element),
        value.shape,
        ordering,
    )


@builds("tt.load", needs_launch=True)
def load(op: Operation, _: BuildContext) -> Function:
    is_volatile = op.attributes.get("isVolatile") == "true" or op.cache_modifier == _VOLATILE_CACHE
    instruction = instruction_of(op, op.result_types[0], Ordering.ACQUIRE if is_volatile else Ordering.NONE)
    return lambda launch, programs, pointer, mask=None, other=None: launch.memory.load(
        instruction, programs, pointer, mask, other
    )


@builds("tt.store", needs_launch=True)
def store(op: Operation, _: BuildContext) -> Function:
    instruction = instruction_of(op, op.operand_types[1])
    return lambda launch, programs, pointer, values, mask=None: launch.memory.store(
        instruction, programs, pointer, values, mask
    )


@builds("tt.atomic_rmw", needs_launch=True)
def read_modify_write(op: Operation, context: BuildContext) -> Function:
    kind = op.result_types[0]
    instruction = instruction_of(op, kind, _ORDERINGS[op.integer("sem")])
    update = atomics.update(atomics.BY_NUMBER[op.integer("atomic_rmw_op")], kind.element, context.is_used)
    return lambda launch, programs, pointer, values, mask=None: launch.memory.atomic(
        instruction, programs, pointer, [values], mask, update
    )


@builds("tt.atomic_cas", needs_launch=True)
def compare_and_swap(op: Operation, _: BuildContext) -> Function:
    instruction = instruction_of(op, op.result_types[0], _ORDERINGS[op.integer("sem")])
    return lambda launch, programs, pointer, *operands: launch.memory.atomic(
        instruction, programs, pointer, list(operands), None, atomics.compare_and_swap
    )
