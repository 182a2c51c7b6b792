"""Lays a kernel's basic blocks out so that each comes after all that lead to it, loops apart.

The executor always runs the lanes that are furthest back. In this order, lanes that branched apart therefore
meet again where their branches join, as they do on a card.
"""

import dataclasses

from harness.device.ptx.builder import Operation

LABEL = "label"
"""Stands where a branch may go. Its immediate is the number that branches name it by."""


def for_reconvergence(operations: list[Operation]) -> list[Operation]:
    """The last operation is an exit. In the result, there are no labels, and a branch names an index."""
    blocks: list[list[Operation]] = [[]]
    by_label = {}
    for each in operations:
        if each.name == LABEL:
            blocks += [[]] if blocks[-1] else []
            by_label[each.immediate] = len(blocks) - 1
        else:
            blocks[-1].append(each)
            blocks += [[]] if each.name in ("branch", "exit") else []
    blocks.pop()

    def falls_through(index: int) -> bool:
        return blocks[index][-1].name not in ("branch", "exit") or blocks[index][-1].guard is not None

    def successors(index: int) -> list[int]:
        last = blocks[index][-1]
        return sorted(
            [index + 1] * falls_through(index) + ([by_label[last.immediate]] if last.name == "branch" else [])
        )

    # Reverse postorder. The later successor is visited first, which puts what follows a loop after its body.
    finished = []
    seen = {0}
    pending = [(0, successors(0))]
    while pending:
        index, rest = pending[-1]
        if not rest:
            finished.append(pending.pop()[0])
        elif (following := rest.pop()) not in seen:
            seen.add(following)
            pending.append((following, successors(following)))
    order = finished[::-1]

    ordered: list[Operation] = []
    starts = {}
    jumps = []
    for index, placed_next in zip(order, [*order[1:], None], strict=True):
        starts[index] = len(ordered)
        ordered += blocks[index]
        if ordered[-1].name == "branch":
            jumps.append((ordered[-1], by_label[ordered[-1].immediate]))
        if falls_through(index) and placed_next != index + 1:
            ordered.append(
                dataclasses.replace(ordered[-1], name="branch", results=(), sources=(), guard=None)
            )
            jumps.append((ordered[-1], index + 1))
    for jump, index in jumps:
        jump.immediate = starts[index]
    return ordered


def reaches(operations: list[Operation], start: int, goal: int) -> bool:
    """Whether a thread at one operation of an ordered kernel can come to another."""
    seen = set()
    pending = [start]
    while pending and goal not in seen:
        index = pending.pop()
        if index not in seen:
            seen.add(index)
            each = operations[index]
            pending += [each.immediate] if each.name == "branch" else []
            pending += [index + 1] if each.name not in ("branch", "exit") or each.guard is not None else []
    return goal in seen
