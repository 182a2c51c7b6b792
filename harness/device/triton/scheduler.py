"""Runs a program for a whole grid.

Programs that take the same path run as one group, so that one array operation serves them all. A group splits
where a branch differs between its programs, and groups that reach the same block merge again. A group that
spins on a lock or a flag steps aside until the others have run.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from harness.device.triton.basic_blocks import LAUNCH, PROGRAMS, BasicBlock, Edge, LoweredFunction
from harness.device.triton.launch import Launch
from harness.device.triton.values import Affine, Pointer, merged, taken

SLICE_ELEMENTS = 2**17
"""The grid is taken in slices whose largest value has about this many elements, which stay in the cache."""
_MOST_IDLE_TURNS = 20_000
"""Of waiting loops that count, while nothing in memory changes. Then they are taken to wait for ever."""


@dataclass
class _Group:
    block: BasicBlock
    registers: list[Any]

    @property
    def size(self) -> int:
        return len(self.registers[PROGRAMS])


@dataclass
class _Waiting:
    group: _Group
    at: BasicBlock
    is_stuck: bool
    """Whether its last turn changed nothing, neither in its registers nor in memory."""


def run_grid(program: LoweredFunction, launch: Launch, arguments: Sequence[Any]) -> None:
    slices = _slices(program, launch, arguments)
    waiting: list[_Waiting] = []
    idle_turns = 0
    while True:
        resident = sum(each.group.size for each in waiting)
        # While some programs wait, later ones start beside them, for as long as a GPU would have room.
        fresh = next(slices, None) if resident < launch.card.resident_programs else None
        if fresh is None and not waiting:
            return
        version = launch.memory.version
        groups = [each.group for each in waiting]
        waiting = []
        _run([*groups, fresh] if fresh else groups, launch, waiting)
        if fresh or launch.memory.version != version:
            idle_turns = 0
            continue
        idle_turns += 1
        if waiting and (all(each.is_stuck for each in waiting) or idle_turns > _MOST_IDLE_TURNS):
            loop = waiting[0].at.loop
            assert loop
            count = sum(each.group.size for each in waiting)
            raise launch.error(
                f"deadlock: {count} of {launch.programs} programs wait in a loop that nothing will end",
                loop.site,
            )


def run_function(program: LoweredFunction, count: int, arguments: Sequence[Any]) -> list[Any]:
    """For a function without side effects, on `count` rows of arguments at once."""
    finished = _run([_start(program, None, np.arange(count), arguments)], None, [])
    (group,) = finished
    results = [group.registers[register] for register in program.results]
    rows = group.registers[PROGRAMS]
    if (np.diff(rows) < 0).any():  # Branches have shuffled them.
        return [taken(result, np.argsort(rows)) for result in results]
    return results


def _slices(program: LoweredFunction, launch: Launch, arguments: Sequence[Any]) -> Iterator[_Group]:
    if launch.runs_corners_only:
        x, y, _ = launch.grid
        corners = itertools.product(*({0, size - 1} for size in launch.grid))
        for number in sorted(i + x * (j + y * k) for i, j, k in corners) if launch.programs else ():
            yield _start(program, launch, np.array([number]), arguments)
        return
    size = min(max(SLICE_ELEMENTS // program.largest_tile, 1), 2**14)
    for first in range(0, launch.programs, size):
        yield _start(program, launch, np.arange(first, min(first + size, launch.programs)), arguments)


def _start(
    program: LoweredFunction, launch: Launch | None, programs: Any, arguments: Sequence[Any]
) -> _Group:
    registers = list(program.registers)
    registers[LAUNCH] = launch
    registers[PROGRAMS] = programs
    for register, value in zip(program.entry.parameters, arguments, strict=True):
        registers[register] = value
    return _Group(program.entry, registers)


def _run(groups: list[_Group], launch: Launch | None, waiting: list[_Waiting]) -> list[_Group]:
    """Until every group has ended or is waiting. Returns those that ended."""
    finished = []
    while groups:
        group = groups.pop() if len(groups) == 1 else _take_earliest(groups)
        block = group.block
        registers = group.registers
        if launch:
            launch.enter(block, group.size)
        for step in block.steps:
            inputs = step.inputs
            if len(inputs) == 2:  # Most steps have one or two, and a list of them costs as much as the call.
                result = step.function(registers[inputs[0]], registers[inputs[1]])
            elif len(inputs) == 1:
                result = step.function(registers[inputs[0]])
            else:
                result = step.function(*[registers[register] for register in inputs])
            outputs = step.outputs
            if len(outputs) == 1:
                registers[outputs[0]] = result
            elif outputs:
                for register, value in zip(outputs, result, strict=True):
                    registers[register] = value
            for register in step.last_uses:
                registers[register] = None

        if not block.edges:
            finished.append(group)
        elif block.condition is not None:
            groups += _branch(group, block)
        elif block.loop and launch:
            is_stuck = _is_unchanged(registers, block.edges[0])
            _follow(group, block.edges[0])
            if block.loop.polls or is_stuck:
                waiting.append(_Waiting(group, block, is_stuck))
            else:
                groups.append(group)
        else:
            groups.append(_follow(group, block.edges[0]))
    return finished


def _take_earliest(groups: list[_Group]) -> _Group:
    """Removes the groups at the earliest block, and returns them as one."""
    block = min((group.block for group in groups), key=lambda each: each.position)
    met = [group for group in groups if group.block is block]
    groups[:] = [group for group in groups if group.block is not block]
    if len(met) == 1:
        return met[0]
    counts = [group.size for group in met]
    registers = list(met[0].registers)
    for register in block.live:
        registers[register] = merged([group.registers[register] for group in met], counts)
    return _Group(block, registers)


def _branch(group: _Group, block: BasicBlock) -> list[_Group]:
    assert block.condition is not None
    condition = np.asarray(group.registers[block.condition])
    true = int(np.count_nonzero(condition))
    if true in (0, len(condition)):
        return [_follow(group, block.edges[0 if true else 1])]
    parts = []
    for edge, rows in zip(block.edges, (np.flatnonzero(condition), np.flatnonzero(~condition)), strict=True):
        part = _follow(_Group(block, list(group.registers)), edge)
        for register in edge.target.live:
            part.registers[register] = taken(part.registers[register], rows)
        parts.append(part)
    return parts


def _follow(group: _Group, edge: Edge) -> _Group:
    registers = group.registers
    if edge.arguments:
        values = [registers[register] for register in edge.arguments]
        for register, value in zip(edge.target.parameters, values, strict=True):
            registers[register] = value
    group.block = edge.target
    return group


def _is_unchanged(registers: list[Any], back_edge: Edge) -> bool:
    for parameter, argument in zip(back_edge.target.parameters, back_edge.arguments, strict=True):
        before = registers[parameter]
        after = registers[argument]
        if isinstance(before, Pointer):
            before = before.offsets
            after = after.offsets
        if before is not after and not (
            isinstance(before, np.ndarray | Affine) and np.equal(before, after).all()
        ):
            return False
    return True
