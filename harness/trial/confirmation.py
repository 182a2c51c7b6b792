"""Confirms a regression or a fix with both releases in the same fresh state.

The two workers do not make the same calls: one release serves as the reference, and outcomes are reused. A
package that keeps state between calls can therefore differ from an identical copy of itself.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from harness.cases import modes
from harness.judge.judgement import Result, Topic
from harness.model.states import Fault, Status
from harness.suite.loading import Suites
from harness.trial.execute import Executor
from harness.trial.record import Trial
from harness.trial.run import run_trial
from harness.worker.messages import RunRequest
from harness.worker.outcome import Outcome

_DIFFERENCES = (Status.REGRESSED, Status.FIXED)
_RECENT_CALLS = 4
_BY_CHANCE = (Fault.FLAKY, Fault.RACE)


@dataclass
class Confirmation:
    """For one op. Each way in which it differs is confirmed once, since that costs two imports."""

    suites: Suites
    executor: Executor
    _confirmed: set[tuple[object, ...]] = field(default_factory=set)
    _depends_on_order: bool = False

    def confirmed(self, trial: Trial) -> Trial:
        """The trial itself, or else one in which both releases had made the same earlier calls."""
        claims = {_claim(topic, result) for topic, result in trial.results.items() if _needs_it(result)}
        is_repeatable = not (trial.hung or trial.flaky or trial.case.input_class.mode == modes.DEEP)
        if claims <= self._confirmed or len(self.executor.sides) == 1 or not is_repeatable:
            return trial
        is_fix = not any(result.status is Status.REGRESSED for result in trial.results.values())
        again = trial
        for earlier in self._histories(self.executor.history(0 if is_fix else 1), trial):
            again = run_trial(
                self.suites, _AfterRestart(self.executor, earlier), trial.case, repeat=trial.repeated
            )
            shown = {_claim(topic, result) for topic, result in again.results.items() if _needs_it(result)}
            self._confirmed |= shown
            if shown:
                return trial if claims <= shown else again
        self._depends_on_order = True
        return replace(again, ran=again.ran | trial.ran)

    def _histories(self, history: Sequence[RunRequest], trial: Trial) -> Iterator[Sequence[RunRequest]]:
        """None at all, then ever more of what the faulty side had run: a stale cache takes earlier calls."""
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


def _needs_it(result: Result) -> bool:
    return result.status in _DIFFERENCES and result.culprit.fault not in _BY_CHANCE


def _claim(topic: Topic, result: Result) -> tuple[object, ...]:
    return topic, result.status, *((side.state, side.exception) for side in result.sides)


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
