"""Picks the tests nearest to a change, for a gate to try before all the others that can reach it.

In a large package most changes can reach most tests, by way of a table of ops or a layer that every model
uses. A fault nearly always shows in the few that are about the changed code, and then the rest need not run.
"""

from collections.abc import Iterable, Sequence
from pathlib import Path

from harness.programs.checkout_code import CheckoutCode
from harness.programs.edits import FileEdit
from harness.programs.reach import Reachability

_MANY_FUNCTIONS = 60
"""Fewer test functions fit in the time that they share, so they all run at once."""

Reached = dict[Path, dict[str, Reachability]]


def nearest_tests(
    reached: Reached, code: CheckoutCode, names: Iterable[frozenset[str]], edits: Sequence[FileEdit]
) -> Reached:
    """The same, if that would save little. `names` are those that the change affects, the nearest first."""
    if count_of(reached) <= _MANY_FUNCTIONS:
        return reached
    naming = ({file for file in reached if each & code.source(file).words} for each in names)
    files = next(filter(None, naming), set()) | {each.path for each in edits}
    nearest = {
        file: tests if file in files else dict.fromkeys(tests, Reachability.NONE)
        for file, tests in reached.items()
    }
    return nearest if 0 < count_of(nearest) < count_of(reached) / 2 else reached


def count_of(reached: Reached) -> int:
    return sum(bool(reach) for tests in reached.values() for reach in tests.values())
