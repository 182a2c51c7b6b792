"""Confirms that a regression or a fix is due neither to the order of the calls nor to chance.

The two workers do not make the same calls: one release serves as the reference, and outcomes are reused. A
package that keeps state between calls can therefore differ from an identical copy of itself. So can one
whose results vary by themselves.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from harness.cases import modes
from harness.judge.judgement import Topic
from harness.judge.observations import NEW, OLD, RIGHT_SIDE
from harness.model.states import Fault, State, Status
from harness.suite.loading import Suites
from harness.trial.execute import Executor
from harness.trial.record import Trial
from harness.trial.run import run_trial
from harness.worker.messages import RunRequest
from harness.worker.outcome import Outcome

_RECENT_CALLS = 4
_BY_CHANCE = (Fault.FLAKY, Fault.RACE)
_TRIALS_IN_A_ROW = 5
"""Chance spoils both runs of one release and neither of the other's in at most one trial of 16."""
_MOST_TRIALS = 12
"""A release may fail in every trial, but seldom twice in the same way."""
_FRESH_TRIALS = 3
_SELDOM = "this came back too seldom to tell whether the old release does it too"


class _Claim(NamedTuple):
    """One way in which the releases differ, whatever the case."""

    topic: Topic
    status: Status
    endings: tuple[tuple[State, str], ...]
    """Each side's state and exception."""


@dataclass
class Confirmation:
    """For one op. Each way in which it differs is confirmed once, since that costs two imports."""

    suites: Suites
    executor: Executor
    _confirmed: set[_Claim] = field(default_factory=set)
    _recurred: set[_Claim] = field(default_factory=set)
    _depends_on_order: bool = False
    _flaky_sides: set[int] = field(default_factory=set)

    def confirmed(self, trial: Trial) -> Trial:
        """The trial itself, or else a later one of the same case, whose differences hold."""
        if len(self.executor.sides) == 1 or trial.hung or trial.case.input_class.mode == modes.DEEP:
            return trial
        trial = self._in_fresh_processes(trial)
        self._flaky_sides |= trial.flaky_sides
        return self._if_due_to_state(self._recurring(trial))

    def _recurring(self, trial: Trial) -> Trial:
        """A difference must show in several trials in a row, if the right side may be right by luck."""
        in_a_row = 1
        for _ in range(_MOST_TRIALS):
            claims = self._maybe_by_luck(trial) - self._recurred
            if not claims or trial.hung:
                break
            again = run_trial(self.suites, self.executor, trial.case, repeat=trial.repeated)
            if claims <= _claims(again):
                in_a_row += 1
            else:
                trial, in_a_row = replace(again, ran=again.ran | trial.ran), 1
            if in_a_row == _TRIALS_IN_A_ROW:
                self._recurred |= claims
        return trial

    def _maybe_by_luck(self, trial: Trial) -> set[_Claim]:
        # What varied in one release alone has had the runs of `chance`, and may be too rare to recur.
        tested = {
            topic.aspect
            for topic, result in trial.results.items()
            if result.status in RIGHT_SIDE and result.culprit.fault in _BY_CHANCE
        }
        return {
            claim
            for claim in _claims(trial)
            if RIGHT_SIDE[claim.status] in self._flaky_sides and claim.topic.aspect not in tested
        }

    def _if_due_to_state(self, trial: Trial) -> Trial:
        """A variation that did not come back counts only if fresh processes show it every time.

        A fault in a first call, such as autotuning, does that. A race that showed once does not, and
        the other release may have it just as well.
        """
        doubtful = {
            topic: result
            for topic, result in trial.results.items()
            if topic.aspect in trial.seldom_varied and result.status in RIGHT_SIDE
        }
        if not doubtful:
            return trial
        for earlier in self._histories(trial):
            repeats = (self._after_restart(trial, earlier) for _ in range(_FRESH_TRIALS))
            if all(
                any(again.status(topic) is result.status for topic, result in doubtful.items())
                for again in repeats
            ):
                return trial
        warned = {
            topic: replace(
                result, status=Status.CHANGED, summary=f"{result.summary}; {_SELDOM}", warning=_SELDOM
            )
            for topic, result in doubtful.items()
            if result.status is Status.REGRESSED
        }
        others = {topic: result for topic, result in trial.results.items() if topic not in doubtful}
        return replace(trial, results=others | warned)

    def _after_restart(self, trial: Trial, earlier: Sequence[RunRequest]) -> Trial:
        executor = _AfterRestart(self.executor, earlier)
        known_steady = executor.sides if trial.seldom_varied else ()
        return run_trial(self.suites, executor, trial.case, repeat=trial.repeated, known_steady=known_steady)

    def _in_fresh_processes(self, trial: Trial) -> Trial:
        """The trial itself, or else one in which both releases had made the same earlier calls."""
        claims = _claims(trial)
        if claims <= self._confirmed or trial.flaky_sides:
            return trial
        again = trial
        for earlier in self._histories(trial):
            again = self._after_restart(trial, earlier)
            shown = _claims(again)
            self._confirmed |= shown
            if shown:
                return trial if claims <= shown else again
        self._depends_on_order = True
        return replace(again, ran=again.ran | trial.ran)

    def _histories(self, trial: Trial) -> Iterator[Sequence[RunRequest]]:
        """None at all, then ever more of what the faulty side had run: a stale cache takes earlier calls."""
        is_fix = not any(result.status is Status.REGRESSED for result in trial.results.values())
        history = self.executor.history(OLD if is_fix else NEW)
        yield []
        cases = [request.case.case() for request in history]
        # Diagnosing a case runs it many more times, after it has shown its fault.
        count = len(cases)
        while count and cases[count - 1].key == trial.case.key:
            count -= 1
        own = [
            request for request, case in zip(history[:count], cases, strict=False) if case.op == trial.case.op
        ]
        yield [*own[:1], *own[1:][-_RECENT_CALLS:]] or history[-1:]
        if not self._depends_on_order:  # Once that is known of an op, the long way is not worth its time.
            yield history


def _claims(trial: Trial) -> set[_Claim]:
    return {
        _Claim(topic, result.status, tuple((side.state, side.exception) for side in result.sides))
        for topic, result in trial.results.items()
        if result.status in RIGHT_SIDE and result.culprit.fault not in _BY_CHANCE
    }


class _AfterRestart:
    """An `Executor` that gives both releases fresh processes and the same earlier calls, before the case."""

    def __init__(self, executor: Executor, earlier: Sequence[RunRequest]) -> None:
        self.sides = executor.sides
        self.device = executor.device
        self.architecture = executor.architecture
        self.hangs = executor.hangs
        self.history = executor.history
        self.restart = executor.restart
        self._executor = executor
        self._earlier: Sequence[RunRequest] | None = earlier

    def run(self, sides: Sequence[int], request: RunRequest, reuse: bool = False) -> list[Outcome]:
        if self._earlier is not None and len(sides) == 2:
            self.restart()
            for each in self._earlier:
                self._executor.run(sides, each)
            self._earlier = None
        return self._executor.run(sides, request)
