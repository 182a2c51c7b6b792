"""A changed statement, with the evidence that it needs before it counts as checked."""

from dataclasses import dataclass
from enum import Enum

from harness.changes.marks import Mark

Marks = frozenset[Mark]
"""Any one of them will do."""


class Reason(Enum):
    """Why a change counts as not checked, and what would check it."""

    NOT_REACHED = "no op and no recorded call reaches it. Give a program that does, with --pytest or --script"
    BRANCH = "this function ran, but no input took this branch. Add a test or a script that does"
    UNUSED = "it was set at import, but no code that uses it ran. Add a test or a script that uses it"
    REMOVED = "this method overrode another and was removed. Nothing called it, so add a test that does"
    LOST_NAME = "it uses a name that the change removed or moved, and it did not run. Check that name"
    ORDERING = (
        "it changes how work is ordered on streams or devices, which the emulator cannot judge. Use a GPU"
    )
    PADDING = "Triton leaves a block undefined outside its bounds without `padding_option`. Put that back"
    PLATFORM = "it removes a branch for another card or vendor, which cannot be judged on this one"
    NATIVE = "this native code did not run in any judged call. Add a test or a script that reaches it"
    NATIVE_UNUSED = "no native code that uses it ran. Add a test or a script that reaches some"
    CONDITIONAL = "it is under a preprocessor condition, and nothing shows that it was compiled. Review it"


@dataclass(frozen=True)
class ChangedStatement:
    """A statement, known by its first line."""

    file: str
    symbol: str
    line: int
    needs: tuple[tuple[Marks, Reason], ...]
    """It is checked once a mark of each set has been seen. Otherwise the first that is missing says why."""
