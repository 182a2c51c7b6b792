"""What each atomic does to memory. Lanes that share an address take turns, in their order."""

from typing import Any, NamedTuple

import numpy as np

from harness.device import numbers
from harness.device.faults import CannotExecute
from harness.device.numbers import Array, unsigned
from harness.device.triton.memory import Update
from harness.device.triton.operations import floats


class Atomic(NamedTuple):
    ufunc: Any
    """None for an exchange."""
    is_unsigned: bool = False
    flushes: bool = False
    """Whether float32's subnormals count as zero, in the operand and in the result."""


BY_NUMBER = {
    1: Atomic(np.bitwise_and),
    2: Atomic(np.bitwise_or),
    3: Atomic(np.bitwise_xor),
    4: Atomic(np.add),
    5: Atomic(np.add, flushes=True),
    6: Atomic(np.maximum),
    7: Atomic(np.minimum),
    8: Atomic(np.maximum, is_unsigned=True),
    9: Atomic(np.minimum, is_unsigned=True),
    10: Atomic(None),
}
_LEAVES_NORMAL_SUMS = 2.0**-102
"""A float32 sum with a term of at least this size is never subnormal."""
_OF_DESCRIPTORS = {1: np.add, 2: np.fmin, 3: np.fmax, 6: np.bitwise_and, 7: np.bitwise_or, 8: np.bitwise_xor}


def of_descriptor(kind: int, is_unsigned: bool) -> Atomic:
    if kind not in _OF_DESCRIPTORS:
        raise CannotExecute(f"tt.descriptor_reduce of kind {kind}")
    return Atomic(_OF_DESCRIPTORS[kind], is_unsigned)


def update(atomic: Atomic, element: str, is_used: bool) -> Update:
    held = numbers.in_registers(element)
    flushes = atomic.flushes and element == "f32"

    def apply(memory: Array, offsets: Array, values: Array) -> tuple[Array, bool]:
        values = numbers.to_memory(values, memory.dtype)
        if flushes and ((values != 0) & (np.abs(values) < _LEAVES_NORMAL_SUMS)).any():
            return in_turns(memory, offsets, values, floats.flushing(np.add))
        if atomic.is_unsigned:
            memory = unsigned(memory)
            values = unsigned(values)
        if not is_used and atomic.ufunc:
            atomic.ufunc.at(memory, offsets, values)
            return np.zeros(len(offsets), held), True
        return in_turns(memory, offsets, values, atomic.ufunc)

    def in_turns(memory: Array, offsets: Array, values: Array, combine: Any) -> tuple[Array, bool]:
        old = np.empty_like(values)
        before = memory[offsets]
        for lanes in _turns(offsets):
            old[lanes] = memory[offsets[lanes]]
            memory[offsets[lanes]] = combine(old[lanes], values[lanes]) if combine else values[lanes]
        return old.astype(held), not np.array_equal(unsigned(before), unsigned(memory[offsets]))

    return apply


def _turns(offsets: Array) -> list[Array]:
    """The lanes in groups with no address twice: each address's first lane, then its second, and so on."""
    order = np.argsort(offsets, kind="stable")
    positions = np.arange(len(order))
    first = np.maximum.accumulate(np.where(np.diff(offsets[order], prepend=-1) != 0, positions, 0))
    turn = positions - first
    return np.split(order[np.argsort(turn, kind="stable")], np.cumsum(np.bincount(turn))[:-1])


def compare_and_swap(memory: Array, offsets: Array, expected: Array, values: Array) -> tuple[Array, bool]:
    """It compares bits. One lane at a time is quickest here, since a lock has all of them on one address."""
    bits = unsigned(memory)
    touched = dict(zip(offsets.tolist(), bits[offsets].tolist(), strict=True))
    before = dict(touched)
    old = []
    wanted, given = (unsigned(numbers.to_memory(each, memory.dtype)).tolist() for each in (expected, values))
    for offset, if_equal_to, value in zip(offsets.tolist(), wanted, given, strict=True):
        old.append(touched[offset])
        if touched[offset] == if_equal_to:
            touched[offset] = value
    bits[list(touched)] = list(touched.values())
    return np.array(old, bits.dtype).view(memory.dtype).astype(values.dtype), touched != before
