"""Runs a launch to its end, and then looks for races and for results that depend on masked lanes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from harness.device.backend import graphs
from harness.device.faults import FaultKind, KernelError
from harness.device.memory.footprint import BytesMoved, Footprint
from harness.device.memory.races import Race
from harness.device.triton import scheduler, writes
from harness.device.triton.launch import Launch

_BYTE = np.dtype(np.uint8)


@dataclass(frozen=True)
class Traffic:
    """What one launch did."""

    moved: list[tuple[torch.UntypedStorage, BytesMoved]]
    """Empty unless the monitor counts bytes."""
    sites: frozenset[tuple[int, int]] = frozenset()
    """Of the operations that any program came to."""
    arithmetic: int = 0
    """Operations on floats. A product of matrices counts two for each term."""


def run(launch: Launch, values: list[Any]) -> Traffic:
    memory = launch.memory
    memory.chosen_lanes = launch.monitor.undefined_lanes
    monitor = launch.monitor
    if monitor.counts_bytes or (graphs.has_side_streams() and not launch.runs_corners_only):
        memory.footprint = Footprint()
    if monitor.traces_writes:
        memory.on_write = writes.WriteLog(launch.kernel.name, launch.grid, launch.lines).note
    if launch.kernel.program.has_undefined_lanes and not launch.runs_corners_only:
        memory.saved = {}
    try:
        with np.errstate(all="ignore"):
            scheduler.run_grid(launch.kernel.program, launch, values)
            if launch.log:
                launch.log.check()
                for race in launch.log.races:
                    _report_race(launch, race)
            if memory.has_undefined_lanes and memory.saved and not launch.faults:
                _probe_undefined_lanes(launch, values)
    finally:
        del launch.memory  # It refers back to the launch, and a cycle would keep the tensors alive.
    launch.touched = list(memory.touched())
    moved = memory.footprint.totals() if memory.footprint and monitor.counts_bytes else []
    return Traffic(moved, frozenset().union(*(block.sites for block in launch.blocks)), launch.arithmetic)


def _report_race(launch: Launch, race: Race) -> None:
    earlier = race.earlier
    later = race.later
    detail = (
        f"{launch.describe(earlier.program)} {earlier.kind.value} element {race.element}, and "
        f"{launch.describe(later.program)} {later.kind.value} it, with nothing to order them"
    )
    tensor = race.allocation.tensor
    if own := tensor is not None and race.allocation.in_own_indices(race.element, tensor.itemsize):
        detail += f". It is {own.removeprefix(', which is ')}"
    launch.report(FaultKind.RACE, f"on `{race.allocation.name}`", detail, (earlier.site, later.site))


def _probe_undefined_lanes(launch: Launch, values: list[Any]) -> None:
    """Runs the launch again from the same memory, with poison where a masked load has no `other`."""
    assert launch.memory.saved
    results = {target: target.elements(_BYTE).copy() for target in launch.memory.saved}
    for target, before in launch.memory.saved.items():
        target.elements(_BYTE)[:] = before
    probe = Launch(launch.kernel, launch.grid, launch.card, launch.monitor, is_probe=True)
    probe.memory.poisons_undefined_lanes = True
    probe.memory.saved = {}
    try:
        scheduler.run_grid(launch.kernel.program, probe, values)
        differs = any(
            not np.array_equal(target.elements(_BYTE), result) for target, result in results.items()
        )
    except KernelError:
        differs = True
    finally:
        for target, content in ((probe.memory.saved or {}) | results).items():
            target.elements(_BYTE)[:] = content
        del probe.memory
    if differs:
        detail = "its result depends on lanes that are masked off, which Triton leaves undefined"
        launch.report(
            FaultKind.UNINITIALISED,
            "from a masked load without `other`",
            detail,
            (launch.memory.undefined_lanes,),
        )
