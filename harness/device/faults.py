"""What the device reports, and whom it reports to."""

import linecache
import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import torch

    from harness.device.memory.footprint import Moved
    from harness.device.numbers import Array
    from harness.device.ptx.kernel import CudaKernel
    from harness.device.triton.kernel import Kernel


class Line(NamedTuple):
    """A line of a kernel's source."""

    file: str
    number: int

    def quoted(self) -> str:
        """As a traceback shows it."""
        return f'  File "{self.file}", line {self.number}\n    {linecache.getline(*self).strip()}'


class FaultKind(Enum):
    STRAY_READ = auto()
    STRAY_WRITE = auto()
    UNINITIALISED = auto()
    FALSE_HINT = auto()
    RACE = auto()
    DIVERGENT_BARRIER = auto()


@dataclass(frozen=True)
class DeviceFault:
    """Something that a GPU would let pass in silence, or with a crash much later."""

    kind: FaultKind
    kernel: str
    what: str
    """The same whatever the sizes are, as in "outside `x`"."""
    detail: str
    lines: tuple[Line, ...]
    """Where it happened. A race has two."""


class CannotExecute(Exception):
    """The kernel is fine as far as anyone knows, and the device lacks an operation or has a bug."""


class DeviceUnavailable(Exception):
    """This machine cannot emulate a GPU. The text says why, and what to do."""


class KernelError(RuntimeError):
    """The kernel would end with an error on a GPU, or never end."""


@dataclass(frozen=True)
class Traffic:
    """What one launch did."""

    moved: "list[tuple[torch.UntypedStorage, Moved]]"
    """Empty unless the monitor counts bytes."""
    sites: frozenset[tuple[int, int]] = frozenset()
    """Of the operations that any program came to."""
    arithmetic: int = 0
    """Operations on floats. A product of matrices counts two for each term."""


@dataclass(frozen=True)
class CudaLaunch:
    """What one launch of a CUDA kernel did."""

    kernel: "CudaKernel"
    shared_bytes: int
    """The dynamic ones."""
    first_runs: "Array | None" = None
    """For each operation: whether it ran, and its first operands. None if the launch was refused."""
    moved: "Sequence[tuple[torch.UntypedStorage, Moved]]" = ()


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

    def launched(self, kernel: "Kernel", traffic: Traffic | None) -> None:
        """`traffic` is None if the grid was empty or the launch failed."""

    def launched_cuda(self, launch: CudaLaunch) -> None:
        pass

    def fault(self, fault: DeviceFault) -> None:
        pass

    def cannot_execute(self, error: CannotExecute) -> None:
        """Called before the error is raised, since a program may catch it."""

    def timed(self) -> None:
        """The program has asked how long some work took."""
