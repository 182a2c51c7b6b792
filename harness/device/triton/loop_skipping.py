"""Skips the middle turns of a long `for` loop, in a launch of which only the addresses matter.

Every integer and pointer must then be what it would have been, or a right kernel could seem to stray. So a
loop qualifies only if each one that it carries grows by the same amount in every turn.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from harness.device import numbers
from harness.device.numbers import Array
from harness.device.triton import ir
from harness.device.triton.values import Pointer

_LEAST_TURNS = 16
_LAST_TURNS = 2
"""A loop that prefetches has its last load in the turn before the last."""
_ADDITIONS = ("arith.addi", "arith.subi", "tt.addptr")
_PURE = ("arith.", "tt.splat", "tt.broadcast", "tt.expand_dims", "tt.make_range", "tt.get_")


def counters_of(loop: ir.Operation) -> list[int] | None:
    """The positions of the carried values that grow steadily. None if the loop cannot be skipped."""
    (body,) = loop.regions[0]
    varying = set(body.arguments)
    # For a value that is a carried one plus a constant amount: that carried one.
    origin = {argument: argument for argument in body.arguments}
    for operation in body.operations:
        moving = [value for value in operation.operands if value in varying]
        if moving or not operation.name.startswith(_PURE):
            varying.update(operation.results)
        is_added_to = operation.name == "arith.addi" or moving == operation.operands[:1]
        if operation.name in _ADDITIONS and is_added_to and len(moving) == 1 and moving[0] in origin:
            origin[operation.results[0]] = origin[moving[0]]

    read = {value for operation in ir.walk([body]) for value in operation.operands}
    carried = zip(body.arguments[1:], body.operations[-1].operands, loop.result_types, strict=True)
    counters = []
    for position, (argument, result, kind) in enumerate(carried):
        if result == argument:
            continue
        if origin.get(result) == argument and kind.element != "i1":
            counters.append(position)
        elif argument in read and (kind.is_pointer or not numbers.is_float(kind.element)):
            return None
    return counters


def skip_ahead(counters: Sequence[int]) -> Callable[..., Any]:
    """A step for the end of a turn. It gives the next index and carried values, from before and after it."""

    def step(index: Array, end: Array, stride: Array, *values: Any) -> Any:
        before = values[: len(values) // 2]
        after = list(values[len(values) // 2 :])
        following = index + stride
        if index.size == end.size == stride.size == 1 and stride[0] > 0:
            turns_left = len(range(int(index[0]), int(end[0]), int(stride[0]))) - 1
            if turns_left > _LEAST_TURNS:
                skipped = turns_left - _LAST_TURNS
                following = _extrapolated(index, following, skipped)
                for position in counters:
                    after[position] = _extrapolated(before[position], after[position], skipped)
        return [following, *after] if after else following

    return step


def _extrapolated(before: Any, after: Any, turns: int) -> Any:
    """It wraps in the value's own width, as the turns themselves would have."""
    if isinstance(after, Pointer):
        return after._replace(offsets=_extrapolated(before.offsets, after.offsets, turns))
    after = np.asarray(after)
    return after + (after - np.asarray(before)) * np.array(turns).astype(after.dtype)
