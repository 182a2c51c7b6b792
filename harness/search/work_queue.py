"""Hands out a comparison's ops, and searches them with each group of workers.

There is one queue of ops for the whole comparison. Each group of workers has a thread that takes the next op
when it is free, and keeps that op to the end, since the workers hold its compiled kernels and its history.
Threads in other processes take from the same queue, through `comparison/search_processes.py`.
"""

import collections
import contextlib
import math
import os
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, CancelledError, ThreadPoolExecutor, wait
from dataclasses import dataclass
from queue import SimpleQueue
from typing import NamedTuple

from harness.common.errors import HarnessError, first_line
from harness.model.finding import Finding
from harness.model.states import Status
from harness.search.op_result import OpResult, summarise
from harness.search.op_search import OpSearch
from harness.trial.execute import OutOfTime, WorkerGroup

_LAST_CASE_SECONDS = 2.0
"""How long an interrupted run waits for an oracle to return."""

TakeOp = Callable[[], str | None]
"""Returns the name of an op that nobody has begun, or None once there is none."""


class WorkQueue:
    def __init__(self, ops: Iterable[str]) -> None:
        self._waiting = collections.deque(ops)
        self._lock = threading.Lock()

    def take(self) -> str | None:
        with self._lock:
            return self._waiting.popleft() if self._waiting else None


class OpProgress(NamedTuple):
    """How far the search of one op has come."""

    cases: int
    """It still grows while an op's cases go beyond its classes, which can take minutes."""
    visited: int
    planned: int
    """Input classes. An op that leaves its short pass adds to them."""
    is_running: bool


@dataclass(frozen=True)
class SearchProgress:
    ops: dict[str, OpProgress]
    """Those that have begun."""
    regressed: tuple[OpResult, ...]
    """The ops that showed their first regression since the last report, as they stood then."""


class Scheduler:
    """Searches the ops that this process takes from the queue."""

    def __init__(
        self,
        take: TakeOp,
        begin: Callable[[str, WorkerGroup], OpSearch],
        deadline: float,
        interleaves: bool,
        stops_at: Callable[[Finding], bool] | None = None,
    ) -> None:
        """With `interleaves`, a thread holds many ops and runs one input class of each in turn.

        A plain bug in any op then shows early, and a deadline costs each op its last classes instead of some
        ops all of theirs. Without it, a thread finishes an op before it takes the next, which spreads the
        work more evenly. All threads stop once `stops_at` accepts a finding.
        """
        self.searches: list[OpSearch] = []
        self._take = take
        self._begin = begin
        self._deadline = deadline
        self._interleaves = interleaves
        self._stops_at = stops_at
        self._regressed: SimpleQueue[OpResult] = SimpleQueue()
        self._running: dict[WorkerGroup, OpSearch] = {}
        self._reported: set[OpSearch] = set()

    def run(self, groups: Sequence[WorkerGroup], watch: Callable[[SearchProgress], None]) -> None:
        threads = ThreadPoolExecutor(len(groups))
        running = {threads.submit(self._work, group) for group in groups}
        try:
            while running:
                done, running = wait(running, timeout=0.5, return_when=FIRST_EXCEPTION)
                for future in done:
                    future.result()
                watch(self._progress())
        except BaseException:
            self._stop()
            for group in groups:
                group.cancel()
            wait(running, _LAST_CASE_SECONDS)
            raise
        finally:
            threads.shutdown(wait=False)

    def _work(self, group: WorkerGroup) -> None:
        held: dict[OpSearch, Iterator[None]] = {}
        """Each unfinished search, paused between two of its steps."""
        is_endless = math.isfinite(self._deadline)
        latest: OpSearch | None = None
        with contextlib.suppress(OutOfTime):
            while time.monotonic() <= self._deadline:
                turn = _most_urgent(list(held))
                if self._may_take_more(turn, latest) and (name := self._take()):
                    latest = self._begin(name, group)
                    self.searches.append(latest)
                    latest.runner.deadline = self._deadline
                    held[latest] = latest.steps(is_endless)
                    turn = [latest]  # Its first class shows whether it runs changed code.
                if not turn:
                    return
                for search in turn:
                    if time.monotonic() > self._deadline:
                        return
                    self._running[group] = search
                    if not _advance(search, held[search]):
                        del held[search]
                    self._note_regressions(search)

    def _may_take_more(self, urgent: list[OpSearch], latest: OpSearch | None) -> bool:
        """A script's ops are first in the queue. Those that changed are finished before other ops begin."""
        if not (urgent and latest):
            return True
        return self._interleaves and (bool(latest.runner.script_calls) or not _in_scripts(urgent))

    def _note_regressions(self, search: OpSearch) -> None:
        if not search.table.has_regressed or (search in self._reported and not self._stops_at):
            return
        result = summarise(search)
        # The summary keeps no regression of an op that has never returned.
        found = [finding for finding in result.findings if finding.status is Status.REGRESSED]
        if found and search not in self._reported:
            self._reported.add(search)
            self._regressed.put(result)
        if self._stops_at and any(map(self._stops_at, found)):
            self._stop()

    def _stop(self) -> None:
        self._deadline = -math.inf
        for search in self.searches:
            search.runner.deadline = self._deadline

    def _progress(self) -> SearchProgress:
        running = set(self._running.copy().values())
        ops = {
            each.op.name: OpProgress(
                each.runner.cases_run, each.planned - len(each.unvisited), each.planned, each in running
            )
            for each in self.searches
        }
        return SearchProgress(ops, tuple(self._regressed.get() for _ in range(self._regressed.qsize())))


def _advance(search: OpSearch, steps: Iterator[None]) -> bool:
    """Runs one step. False if the search has ended."""
    try:
        next(steps)
    except StopIteration:
        return False
    except (HarnessError, OSError, OutOfTime, CancelledError):
        raise
    except Exception as error:  # A bug of ours in one op must not lose what the others find.
        place = traceback.extract_tb(error.__traceback__)[-1]
        where = f"{os.path.basename(place.filename)}:{place.lineno}"
        search.engine_error = f"{type(error).__name__}: {first_line(str(error))[:200]}, at {where}"
        return False
    return True


def _most_urgent(searches: list[OpSearch]) -> list[OpSearch]:
    """Changed ops get their whole search first, and of those a script's. Spare budget waits for all ops."""
    required = [search for search in searches if not search.finished_required_cases]
    changed = [search for search in required if search.runs_changed_code]
    return _in_scripts(changed) or changed or required or searches


def _in_scripts(searches: list[OpSearch]) -> list[OpSearch]:
    """Those that a script calls, that run changed code, and that have required cases left."""
    return [
        search
        for search in searches
        if search.runner.script_calls and search.runs_changed_code and not search.finished_required_cases
    ]
