"""A kernel in the form that is run: basic blocks of calls on numbered registers."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from harness.device.faults import Site

LAUNCH = 0
PROGRAMS = 1
"""Two registers that every group has: the launch, and its programs' positions in the grid."""
FIRST_VALUE = 2


@dataclass
class Step:
    function: Callable[..., Any]
    inputs: list[int]
    outputs: list[int]
    """With more than one, the function returns a sequence."""
    last_uses: list[int] = field(default_factory=list)
    """Registers to clear afterwards, so that their memory is used again while it is still in the cache."""


@dataclass
class Edge:
    """Goes to a block, copying these registers to its parameters."""

    target: "BasicBlock"
    arguments: list[int] = field(default_factory=list)


@dataclass(eq=False)
class BasicBlock:
    parameters: list[int] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    edges: list[Edge] = field(default_factory=list)
    """None ends the programs. Of two, `condition` takes the first where it is true."""
    condition: int | None = None
    position: int = 0
    """In source order. The earliest group runs first, so those that have parted meet again."""
    live: set[int] = field(default_factory=set)
    """The registers that it or a later block reads, its parameters included."""
    sites: set[Site] = field(default_factory=set)
    arithmetic: int = 0
    """Its operations on floats, for one program."""
    loop: "Loop | None" = None
    """If its edge is the back edge of a `while` loop."""


@dataclass(frozen=True)
class Loop:
    site: Site | None
    polls: bool
    """Whether it has an atomic or a volatile load, and so may be waiting for another program."""


@dataclass
class LoweredFunction:
    entry: BasicBlock
    results: list[int]
    registers: list[Any]
    """As they are at the start, with the constants in place."""
    largest_tile: int
    has_undefined_lanes: bool
    """Whether it has a masked load without `other`."""


def find_live_registers(blocks: list[BasicBlock], results: list[int], constants: set[int]) -> None:
    """Fills in `BasicBlock.live` and `Step.last_uses`."""

    def after(block: BasicBlock) -> set[int]:
        live = set(results) if not block.edges else set()
        for edge in block.edges:
            live |= edge.target.live - set(edge.target.parameters)
            live.update(edge.arguments)
            if block.loop:  # The scheduler looks whether this turn has changed them.
                live.update(edge.target.parameters)
        if block.condition is not None:
            live.add(block.condition)
        return live

    changed = True
    while changed:
        changed = False
        for block in reversed(blocks):
            live = after(block) | {LAUNCH, PROGRAMS}
            for step in reversed(block.steps):
                step.last_uses = [
                    each
                    for each in {*step.inputs, *step.outputs}
                    if each not in live and each not in constants
                ]
                live.difference_update(step.outputs)
                live.update(step.inputs)
            live -= constants
            if live != block.live:
                block.live = live
                changed = True
