"""A project's tests against both releases: which of them stopped passing, and which the change took away.

The working tree's tests run against both releases. A change can edit those, so the base's own copy has
the last word on whether a test used to pass.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from harness.changes.marks import Mark
from harness.model.finding import REMOVED_TEST, TEST, Finding, finding_id
from harness.model.states import Kind, Status
from harness.programs.pytest_run import TestRun
from harness.recording.model import Recording
from harness.worker.messages import TestEvent, TestState

_FAILURES = (TestState.FAILED, TestState.NOT_COLLECTED)


class TestComparison:
    def __init__(self, runs: Sequence[TestRun]) -> None:
        """`runs` has the working tree's tests on the old and the new release, or on one release alone."""
        self.runs = runs
        self.old = runs[0]
        self.new = runs[-1]
        self._base: TestRun | None = None
        self._base_on_new: TestRun | None = None
        self._in_base: dict[str, str] = {}
        """What the base calls each of its tests, by the test's present id."""

    def confirm(self) -> None:
        """Once the tests have run: those that tell the releases apart run again."""
        if len(self.runs) == 2:
            _run_again(self.old, [test for test in self.old.collected if self._may_be_unfair_to_old(test)])
            passed_before = [test for test in self.new.collected if self._may_be_unfair_to_new(test)]
            self.new.choose(required=passed_before)
            _run_again(self.new, passed_before)
            self._retry_with_late_import()

    @property
    def failing_on_both(self) -> list[str]:
        """Tests, and files that were not collected."""
        return [test for test in self.new.events if all(run.state(test) in _FAILURES for run in self.runs)]

    def _retry_with_late_import(self) -> None:
        """A worker imports its release before conftest.py can set the variables that the import reads.

        Not every package can be imported twice, so this is only for tests that would else be old failures.
        """
        tests = [test for test in self.failing_on_both if test in self.new.collected]
        if not (tests and self.new.sets_environment):
            return
        old = self.old.with_late_import(tests)
        passing = [test for test in tests if old.state(test) is TestState.PASSED]
        if not passing:
            return
        new = self.new.with_late_import(passing)
        for test in passing:
            if new.state(test) in (TestState.PASSED, TestState.FAILED):
                self.old.events[test] = old.outcome(test)
                self.new.events[test] = new.outcome(test)

    def _may_be_unfair_to_old(self, test: str) -> bool:
        states = (self.old.state(test), self.new.state(test))
        is_cut_short = states[0] in (TestState.LEFT_OUT, TestState.CANNOT_RUN)
        return states == (TestState.FAILED, TestState.PASSED) or (
            is_cut_short and states[1] is TestState.FAILED
        )

    def _may_be_unfair_to_new(self, test: str) -> bool:
        return self.old.state(test) is TestState.PASSED and self.new.state(test) is not TestState.PASSED

    def consult_base(self, base: TestRun, on_new: TestRun | None, recording: Recording) -> None:
        """`base` is the base's own tests on the old release. Only those run that could change a verdict.

        With `on_new`, tests that the change removed or switched off run against the new release too.
        `recording` gets the calls of tests that only the base's copy lets the old release run.
        """
        base.run(only=[])
        self._base = base
        self._in_base = _present_ids(base.collected, self.new.collected)
        to_record = {
            theirs
            for test, theirs in self._in_base.items()
            if test not in self.old.collected and self.new.collected.get(test) == base.collected[theirs]
        }
        in_doubt = {theirs for test, theirs in self._in_base.items() if self._is_in_doubt(test)} - to_record
        for wanted, record in ((to_record, recording), (in_doubt, None)):
            if wanted:
                base.run(skip=[test for test in base.collected if test not in wanted], recording=record)
        failing = (
            theirs for test, theirs in self._in_base.items() if self.new.state(test) is TestState.FAILED
        )
        _run_again(base, [theirs for theirs in failing if base.state(theirs) is TestState.LEFT_OUT])
        self._confirm_in_order(base)
        withdrawn = [theirs for test, theirs in self._in_base.items() if self._is_withdrawn(test)]
        passing = [theirs for theirs in withdrawn if base.state(theirs) is TestState.PASSED]
        if on_new and passing:
            on_new.run(only=passing)
            self._base_on_new = on_new

    def consult_unedited_base(self, base: TestRun) -> None:
        """For a base with the same tests. Only one that reads the checkout can end otherwise there."""
        failing = self.failing_on_both
        base.run(only=failing)
        self._base = base
        self._in_base = {test: test for test in self.old.collected}
        if any(base.state(test) is TestState.PASSED for test in failing):
            base.collected = {}  # That run collected only the failing functions.
            base.run(only=[])
            self._confirm_in_order(base)

    def _confirm_in_order(self, base: TestRun) -> None:
        """An old failure that needs the tests before it would pass alone, and so look like a new one."""
        failing = {self._in_base.get(test) for test in self.failing_on_both}
        order = list(base.collected)
        passed = [
            index
            for index, test in enumerate(order)
            if test in failing and base.state(test) is TestState.PASSED
        ]
        if passed:
            before = dict(base.events)
            base.run(skip=order[passed[-1] + 1 :])
            base.events |= {
                test: event for test, event in before.items() if base.state(test) is TestState.LEFT_OUT
            }

    def _is_in_doubt(self, test: str) -> bool:
        """Whether it is not passing now, and the old release has not already passed it."""
        is_settled = self.new.state(test) in (TestState.PASSED, TestState.LEFT_OUT)
        return not is_settled and self.old.state(test) is not TestState.PASSED

    def _in_base_outcome(self, test: str) -> TestEvent | None:
        return self._base.events.get(self._in_base.get(test, "")) if self._base else None

    def _is_withdrawn(self, test: str) -> bool:
        """Whether the base has it, and an edit of the tests keeps it from running."""
        if test not in self._in_base or self.old.state(test) is TestState.PASSED:
            return False
        now = self.new.outcome(test)
        is_off = now.state is TestState.SKIPPED or (
            now.state is TestState.CANNOT_RUN and not now.lacks_module
        )
        before = self._in_base_outcome(test)
        return self.new.lacks(test) or (is_off and before is not None and before.state is TestState.PASSED)

    @property
    def left_out(self) -> int:
        return sum(event.state is TestState.LEFT_OUT for event in self.new.events.values())

    def judged_marks(self) -> frozenset[Mark]:
        """From tests that either release passes, and that ran on the new one."""
        # The tests that were left out would have shown no more of what runs at import.
        marks = set(self.new.import_marks if self.new.unreached else ())
        for test, event in self.new.events.items():
            before = self._before(test)
            if (
                TestState.PASSED in (event.state, before and before.state)
                and event.state is not TestState.LEFT_OUT
            ):
                marks.update(event.marks, before.marks if before else ())
        for event in self._base_on_new.events.values() if self._base_on_new else ():
            marks.update(event.marks if event.state is TestState.PASSED else ())
        return frozenset(marks)

    def _before(self, test: str) -> TestEvent | None:
        """How it fared on the old release, if there is one."""
        if len(self.runs) == 1:
            return None
        own = self._in_base_outcome(test)
        if own and (own.state is TestState.PASSED or test not in self.old.collected):
            return own
        if "::" not in test and any(
            each.startswith((f"{test}::", f"{test}/")) for each in self.old.collected
        ):
            return TestEvent(test, TestState.PASSED)  # A file whose tests were collected.
        return self.old.outcome(test)

    def findings(self) -> Iterator[Finding]:
        replaced = self._replaced_parameter_sets()
        for test in dict.fromkeys([*self.old.collected, *self.new.events, *self._in_base]):
            now = self.new.outcome(test)
            if self._is_withdrawn(test):
                yield self._withdrawn(test)
            elif now.state is not TestState.LEFT_OUT and test not in replaced:
                yield self._compared(test, now)

    def confirmed_regressions(self) -> list[Finding]:
        """After an interruption: the tests that had passed on one side and failed on the other."""
        failed = (test for test, event in self.new.events.items() if event.state is TestState.FAILED)
        return [
            self._compared(each, self.new.outcome(each))
            for each in failed
            if self.old.state(each) is TestState.PASSED
        ]

    def _replaced_parameter_sets(self) -> set[str]:
        """Ids can come from the package, as its tile sizes do. One that gave way to another is no loss."""
        gained = Counter(
            test.partition("[")[0] for test in self.new.collected if test not in self.old.collected
        )
        lost = [test for test in self.old.collected if self.new.lacks(test)]
        count = Counter(test.partition("[")[0] for test in lost)
        return {test for test in lost if gained[function := test.partition("[")[0]] >= count[function]}

    def _compared(self, test: str, now: TestEvent) -> Finding:
        before = self._before(test)
        status = _status(before, now, is_new=self._base is not None and test not in self._in_base)
        if (
            self.old.is_late
            and before
            and before.state is TestState.LEFT_OUT
            and now.state is not TestState.PASSED
        ):
            status = Status.NOT_CHECKED
        summary = _described(now)
        if before and before.state is not now.state:
            summary += f" (before: {before.state})"
        elif before and status is Status.REGRESSED:
            summary += f" (before: {_described(before)})"
            summary += "".join(f"; {name} no longer passes" for name in _lost_subtests(before, now)[:1])
        has_passed = TestState.PASSED in (now.state, before and before.state)
        return _finding(test, "", status, summary, cases=int(has_passed))

    def _withdrawn(self, test: str) -> Finding:
        now = self.new.outcome(test)
        what = "removed or deselected" if self.new.lacks(test) else _described(now)
        before = self._in_base_outcome(test)
        if self._base_on_new is None or before is None or before.state is not TestState.PASSED:
            return _finding(test, REMOVED_TEST, Status.NOT_CHECKED, what, cases=0)
        outcome = self._base_on_new.outcome(self._in_base[test])
        status = {TestState.PASSED: Status.SAME, TestState.FAILED: Status.REGRESSED}.get(
            outcome.state, Status.NOT_CHECKED
        )
        summary = f"{what}; on the new release, the base's copy {_described(outcome)}"
        return _finding(test, REMOVED_TEST, status, summary, cases=int(status is not Status.NOT_CHECKED))


