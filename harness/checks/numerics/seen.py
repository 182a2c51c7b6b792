"""What an op's cases have run so far, which steers the later ones."""

from dataclasses import dataclass, field

from harness.cases.case import Case
from harness.checks.changed_lines import Lines


@dataclass
class Seen:
    ran: set[str] = field(default_factory=set)
    """Functions of the releases, as `file::function`."""
    lines: set[tuple[str, int]] = field(default_factory=set)
    tiles: set[int] = field(default_factory=set)
    runs: list[tuple[Case, Lines]] = field(default_factory=list)
    """The cases that later ones may start from, each with the lines that it ran."""
