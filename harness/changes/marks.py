"""The evidence that changed code ran, and the list that tells a worker which evidence to collect."""

from typing import NamedTuple

from msgspec import Struct

AT_IMPORT = "at import"
"""The line ran while a module was being imported, and not in a call."""
NAMED_BY_KERNEL = "named by a kernel"
"""A launched kernel names the jitted function that starts on this line."""


class Mark(NamedTuple):
    """Something that was seen to run. Without a detail, it is a line that ran in a call."""

    file: str
    """Under the release's root."""
    line: int
    detail: str = ""


class Span(NamedTuple):
    """A part of a statement that can be skipped while its line runs, such as an arm of `a if b else c`."""

    file: str
    start: tuple[int, int]
    end: tuple[int, int]
    """Each as a line and a column."""

    @property
    def mark(self) -> Mark:
        return Mark(self.file, self.start[0], f"from {self.start[1]} to {self.end}")


class Member(NamedTuple):
    """An attribute or a method of a class. An empty name stands for the whole class."""

    file: str
    owner: str
    name: str

    def read_at(self, file: str, line: int) -> Mark:
        """That line ran with a `self` which gets this member from this class."""
        return Mark(file, line, f"on {self.file}::{self.owner}.{self.name}")

    @property
    def called(self) -> Mark:
        """The old release ran this method."""
        return Mark(self.file, 0, f"old {self.owner}.{self.name}")


class KernelArm(NamedTuple):
    """An arm of a conditional expression in a kernel. The compiler keeps no trace of which one it took."""

    span: Span
    function_line: int
    """The first line of the jitted function, which is that of its first decorator."""
    condition: str
    """The source of an expression that is true when the arm is taken."""


class Watchlist(Struct, frozen=True):
    files: tuple[str, ...] = ()
    """Those whose lines are noted."""
    spans: tuple[Span, ...] = ()
    kernel_arms: tuple[KernelArm, ...] = ()
    members: tuple[Member, ...] = ()
    removed_methods: tuple[Member, ...] = ()
    """For the old release: those that the new one no longer has."""
    native_files: tuple[str, ...] = ()
    """The C++ whose lines are noted, by its path in the project."""