def _run_again(run: TestRun, tests: Sequence[str]) -> None:
    """With the machine to itself and no time limit, in case the two runs got in each other's way."""
    if not tests:
        return
    failed = [test for test in tests if run.state(test) is TestState.FAILED]
    earlier = [
        test for test, event in run.events.items() if event.state in (TestState.PASSED, TestState.FAILED)
    ]
    # The other failures of a function stand if these do.
    others = set(failed).difference(run.some_of_each(failed))
    run.run(only=[test for test in tests if test not in others])
    if others and any(run.state(test) is not TestState.FAILED for test in failed):
        run.run(only=sorted(others))
    # One that passes alone may still fail after the tests before it, as it would under plain pytest.
    recovered = [test for test in failed if run.state(test) is TestState.PASSED]
    if recovered:
        run.run(only=earlier[: max(map(earlier.index, recovered)) + 1])


def _present_ids(base: dict[str, str], present: dict[str, str]) -> dict[str, str]:
    """A test that kept its name, its parameters and its code in another file has only moved."""
    arrived = defaultdict(list)
    for test, digest in reversed(present.items()):
        if test not in base:
            arrived[test.partition("::")[2], digest].append(test)
    found = {}
    for test, digest in base.items():
        moved = arrived[test.partition("::")[2], digest] if test not in present else []
        found[moved.pop() if moved else test] = test
    return found


