"""Removes the copies that nvcc leaves for its assembler to remove. They are a fifth of a typical kernel."""

import itertools
from collections import Counter

from harness.device.ptx.builder import Operation, Slot
from harness.device.ptx.ordering import LABEL


def without_copies(operations: list[Operation], widths: dict[Slot, int]) -> list[Operation]:
    """Where a register is only ever a copy, its users get the original. Each line keeps an operation."""
    definitions = Counter(slot for each in operations for slot in each.results)
    in_loop = _in_loops(operations)
    settled = {
        slot
        for each, repeats in zip(operations, in_loop, strict=True)
        for slot in each.results
        if not repeats
    }
    originals: dict[Slot, Slot] = {}
    kept: list[Operation] = []
    for each, following in zip(operations, [*operations[1:], None], strict=True):
        if each.name == "move" and each.guard is None and following and _is_plain_copy(each, widths):
            (target,), (source,) = each.results, each.sources
            source = originals.get(source, source)
            is_fixed = source < 0 or (definitions[source] == 1 and source in settled and source in widths)
            has_company = following.lines == each.lines and following.name != LABEL
            if definitions[target] == 1 and is_fixed and has_company:
                originals[target] = source
                continue
        kept.append(each)
    for each in kept:
        each.sources = tuple(originals.get(slot, slot) for slot in each.sources)
        each.guard = None if each.guard is None else originals.get(each.guard, each.guard)
    return kept


def _is_plain_copy(move: Operation, widths: dict[Slot, int]) -> bool:
    """As opposed to one that extends its source."""
    width = widths.get(move.results[0])
    return width is not None and width <= min(abs(move.type), abs(move.result_type))


def _in_loops(operations: list[Operation]) -> list[bool]:
    """Whether each lies between a label and a branch back to that."""
    labels: dict[int, int] = {}
    steps = [0] * (len(operations) + 1)
    for index, each in enumerate(operations):
        if each.name == LABEL:
            labels[each.immediate] = index
        elif each.name == "branch" and each.immediate in labels:
            steps[labels[each.immediate]] += 1
            steps[index + 1] -= 1
    return [depth > 0 for depth in itertools.accumulate(steps[:-1])]
