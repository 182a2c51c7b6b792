"""Runs one set of tests against one release, and goes on in a fresh worker after a crash."""

import math
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import msgspec

from harness.changes.marks import Mark
from harness.common.progress import time_left
from harness.model.states import State
from harness.recording import journal
from harness.recording.model import Recording
from harness.worker.messages import (
    ProgramEnded,
    RecordTo,
    Reply,
    RunTests,
    TestEvent,
    TestsCollected,
    TestState,
)
from harness.worker.outcome import Failure
from harness.worker.process import Worker, WorkerFailed

_SAMPLE = 10
_WAIT = 300.0
"""For one test."""
_COLLECTING_WAIT = 1800.0
"""A suite may have hundreds of thousands of parameter sets."""


class TestRun:
    def __init__(
        self, worker: Worker, request: RunTests, progress: Callable[[str], None], deadline: float = math.inf
    ) -> None:
        self.worker = worker
        self.request = request
        self.progress = progress
        self.deadline = deadline
        self.is_late = False
        """Whether a deadline kept some test from running."""
        self.root = "."
        self.unreached: dict[str, dict[str, int]] = {}
        self.import_marks: list[Mark] = []
        """As `TestsCollected` last gave these three."""
        self.collected: dict[str, str] = {}
        """Each test with the digest of its function."""
        self.events: dict[str, TestEvent] = {}
        """The latest of each test, and of each file or folder that was not collected."""
        self.dropped_options: list[str] = []
        self.sets_environment = False
        self.problem = ""
        """Why pytest did not start, or did not finish collecting."""
        self._cancelled = False

    def run(
        self,
        only: Sequence[str] | None = None,
        skip: Sequence[str] = (),
        recording: Recording | None = None,
        share: float = 1.0,
    ) -> None:
        """Their calls into the package are added to `recording`. It may take this `share` of its time."""
        now = time.monotonic()
        deadline = now + share * (self.deadline - now)
        if not self.request.arguments:
            return
        done: list[str] = []
        is_finished = False
        while not is_finished:
            with tempfile.NamedTemporaryFile() as notes:
                request = msgspec.structs.replace(
                    self.request,
                    only=None if only is None else list(only),
                    skip=[*self.request.skip, *skip, *done],
                    record=RecordTo(notes.name, len(recording.calls)) if recording else None,
                )
                is_finished = self._attempt(request, done, deadline)
                if recording:
                    journal.read_into(recording, Path(notes.name))

    def choose(self, **fields: Any) -> None:
        """Sets these fields of the request, for the runs to come."""
        self.request = msgspec.structs.replace(self.request, **fields)

    def restore(self, root: str, collected: dict[str, str], events: dict[str, TestEvent]) -> None:
        """From an earlier run. A test without an event was left out for its cost."""
        self.root = root
        self.collected |= collected
        self.events |= {test: TestEvent(test, TestState.LEFT_OUT) for test in collected} | events

    def forget(self, tests: Iterable[str]) -> None:
        for test in tests:
            del self.collected[test]
            self.events.pop(test, None)

    def with_late_import(self, tests: Sequence[str]) -> "TestRun":
        """Another run of these, in which the tests import the package themselves, as under plain pytest."""
        again = TestRun(
            self.worker,
            msgspec.structs.replace(self.request, imports_again=True),
            self.progress,
            self.deadline,
        )
        again.run(skip=sorted(self.collected.keys() - set(tests)))
        self.is_late |= again.is_late
        return again

    def cancel(self) -> None:
        """From another thread."""
        self._cancelled = True
        self.worker.hang_up()

    def outcome(self, test: str) -> TestEvent:
        """A file or a folder that was not collected stands for the tests in it."""
        place = test
        while place:
            if place in self.events:
                return self.events[place]
            place = place.partition("::")[0] if "::" in place else place.rpartition("/")[0]
        return TestEvent(test, TestState.LEFT_OUT if self.is_late else TestState.MISSING, self.problem)

    def state(self, test: str) -> TestState:
        return self.outcome(test).state

    def by_function(self, tests: Iterable[str]) -> list[list[str]]:
        """Generated tests each have a name of their own, so a function goes by its file and its code."""
        groups = defaultdict(list)
        for test in tests:
            groups[test.partition("::")[0], self.collected.get(test) or test.partition("[")[0]].append(test)
        return list(groups.values())

    def some_of_each(self, tests: Iterable[str]) -> list[str]:
        """The first few parameter sets of each function. One fault can fail thousands of them."""
        return [test for alike in self.by_function(tests) for test in alike[:_SAMPLE]]

    def lacks(self, test: str) -> bool:
        """Whether collecting went well, and found no such test."""
        return test not in self.collected and self.state(test) is TestState.MISSING and not self.problem

    def _attempt(self, request: RunTests, done: list[str], deadline: float) -> bool:
        """False if a test ended its worker, so that others are still to run."""
        if self._cancelled:
            raise CancelledError
        if time.monotonic() >= deadline:
            self.is_late = True
            return True
        self.worker.send(request)
        wait = _COLLECTING_WAIT
        running = ""
        total = 0
        began, done_before = time.monotonic(), len(done)
        try:
            while not isinstance(message := self._next(wait, deadline), ProgramEnded):
                if isinstance(message, TestsCollected):
                    wait = _WAIT
                    began = time.monotonic()
                    self.collected |= message.digests
                    self.root, self.unreached, self.import_marks = (
                        message.root,
                        message.unreached,
                        message.import_marks,
                    )
                    self.dropped_options = message.dropped_options
                    self.sets_environment = message.sets_environment
                    total = len(done) + len(set(request.only or message.digests).difference(request.skip))
                elif isinstance(message, TestEvent) and message.state is TestState.STARTED:
                    running = message.test
                    left = time_left(began, len(done) - done_before, total - done_before)
                    self.progress(f"tests: {running.partition('[')[0]}, {len(done) + 1} of {total}{left}")
                elif isinstance(message, TestEvent):
                    self.events[message.test] = message
                    done += [message.test] if message.test in self.collected else []
                    running = ""
            self.problem = message.failure
            failure = "it ended the whole run of pytest"
        except WorkerFailed as failed:
            if self._cancelled:
                raise CancelledError from None
            if time.monotonic() >= deadline:
                self.is_late = True
                return True
            failure = failed.failure.message
            self.problem = "" if running else failure
        finally:
            self.worker.stop()  # Tests leave their imports and their patches behind.
        if running:
            self.events[running] = TestEvent(running, TestState.FAILED, failure)
            done.append(running)
        return not running

    def _next(self, wait: float, deadline: float) -> Reply:
        left = deadline - time.monotonic()
        if left <= 0:
            raise WorkerFailed(Failure(State.HUNG, "the budget ran out"))
        return self.worker.next_message(min(wait, left))


def run_together(runs: Sequence[tuple[TestRun, Recording | None]]) -> None:
    """Each adds its calls to its recording. On a GPU they take turns, as they could not share its memory."""
    at_once = runs[0][0].worker.pool.device == "cpu"
    with ThreadPoolExecutor(len(runs) if at_once else 1) as threads:
        running = [
            threads.submit(run.run, recording=recording, share=1 if at_once else 1 / (len(runs) - index))
            for index, (run, recording) in enumerate(runs)
        ]
        try:
            for each in running:
                each.result()
        except BaseException:
            for run, _ in runs:
                run.cancel()
            raise