def _status(old: TestEvent | None, new: TestEvent, is_new: bool) -> Status:
    if old is None:
        if new.state is TestState.PASSED:
            return Status.SAME
        return Status.REGRESSED if new.state in _FAILURES else Status.NOT_CHECKED
    if new.state is TestState.PASSED:
        return Status.FIXED if old.state is TestState.FAILED else Status.SAME
    if old.state is TestState.PASSED:
        return Status.REGRESSED
    if new.state is not TestState.FAILED:
        return Status.NOT_CHECKED
    if old.state is not TestState.FAILED or _lost_subtests(old, new):
        return Status.REGRESSED
    # A new test of a new function fails on the old release too, but for lack of that function.
    fails_otherwise = old.message.partition(":")[0] != new.message.partition(":")[0]
    return Status.REGRESSED if is_new and fails_otherwise else Status.PRE_EXISTING


def _lost_subtests(old: TestEvent, new: TestEvent) -> list[str]:
    return [name for name, passed in new.subtests.items() if not passed and old.subtests.get(name)]


def _described(event: TestEvent) -> str:
    return f"{event.state}: {event.message}" if event.message else str(event.state)


def _finding(test: str, input_class: str, status: Status, summary: str, cases: int) -> Finding:
    # An id must tell apart tests whose names differ only in punctuation.
    name = f"{finding_id(Kind.NUMERICS, 'test')}.{test}"
    gap = status is Status.NOT_CHECKED
    return Finding(
        name, Kind.NUMERICS, test, TEST, input_class, status, summary, cases=cases, expected_gap=gap
    )
