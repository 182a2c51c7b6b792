"""Chooses the workloads that are worth timing on a GPU. It is pure: surveys in, reasons to leave some out.

A workload that asks the same of the GPU in both releases can only have become slower on the host. Host code
is mostly shared, so a change in it is timed in a few of the workloads that run it, and not in all of them.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TypeVar

from harness.changes.files import MODULE_LEVEL
from harness.changes.marks import AT_IMPORT, Mark
from harness.model.report import Source

Key = TypeVar("Key")
UNCHANGED = "no changed code runs (--full times all)"
SHARED = "the kernels are the same, and other workloads time the changed Python (--full times all)"
_MOST_SUSPECTS = 3
"""For one piece of changed code: how many of the workloads that look slower, or faster, are timed."""


@dataclass(frozen=True)
class Survey:
    """What one look at a workload showed. Each pair is of the old release and the new one."""

    ran: tuple[frozenset[str], frozenset[str]]
    """Functions, as `file::name`."""
    marks: frozenset[Mark]
    """The lines and branches of changed files that the new release ran."""
    same_launches: bool | None
    """None if it runs on the host alone, or launches something that cannot be compared."""
    seconds: tuple[float, float]
    """The quickest of a few calls: a hint, and no evidence."""
    least_change: float
    """The seconds by which it must slow down to fail the gate."""

    @property
    def slowdown(self) -> float:
        """As a share of what fails the gate."""
        return (self.seconds[1] - self.seconds[0]) / self.least_change


@dataclass(frozen=True)
class ChangedCode:
    functions: frozenset[str]
    """As `file::name`."""
    lines: frozenset[tuple[str, int]]
    """The file and the first line of each changed statement."""
    is_all: bool
    """False if something else changed too, which any call may use: a constant, native code, a dependency."""


def changed_code(source: Source, lines: Iterable[tuple[str, int]]) -> ChangedCode:
    files = [each for each in source.files if not each.noise]
    return ChangedCode(
        frozenset(f"{each.path}::{symbol}" for each in files for symbol in each.symbols),
        frozenset(lines),
        is_all=not (source.requirements or source.elsewhere)
        and all(each.symbols and MODULE_LEVEL not in each.symbols for each in files),
    )


def left_out(surveys: Mapping[Key, Survey], changed: ChangedCode) -> dict[Key, str]:
    """The workloads that need not be timed, each with the reason."""
    pieces = {key: set(_changed_code_in(survey, changed)) for key, survey in surveys.items()}
    timed = {key for key, survey in surveys.items() if _needs_its_own_timing(survey, bool(pieces[key]))}
    users: dict[Hashable, list[Key]] = defaultdict(list)
    for key in surveys:
        for piece in pieces[key] if key not in timed else ():
            users[piece].append(key)

    def slowdown(key: Key) -> float:
        return surveys[key].slowdown

    for keys in users.values():
        # A fixed cost shows best in the quickest call. One that grows with the input shows in the survey.
        timed.add(min(keys, key=lambda key: surveys[key].seconds[0]))
        timed.update(key for key in sorted(keys, key=slowdown)[:_MOST_SUSPECTS] if slowdown(key) < -1)
        timed.update(key for key in sorted(keys, key=slowdown)[-_MOST_SUSPECTS:] if slowdown(key) > 0.5)
    # The source does not show every way in which a change can reach a call.
    unexplained = sorted((key for key in surveys if not pieces[key]), key=slowdown)
    timed.update(key for key in unexplained[-_MOST_SUSPECTS:] if slowdown(key) > 0.5)
    return {key: SHARED if pieces[key] else UNCHANGED for key in surveys if key not in timed}


def _needs_its_own_timing(survey: Survey, runs_changed_code: bool) -> bool:
    return runs_changed_code if survey.same_launches is None else not survey.same_launches


def _changed_code_in(survey: Survey, changed: ChangedCode) -> Iterator[Hashable]:
    """Its changed functions, those that only one release calls, and its changed lines and branches."""
    old, new = survey.ran
    names = {name for name in old | new if name.partition(".<locals>")[0] in changed.functions}
    yield from names | (old ^ new)
    yield from (mark for mark in survey.marks if mark[:2] in changed.lines and mark.detail != AT_IMPORT)
    if not changed.is_all:
        yield MODULE_LEVEL
