"""The search of one op: the first pass, mixtures, the guided mutators, and then feedback from the corpus."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from harness.cases import modes
from harness.cases.case import Case, Validity
from harness.cases.input_class import THRESHOLD, InputClass
from harness.changes.impact import Impact
from harness.judge.judgement import Topic, values_of
from harness.model.finding import MIXED
from harness.model.states import State, Status
from harness.recording import sizes
from harness.search.change_hints import ChangeHints
from harness.search.mutators import FIRST_PASS, GUIDED, SECOND_PASS
from harness.search.mutators.base import USUAL_COST, Hints, Mutator, resizable_seeds
from harness.search.mutators.mixtures import MIXTURES
from harness.search.mutators.thresholds import THRESHOLDS
from harness.search.result_table import BUGS, ResultTable, size
from harness.search.runner import Runner
from harness.search.shrinking import Shrinker
from harness.trial.execute import KeepsHanging
from harness.trial.prepare import UNLIMITED
from harness.trial.record import Trial
from harness.trial.run import run_trial

_SHARE_BESIDE_AN_OLD_BUG = 4


class Visit(NamedTuple):
    mutator: Mutator
    input_class: InputClass


class OpSearch:
    def __init__(
        self,
        runner: Runner,
        forms: Sequence[str] = ("",),
        extra_modes: Sequence[str] = (),
        impact: Impact | None = None,
        change: ChangeHints | None = None,
        saved: Sequence[Case] = (),
    ) -> None:
        """Without `change` no mutator is guided. The `saved` cases, from an earlier report, run first."""
        self._saved = saved
        self.runner = runner
        self.seeds = runner.seeds
        self.op = runner.seeds.op
        self.impact = impact
        """What the change can reach, for as long as a short pass may do."""
        self.finished_required_cases = False
        """True once the fixed set of cases has run. Anything later only uses spare budget."""
        self.engine_error = ""
        """What ended the search early, if that was a bug in the harness."""
        self._is_guided = change is not None and len(runner.executor.sides) == 2
        self._hints = {
            form: Hints(self.seeds, runner.corpus, runner, change or ChangeHints(), form, extra_modes)
            for form in forms
        }
        self._first_pass = [
            visit for hints in self._hints.values() for visit in self._visits(FIRST_PASS, hints)
        ]
        self.unvisited = list(self._first_pass)
        if impact and self.seeds.known_to_run:  # No variation can run more than its calls may.
            self.unvisited = self.unvisited[:1]
        self.planned = len(self.unvisited)
        self._shrinker = Shrinker(runner)

    @property
    def table(self) -> ResultTable:
        return self.runner.table

    @property
    def runs_changed_code(self) -> bool:
        """As far as its recording and its cases have shown."""
        hints = self._hints[""]
        return hints.change.is_run_by(self.seeds.known_to_run, ()) or (
            self.impact is None and hints.runs_changed_code
        )

    def steps(self, endless: bool = False) -> Iterator[None]:
        """Yields after each class, so that a budget can be shared evenly between ops."""
        with contextlib.suppress(KeepsHanging):
            for case in self._saved:
                self._replay(case)
            yield from self._run_first_pass()
            usable = [hints for form, hints in self._hints.items() if not self.table.unusable(form)]
            if self.impact or not usable:
                return
            for hints in usable:
                yield from self._apply(SECOND_PASS, hints)
            for hints in usable if self._is_guided else ():
                yield from self._apply(GUIDED, hints)
                yield from self._follow_feedback(hints)
            self.finished_required_cases = True
            for batch in itertools.count(1) if endless else ():
                self.runner.trials.clear()
                self.runner.corpus.entries.clear()
                for hints in usable:
                    yield from self._apply([MIXTURES], dataclasses.replace(hints, batch=batch))

    def go_deep(self) -> None:
        self.runner.deadline = math.inf  # It was asked for by name, so no budget rules it out.
        if not (self.op.deep and self.op.oracle):
            return
        if self.runner.executor.device == "cuda":
            wanted = [InputClass(mode=modes.DEEP)]
        else:  # Any of its code paths may be the one that launches kernels.
            wanted = [InputClass(mode=modes.PRODUCTION, form=form) for form in self._hints]
        for input_class in wanted:
            if not self.table.unusable(input_class.form):
                self.table.record(self.runner.run(self.seeds.case(input_class, self.op.deep.args), UNLIMITED))

    def _replay(self, case: Case) -> None:
        """Try a case that failed in an earlier run, if the op still has its class."""
        found = case.input_class
        known = found.kind in ("", *self.op.classes, *self.op.refuses) and found.form in self._hints
        is_opt_in = found.mode == modes.DEEP or found.mode in modes.OPT_IN.values()
        is_wanted = not is_opt_in or any(visit.input_class == found for visit in self._first_pass)
        if known and is_wanted and not found.is_beyond_oracles:
            if self.impact:
                self._start_over()
            self.table.record(self.runner.run(case, UNLIMITED))

    def run_only(self, cases: Sequence[Case]) -> None:
        """In place of the search."""
        self._start_over()
        self.unvisited = []
        for case in cases:
            self.table.record(self.runner.run(case, UNLIMITED, repeat=True))

    def _visits(self, mutators: Sequence[Mutator], hints: Hints) -> Iterator[Visit]:
        """With no old release, nothing could tell a fault from a case that is invalid."""
        is_alone = len(self.runner.executor.sides) == 1
        taken = hints.start.input_class.factors.keys() - {"kind", "form"} if hints.start else set()
        for mutator in mutators:
            for chosen in mutator.classes(hints):
                validity = max(mutator.validity, self.seeds.validity_of(chosen))
                if taken.isdisjoint(chosen.factors) and (validity is Validity.ALWAYS or not is_alone):
                    yield Visit(mutator, dataclasses.replace(chosen, form=hints.form))

    def _run_first_pass(self) -> Iterator[None]:
        while self.unvisited:
            visit = self.unvisited[0]
            form = visit.input_class.form
            if self.impact is None:
                self._sweep(visit, self._hints[form])
            elif not self._passes_briefly(visit, self._hints[form], self.impact):
                self._start_over()
                continue
            self.unvisited.remove(visit)
            if visit.input_class.is_ordinary and self.table.unusable(form):
                self.unvisited = [each for each in self.unvisited if each.input_class.form != form]
            yield

    def _apply(self, mutators: Sequence[Mutator], hints: Hints) -> Iterator[None]:
        for visit in self._visits(mutators, hints):
            counted_as = (
                InputClass(MIXED, form=hints.form) if visit.mutator in FIRST_PASS else visit.input_class
            )
            for trial in self._trials(visit, hints):
                if visit.mutator.lists_gaps or trial.is_judged:
                    self._file(trial, counted_as)
                yield

    def _follow_feedback(self, hints: Hints) -> Iterator[None]:
        """A changed line that only some cases reach has met no other dtype, values, layout or size."""
        # The seeds that the guided mutators resized. They may not have run as they are.
        resized = InputClass(THRESHOLD, form=hints.form)
        searched = [
            THRESHOLDS.labelled(each, resized, self.seeds) for each in resizable_seeds(resized, hints)
        ]
        for seed in searched:
            self._file(self.runner.run(seed, USUAL_COST), resized)
        sound = self._beside_an_old_bug(hints)
        for start in itertools.chain(sound, hints.corpus.starts(hints.change, hints.form, searched + sound)):
            yield from self._apply([*FIRST_PASS, *GUIDED], dataclasses.replace(hints, start=start))

    def _beside_an_old_bug(self, hints: Hints) -> list[Case]:
        """Most mutators vary ordinary cases, so an old bug in all of those would hide any new one."""
        if not (self.op.oracle and self.op.classes and hints.corpus.old_was_wrong):
            return []

        def largest(kind: str) -> list[Case]:
            own = InputClass(kind, form=hints.form)
            return sorted(
                (each.case for each in hints.corpus.entries if each.case.input_class == own), key=size
            )[-1:]

        def is_right(case: Case) -> bool:
            """With a reference, which it may not have had, since the releases agreed on it."""
            results = run_trial(self.seeds.suites, self.runner.executor, case).results
            return all(each.status not in BUGS for topic, each in results.items() if not topic.detail)

        if any(map(is_right, largest(""))):
            return []
        named = (case for kind in self.op.classes for case in largest(kind))
        return list(itertools.islice(filter(is_right, named), 1))

    def _trials(self, visit: Visit, hints: Hints, wanted: float | None = None) -> Iterator[Trial]:
        """Of the mutator's cases in this class, until enough have been judged."""
        mutator, input_class = visit
        if wanted is None:
            wanted = math.inf if mutator.share is None else self.seeds.wanted(input_class, mutator.share)
        if hints.start and mutator in FIRST_PASS and sizes.largest(hints.start.args) > sizes.SMALL:
            wanted = 1
        seen: set[str] = set()
        judged = 0
        for seed in mutator.seeds(input_class, hints):
            for case in mutator.mutate(mutator.labelled(seed, input_class, self.seeds), hints):
                if self.runner.gave_up:
                    raise KeepsHanging
                if case.key in seen:
                    continue
                seen.add(case.key)
                # The second case of a class, and every fourth ordinary one, also run with the other poison.
                is_second = judged == min(1, wanted - 1) and mutator.share is not None and not hints.start
                trial = self.runner.run(
                    case, mutator.cost, is_second or (input_class.is_ordinary and judged % 4 == 3)
                )
                yield trial
                judged += _counts(trial)
                if self._may_hide_a_bug(trial) and not self.impact:
                    wanted = max(wanted, self.seeds.cases * _SHARE_BESIDE_AN_OLD_BUG)
                if judged >= wanted or (trial.hung and mutator.share is not None):
                    return

    def _sweep(self, visit: Visit, hints: Hints) -> None:
        for trial in self._trials(visit, hints):
            if trial.case.input_class == visit.input_class and visit.mutator.share is not None:
                self.table.record(trial)
            else:
                self._file(trial, visit.input_class)
        self._shrinker.shrink(visit.input_class)

    def _passes_briefly(self, visit: Visit, hints: Hints, impact: Impact) -> bool:
        """The short pass: one case for the class. False if anything suggests that the op has changed."""
        if visit.mutator.validity is not Validity.ALWAYS:
            return True
        # A script is safe only if each of its calls was checked.
        for trial in self._trials(visit, hints, wanted=math.inf if self.runner.script_calls else 1):
            self.table.record(trial)
            if trial.hung or not all(result.alike for result in trial.results.values()):
                return False
            is_absent = not trial.ran and self.table.unusable(hints.form)
            if trial.results and not (is_absent or impact.misses(trial.ran | self.seeds.known_to_run)):
                return False
        return True

    def _start_over(self) -> None:
        self.impact = None
        self.runner.table = ResultTable(self.op)
        self.unvisited = list(self._first_pass)
        self.planned = len(self.unvisited)

    def _may_hide_a_bug(self, trial: Trial) -> bool:
        """A case that both get wrong shows no regression, so a class with an old bug gets more cases."""
        ordinary = InputClass(form=trial.case.input_class.form)
        return any(
            result.status is Status.PRE_EXISTING and not self.table.explained(ordinary, topic, result.status)
            for topic, result in trial.results.items()
        )

    def _file(self, trial: Trial, counted_as: InputClass) -> None:
        """For a case that may vary several things: its bugs go under the fewest factors that show them."""
        if trial.was_too_costly:
            self.table.note_too_costly(counted_as)
        for topic, result in trial.results.items():
            if result.status not in BUGS:
                self.table.file(counted_as, topic, trial)
            elif not self.table.explained(trial.case.input_class, topic, result.status):
                reduced = trial if trial.hung else self._with_fewest_factors(trial, topic)
                self.table.file(reduced.case.input_class, topic, reduced)
                self._shrinker.shrink(reduced.case.input_class)

    def _with_fewest_factors(self, trial: Trial, topic: Topic) -> Trial:
        found = trial.case.input_class
        for factor in () if found.mode in modes.DEFINING else found.factors:
            if factor not in ("kind", "form"):
                simpler = self.runner.run(self.seeds.without(trial.case, factor), USUAL_COST)
                if simpler.status(topic) is trial.status(topic):
                    trial = simpler
        return trial


def _counts(trial: Trial) -> bool:
    """Not if both releases refused it, as they may small sizes. The class would then have checked nothing."""
    forward = trial.results.get(values_of("forward"))
    if forward and forward.status is Status.NOT_CHECKED:
        return forward.new.state in (State.GAP, State.UNSUPPORTED)
    return bool(trial.results)
