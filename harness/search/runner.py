"""Has an op's cases tried, each once, and tells the corpus what they showed."""

import math
import time

from harness.cases.case import Case, Validity
from harness.cases.tensors import input_values
from harness.common.errors import UsageError
from harness.model.states import Status
from harness.search.corpus import Corpus
from harness.search.result_table import ResultTable
from harness.search.script_calls import ScriptCalls
from harness.search.seeds.base import Seeds
from harness.trial.confirmation import Confirmation
from harness.trial.execute import MOST_HANGS, Executor, KeepsHanging, OutOfTime
from harness.trial.outcome_cache import OutcomeCache
from harness.trial.prepare import Cost, is_invalid
from harness.trial.record import Trial
from harness.trial.run import run_trial
from harness.worker.messages import RunRequest
from harness.worker.outcome import Outcome
from harness.worker.wire import Packed

_COST_OF_A_PROBE = Cost(work=2e9, seconds=2.0)


class Runner:
    def __init__(
        self,
        seeds: Seeds,
        executor: Executor,
        finds_old_bugs: bool = True,
        verdicts: OutcomeCache | None = None,
    ) -> None:
        """`verdicts` is the old release's cache, which knows the cases that it has been seen to get right."""
        self.seeds = seeds
        self.executor = executor
        self.finds_old_bugs = finds_old_bugs or len(executor.sides) == 1
        self.table = ResultTable(seeds.op)
        self.corpus = Corpus()
        self.script_calls = ScriptCalls.of(seeds.op)
        self.deadline = math.inf
        self.cases_run = 0
        self.trials: dict[str, Trial] = {}
        """By their cases' keys."""
        self._verdicts = verdicts
        self._confirmation = Confirmation(seeds.suites, executor)
        self._probes: dict[str, list[Outcome]] = {}

    @property
    def gave_up(self) -> bool:
        return self.executor.hangs(self.seeds.op.name) >= MOST_HANGS

    def run(self, case: Case, cost: Cost, repeat: bool = False) -> Trial:
        """With `repeat` it also runs with the other poison."""
        key = case.key
        if key not in self.trials:
            self._check_the_time()
            trial = self.table.in_light_of_earlier(self._try(case, cost, repeat))
            self.trials[key] = trial
            self.cases_run += bool(trial.results)
            self.corpus.note(
                trial,
                may_start=not (
                    case.input_class.mode
                    or case.input_class.card
                    or is_invalid(self.seeds.op, case.input_class)
                ),
            )
            if self.script_calls:
                self.script_calls.note(trial)
        return self.trials[key]

    def probe(self, case: Case) -> list[Outcome]:
        """What each release compares, and which tiles it launches.

        Nothing is judged, so no tensor is kept.
        """
        key = case.key
        if key not in self._probes:
            self._check_the_time()
            work, seconds = _COST_OF_A_PROBE
            request = RunRequest(
                Packed(case),
                input_values(case),
                None,
                most_work=work,
                most_seconds=seconds,
                logs_comparisons=True,
            )
            self._probes[key] = self.executor.run(self.executor.sides, request)
            for outcome in self._probes[key]:
                outcome.forward.tensors = {}
                outcome.backward.tensors = {}
        return self._probes[key]

    def _check_the_time(self) -> None:
        if time.monotonic() > self.deadline:
            raise OutOfTime

    def _try(self, case: Case, cost: Cost, repeat: bool) -> Trial:
        if self.table.has_no_reference(case):
            return Trial(case)
        was_right = self._verdicts is not None and self._verdicts.was_right(case)
        gets_reference = self.finds_old_bugs and case.validity is Validity.ALWAYS and not was_right
        try:
            trial = run_trial(
                self.seeds.suites,
                self.executor,
                case,
                repeat=repeat,
                finds_old_bugs=gets_reference,
                known_wrong=self.table.known_wrong(case),
                known_steady=self.table.known_steady(),
                cost=cost,
            )
            trial = self._confirmation.confirmed(trial)
        except KeepsHanging:
            return Trial(case)
        except UsageError:
            if case.validity is Validity.ALWAYS:
                raise
            return Trial(case)  # The suite never promised to take it, so it is no valid call.
        results = trial.results.values()
        if (
            self._verdicts
            and gets_reference
            and trial.is_flawless
            and all(each.status is Status.SAME and each.non_vacuous for each in results)
        ):
            self._verdicts.note_right(case)
        return trial
