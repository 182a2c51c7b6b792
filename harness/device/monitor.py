"""Whoever runs a program on the device passes a monitor, which sets what is measured and hears of faults.

Each kernel language adds a method for its own launches, in `TritonMonitor` and `CudaMonitor`.
"""

import math

from harness.device.faults import CannotExecute, DeviceFault


class Monitor:
    """Is told what the device does. This one ignores it all."""

    takes_host_tensors = False
    """Whether a launch may have all of its tensors on the host, which a GPU would refuse."""
    traces_writes = False
    """Whether to remember, for each element, which launch wrote it last."""
    work_left = math.inf
    """In lanes times operations, of which the device does a few thousand million a second. Unlike a limit of
    time, it gives the same answer on any machine."""

    @property
    def runs_corners_only(self) -> bool:
        """Whether to run only a grid's corners and a long loop's ends, which have the extreme addresses."""
        return False

    @property
    def undefined_lanes(self) -> float | None:
        """A float to load where a lane strays or is masked without `other`, to see what depends on those."""
        return None

    @property
    def counts_bytes(self) -> bool:
        """Whether to count the distinct bytes that each launch moves, which takes time and memory."""
        return False

    def fault(self, fault: DeviceFault) -> None:
        pass

    def cannot_execute(self, error: CannotExecute) -> None:
        """Called before the error is raised, since a program may catch it."""

    def timed(self) -> None:
        """The program has asked how long some work took."""
