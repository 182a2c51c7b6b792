"""What the device reports: faults in a program, and what it cannot execute itself."""

import linecache
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

Site = tuple[int, int]
"""A line of a Triton kernel: an index into its functions, and the distance from that one's first line."""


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
