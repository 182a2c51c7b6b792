"""The state of one launch, which the operations of the running kernel ask about and report to."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from harness.device.backend.library import TouchedRange
from harness.device.cards import Card
from harness.device.faults import CannotExecute, DeviceFault, FaultKind, KernelError, Line, Site
from harness.device.memory.races import AccessLog
from harness.device.monitor import Monitor
from harness.device.triton.basic_blocks import BasicBlock, LoweredFunction
from harness.device.triton.kernel_source import KernelSource
from harness.device.triton.memory import Memory

_WORK_OF_A_STEP = 8000
_WORK_OF_A_POLL = 20_000
"""Programs take their turns at a lock one by one."""


@dataclass(frozen=True)
class KernelCode:
    """What a launch needs of its kernel."""

    name: str
    sources: KernelSource
    program: LoweredFunction


class Launch:
    def __init__(
        self, kernel: KernelCode, grid: tuple[int, ...], card: Card, monitor: Monitor, is_probe: bool = False
    ) -> None:
        self.kernel = kernel
        self.monitor = monitor
        self.grid = grid
        self.card = card
        self.is_probe = is_probe
        """Whether this is the second run, with poison in masked lanes. It reports and prints nothing."""
        self.programs = max(math.prod(grid), 0)
        self.faults: dict[tuple[FaultKind, str], DeviceFault] = {}
        self.runs_corners_only = monitor.runs_corners_only
        self.blocks: set[BasicBlock] = set()
        """Those that any program has entered."""
        self.arithmetic = 0
        self.touched: list[TouchedRange] = []
        """Once it has run."""
        self.stopped_programs: dict[Site | None, int] = {}
        """For each `breakpoint()`, the program that it stops."""
        self.is_in_debugger = False
        self.log = AccessLog() if self.programs > 1 and not (is_probe or self.runs_corners_only) else None
        self.memory = Memory(self.report, self.describe, self.log)

    def enter(self, block: BasicBlock, programs: int) -> None:
        self.blocks.add(block)
        self.arithmetic += programs * block.arithmetic
        monitor = self.monitor
        monitor.work_left -= len(block.steps) * (
            programs * self.kernel.program.largest_tile + _WORK_OF_A_STEP
        )
        if block.loop and block.loop.polls:
            monitor.work_left -= programs * _WORK_OF_A_POLL
        if monitor.work_left < 0:
            raise CannotExecute("a call this large in good time")

    def coordinates(self, program: int) -> tuple[int, int, int]:
        x, y, _ = self.grid
        return program % x, program // x % y, program // (x * y)

    def describe(self, program: int) -> str:
        return f"program {self.coordinates(program)}"

    def report(self, kind: FaultKind, what: str, detail: str, sites: tuple[Site | None, ...]) -> None:
        if (kind, what) not in self.faults:
            self.faults[kind, what] = DeviceFault(kind, self.kernel.name, what, detail, self.lines(sites))

    def lines(self, sites: Sequence[Site | None]) -> tuple[Line, ...]:
        return tuple(self.kernel.sources.line(site) for site in sites if site)

    def error(self, message: str, site: Site | None) -> KernelError:
        where = "".join(f", line {line.number}" for line in self.lines([site]))
        return KernelError(f"{message} (in {self.kernel.name}{where})")
