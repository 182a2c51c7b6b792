"""Checks every op's values and memory, sharing the time between them."""

import contextlib
import dataclasses
import itertools
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait

from harness.cases.case import ORDINARY, Case
from harness.checks.numerics.search import OpSearch, OutOfTime
from harness.checks.numerics.trial import Trials
from harness.report.model import Finding, finding_id


def search_all(
    searches: Sequence[OpSearch], saved: Sequence[Case], deadline: float, progress: Callable[[str], None]
) -> None:
    """Searches that share workers take turns on one thread; those with workers of their own run at once."""
    planned = sum(search.unvisited for search in searches)
    lanes: dict[Trials, list[OpSearch]] = {}
    for search in searches:
        search.deadline = deadline
        lanes.setdefault(search.trials, []).append(search)
    threads = ThreadPoolExecutor(max(len(lanes), 1))
    try:
        running = {
            threads.submit(_take_turns, lane, saved, math.isfinite(deadline)) for lane in lanes.values()
        }
        while running:
            progress(f"numerics: {planned - sum(s.unvisited for s in searches)} of {planned} input classes")
            done, running = wait(running, timeout=0.5, return_when=FIRST_EXCEPTION)
            for lane in done:
                lane.result()
    except BaseException:
        for trials in lanes:
            trials.crew.cancel()
        raise
    finally:
        threads.shutdown()


def _take_turns(searches: list[OpSearch], saved: Sequence[Case], endless: bool) -> None:
    """A class at a time, so that a deadline costs each op its last classes instead of some ops all."""
    running = [search.steps(endless) for search in searches]
    with contextlib.suppress(OutOfTime):
        for search, case in itertools.product(searches, saved):
            if case.op == search.op.name:
                search.replay(case)
        while running and time.monotonic() < searches[0].deadline:
            running = [steps for steps in running if next(steps, "finished") != "finished"]


def findings_of(search: OpSearch) -> list[Finding]:
    """An op that never returned in any release was not checked, though each class alone has its excuse."""
    found = search.findings()
    ordinary = next((f for f in found if f.id == finding_id("numerics", f.op, "forward", ORDINARY)), None)
    if any(f.cases for f in found) or not ordinary or ordinary.status in ("regressed", "same"):
        return found
    if ordinary.new is None or ordinary.new.state in ("gap", "unsupported"):
        return found
    return [dataclasses.replace(ordinary, status="not-checked", expected_gap=False)]
