"""What one call did, as seen by the launch hooks. One call runs at a time, so there is one record."""

import math
from dataclasses import dataclass, field
from typing import Any

from harness.model.states import Fault
from harness.worker.comparison_log import ComparisonLog
from harness.worker.work import WorkLog


@dataclass
class CallTrace:
    config: int | None = None
    """The autotune configuration to force; None leaves the choice to the autotuner."""
    configs: int = 1
    emulated: bool = False
    kept_eager: bool = False
    gradient_stops: int = 0
    undefined_lanes: float | None = None
    """What the CPU device is to put in lanes that a load leaves undefined, in place of its usual values."""
    used_tf32: bool = False
    rounds_to: set[str] = field(default_factory=set)
    ran: set[tuple[str, str]] = field(default_factory=set)
    ran_natively: set[str] = field(default_factory=set)
    """The functions of extensions, as `file::name`."""
    faults: dict[Fault, str] = field(default_factory=dict)
    kernels: dict[Any, int] = field(default_factory=dict)
    """Those that the CPU device ran, in order. Each has the most dynamic shared memory that it was given."""
    work_left: float = math.inf
    """For the CPU device, in its own measure."""
    runs_corners_only: bool = False
    tiles: set[int] = field(default_factory=set)
    work: WorkLog | None = None
    """Set while the call's work is being counted."""
    comparisons: ComparisonLog | None = None
    """Set for a call whose comparisons are wanted, in place of its coverage."""

    def reset(self, config: int | None = None) -> None:
        vars(self).update(vars(CallTrace(config)))


TRACE = CallTrace()
