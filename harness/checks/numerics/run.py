"""Checks every op's values and memory, sharing the time between them."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Sequence

from harness.cases.case import Case
from harness.checks.numerics.search import OpSearch, OutOfTime
from harness.report.model import Finding


def search_all(
    searches: Sequence[OpSearch], saved: Sequence[Case], deadline: float, progress: Callable[[str], None]
) -> None:
    """Ops take turns, so that a deadline costs each of them its last classes instead of some ops all."""
    by_name = {search.op.name: search for search in searches}
    running = {search: search.steps(endless=math.isfinite(deadline)) for search in searches}
    planned = sum(search.unvisited for search in searches)
    for search in searches:
        search.deadline = deadline
    with contextlib.suppress(OutOfTime):
        for case in saved:
            if case.op in by_name:
                by_name[case.op].replay(case)
        while running and time.monotonic() < deadline:
            for search, steps in list(running.items()):
                done = planned - sum(each.unvisited for each in searches)
                progress(f"numerics: {done} of {planned} input classes")
                if next(steps, StopIteration) is StopIteration:
                    del running[search]


def findings_of(search: OpSearch) -> list[Finding]:
    """An op that every release refuses outright was planned and not checked, unlike one refused dtype."""
    found = search.findings()
    ordinary = [f for f in found if (f.kind, f.aspect, f.input_class) == ("numerics", "forward", "ordinary")]
    if any(f.cases for f in found) or not all(f.new and f.new.state == "refused" for f in ordinary):
        return found
    return [dataclasses.replace(f, expected_gap=False) if f in ordinary else f for f in found]
