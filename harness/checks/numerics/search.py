"""Visits every input class of one op, then mixes them, and shrinks what it finds."""

import contextlib
import dataclasses
import itertools
import math
import random
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from hypothesis.strategies import SearchStrategy

from harness.cases import modes, search
from harness.cases.case import Case, InputClass, describe, specs
from harness.cases.tensors import seed_for
from harness.checks.numerics import plan, programs
from harness.checks.numerics.topics import Result, Topic
from harness.checks.numerics.trial import Trial, Trials
from harness.report.model import Finding, Status, finding_id
from harness.suite.loading import suite_mistake
from harness.suite.op import Args, Op
from harness.suite.tensors import Data

BUGS: tuple[Status, ...] = ("regressed", "fixed", "pre-existing")
_ORDER: tuple[Status, ...] = (*BUGS, "changed", "same", "not-checked")
ORDINARY_SHARE = 4
"""The ordinary class and the mixtures each get this many times the cases of another class."""
SHRINK_TRIALS = 30
_MISSES = 16  # Draws that a class may leave unchanged, as transposing does a vector, before it is dropped.
_POOL = 32  # Draws for each case: Hypothesis starts with its smallest examples, and repeats itself.


@dataclass
class _Cell:
    """All that was seen for one topic in one input class."""

    cases: int = 0
    statuses: Counter[Status] = field(default_factory=Counter)
    shown: dict[Status, tuple[Trial, Result]] = field(default_factory=dict)


class OutOfTime(Exception):
    pass


class OpSearch:
    def __init__(self, trials: Trials, op: Op, forms: Sequence[str], seed: int, cases: int) -> None:
        self.trials, self.op, self.forms, self.seed, self.cases = trials, op, forms, seed, cases
        self.deadline = math.inf
        self.ran: set[str] = set()
        self.interpreted = False
        self.shown: dict[str, tuple[Topic, Trial]] = {}
        """What each of `findings()` rests on, by id."""
        self._cells: dict[tuple[InputClass, Topic], _Cell] = {}
        self._unvisited = [each for form in forms for each in plan.classes(op, form)]
        self._remembered: dict[str, Trial] = {}
        self._tuned: set[tuple[str, int]] = set()
        self.largest: Case | None = None
        """The largest ordinary case that launched a kernel."""
        self._pools: dict[str, list[Args]] = {}
        self._hangs = 0

    def steps(self, endless: bool) -> Iterator[None]:
        """Yields after each class or batch, so that a budget can be shared evenly between ops."""
        while self._unvisited and self._hangs < 2:
            input_class = self._unvisited[0]
            self._visit(input_class)
            self._unvisited.remove(input_class)
            if input_class.factors.keys() <= {"form"} and self._unusable(input_class):
                self._unvisited = [each for each in self._unvisited if each.form != input_class.form]
            yield
        for batch in itertools.count() if endless else [0]:
            usable = [form for form in self.forms if not self._unusable(InputClass(form=form))]
            if self._hangs >= 2 or not usable:
                return
            for form in usable:
                self._mix(form, batch)
            yield

    def go_deep(self) -> None:
        self.deadline = math.inf  # It was asked for by name, so no budget rules it out.
        if self.op.deep and self.op.oracle and not self._unusable(InputClass()):
            self._record(
                self._run(plan.make_case(self.op, InputClass(mode=modes.DEEP), self.op.deep.args, self.seed))
            )

    def replay(self, case: Case) -> None:
        """Try a case that failed in an earlier run, if the op still has its class."""
        found = case.input_class
        known = found.kind in ("", *self.op.classes, *self.op.refuses) and found.form in self.forms
        if known and found.mode != modes.DEEP:
            self._record(self._run(case))

    def _run(self, case: Case, repeat: bool = False) -> Trial:
        if case.key not in self._remembered:
            if time.monotonic() > self.deadline:
                raise OutOfTime
            self._remembered[case.key] = trial = self.trials.run(case, repeat)
            self.ran |= trial.ran
            self.interpreted |= trial.interpreted
            self._hangs += trial.hung
            if trial.interpreted and case.input_class.factors.keys() <= {"form"}:
                self.largest = max(case, self.largest or case, key=_size)
        return self._remembered[case.key]

    def _draw(self, strategy: SearchStrategy[Args], name: str, count: int) -> list[Args]:
        try:
            drawn = search.draw(strategy, self._seed(name), count)
            for args in drawn[:1]:
                if "class" not in args:
                    _ = plan.make_case(self.op, InputClass(), dict(args), 0).key
        except Exception as error:
            raise suite_mistake(error, self.trials.suites.paths) from error
        return drawn

    def _pool(self, input_class: InputClass) -> list[Args]:
        """The arguments that classes with the same strategy take their cases from."""
        if (kind := input_class.kind) not in self._pools:
            self._pools[kind] = self._draw(plan.strategy(self.op, input_class), kind, self._pool_size(kind))
        return self._pools[kind]

    def _pool_size(self, kind: str) -> int:
        return self.cases * (_POOL // 4 if kind else _POOL)

    def _seed(self, name: str) -> int:
        return seed_for(self.seed, f"{self.op.name}/{name}")

    def _visit(self, input_class: InputClass) -> None:
        ordinary = input_class.factors.keys() <= {"form"}
        wanted = self.cases * (ORDINARY_SHARE if ordinary else 1)
        simplest, *rest = self._pool(input_class)
        random.Random(self._seed(input_class.name)).shuffle(rest)
        # The simplest case is an edge of its own, and too plain to stand for a layout or a dtype.
        order = [simplest, *rest] if ordinary or (input_class.kind and wanted > 1) else [*rest, simplest]
        seen: set[str] = set()
        for args in order[: wanted + _MISSES]:
            case = plan.make_case(self.op, input_class, args, self.seed)
            if case.key in seen:
                continue
            trial = self._run(
                case, repeat=len(seen) == min(1, wanted - 1) or (ordinary and len(seen) % 4 == 3)
            )
            if trial.results:
                seen.add(case.key)
                self._record(trial)
                if not input_class.mode and input_class.kind not in self.op.refuses:
                    self._visit_configurations(trial)
            if self._may_hide_a_bug(trial):
                wanted = self.cases * ORDINARY_SHARE
            if len(seen) == wanted or trial.hung:
                break
        self._shrink(input_class)

    def _may_hide_a_bug(self, trial: Trial) -> bool:
        """A case that both get wrong shows no regression, so a class with an old bug gets more cases."""
        ordinary = InputClass(form=trial.case.input_class.form)
        return any(
            result.status == "pre-existing" and not self._explained(ordinary, topic, "pre-existing")
            for topic, result in trial.results.items()
        )

    def _visit_configurations(self, trial: Trial) -> None:
        """The first case to reach each number of autotune configurations runs with all of them."""
        found = trial.case.input_class
        if (
            trial.configs == 1
            or (found.form, trial.configs) in self._tuned
            or found.factors.keys() - {"kind", "form"}
        ):
            return
        self._tuned.add((found.form, trial.configs))
        for mode, configs in (
            (modes.OTHER_CONFIGS, range(1, trial.configs)),
            (modes.AUTOTUNING, [modes.TUNE]),
        ):
            for config in configs:
                varied = dataclasses.replace(found, mode=mode)
                self._record_novel(
                    self._run(plan.make_case(self.op, varied, trial.case.args, self.seed, config)), True
                )

    def _mix(self, form: str, batch: int) -> None:
        self._remembered.clear()
        count = self.cases * ORDINARY_SHARE
        for drawn in self._draw(plan.mixtures(self.op, form), f"mix {form} {batch}", 3 * count)[-count:]:
            if self._hangs < 2:
                self._record_novel(
                    self._run(plan.make_case(self.op, drawn["class"], drawn["args"], self.seed))
                )

    def _record_novel(self, trial: Trial, counts_as_class: bool = False) -> None:
        """File a mixed case's bugs under the fewest factors that still show them."""
        shown_as = InputClass(mode=trial.case.input_class.mode, form=trial.case.input_class.form)
        for topic, result in trial.results.items():
            if result.status not in BUGS:
                if result.status != "not-checked":
                    self._file(shown_as if counts_as_class else _mixed(shown_as.form), topic, trial)
            elif not self._explained(trial.case.input_class, topic, result.status):
                reduced = trial if trial.hung else self._fewest_factors(trial, topic)
                self._file(reduced.case.input_class, topic, reduced)
                self._shrink(reduced.case.input_class)

    def _explained(self, mixed: InputClass, topic: Topic, status: Status) -> bool:
        """Whether a class that this one includes already shows the same thing."""
        return any(
            seen == topic and cell.statuses[status] and simpler.factors.items() <= mixed.factors.items()
            for (simpler, seen), cell in self._cells.items()
        )

    def _fewest_factors(self, trial: Trial, topic: Topic) -> Trial:
        for factor in [name for name in trial.case.input_class.factors if name not in ("kind", "form")]:
            case = trial.case
            simpler = self._run(
                plan.make_case(self.op, case.input_class.without(factor), case.args, self.seed, case.config)
            )
            if simpler.status(topic) == trial.status(topic):
                trial = simpler
        return trial

    def _record(self, trial: Trial) -> None:
        for topic in trial.results:
            self._file(trial.case.input_class, topic, trial)

    def _file(self, input_class: InputClass, topic: Topic, trial: Trial) -> None:
        cell, result = self._cells.setdefault((input_class, topic), _Cell()), trial.results[topic]
        cell.cases += result.demanding and result.status != "not-checked"
        cell.statuses[result.status] += 1
        shown = cell.shown.get(result.status)
        if shown is None or _preference(trial, result) < _preference(*shown):
            cell.shown[result.status] = (trial, result)

    def _shrink(self, input_class: InputClass) -> None:
        for (seen, topic), cell in list(self._cells.items()):
            for status in BUGS:
                if seen == input_class and status in cell.shown and not cell.shown[status][0].hung:
                    with contextlib.suppress(OutOfTime):
                        self._shrink_one(cell, topic, status)

    def _shrink_one(self, cell: _Cell, topic: Topic, status: Status) -> None:
        """The predicate is the status itself, so that a new bug cannot shrink into an old one."""
        start = cell.shown[status][0].case
        budget = len(self._remembered) + SHRINK_TRIALS

        def fails(args: Args) -> bool:
            case = dataclasses.replace(start, args=args)
            affordable = (
                len(self._remembered) < budget and self._hangs < 2 and time.monotonic() < self.deadline
            )
            trial = self._run(case) if affordable else self._remembered.get(case.key)
            if trial is None or trial.status(topic) != status:
                return False
            if _preference(trial, trial.results[topic]) < _preference(*cell.shown[status]):
                cell.shown[status] = (trial, trial.results[topic])
            return True

        kind, pool = start.input_class.kind, self._pool(start.input_class)
        if not fails(pool[0]):
            # Straight to the case that is known to fail, if Hypothesis will come to it.
            known = (
                {repr(args): False for args in pool[: pool.index(start.args)]} if start.args in pool else {}
            )
            strategy = plan.strategy(self.op, start.input_class)
            search.shrink(strategy, self._seed(kind), self._pool_size(kind), _settled(fails, known))
        if self.op.program:
            budget = len(self._remembered) + SHRINK_TRIALS
            programs.shorten(cell.shown[status][0].case.args, self.op.program, fails)

    def _unusable(self, ordinary: InputClass) -> bool:
        """Whether no release can run the op here at all; then no other class is worth trying."""
        cell = self._cells.get((ordinary, ("numerics", "forward", "")))
        results = [result for _, result in cell.shown.values()] if cell else []
        absent = all(
            side is None or side.state in ("unsupported", "gap") for r in results for side in (r.old, r.new)
        )
        return bool(results) and absent

    def findings(self) -> list[Finding]:
        found = []
        for (input_class, topic), cell in self._cells.items():
            # An old bug stays visible beside a new one; otherwise the weightiest status speaks for the class.
            statuses = [status for status in _ORDER if status in cell.shown]
            if "regressed" in statuses:
                statuses = [status for status in statuses if status in ("regressed", "pre-existing")]
            else:
                statuses = ["pre-existing"] if "pre-existing" in statuses else statuses[:1]
            found += [
                self._finding(input_class, topic, cell, status, status != statuses[0]) for status in statuses
            ]
        reason = "not run: the op hung twice" if self._hangs >= 2 else "not run: the run ended first"
        for input_class in self._unvisited:
            if not any(seen == input_class for seen, _ in self._cells) and input_class.factors.keys() <= {
                "kind",
                "form",
            }:
                name = finding_id("numerics", self.op.name, "forward", input_class.name)
                found.append(
                    Finding(
                        name, "numerics", self.op.name, "forward", input_class.name, "not-checked", reason
                    )
                )
        return found

    @property
    def unvisited(self) -> int:
        return len(self._unvisited)

    def _finding(
        self, input_class: InputClass, topic: Topic, cell: _Cell, status: Status, second: bool
    ) -> Finding:
        (kind, aspect, detail), (trial, result) = topic, cell.shown[status]
        summary, invalid = result.summary, input_class.kind in self.op.refuses
        if status == "same" and not cell.cases and not invalid and not detail:
            summary += "; an all-zero result would pass too, so it counts as no coverage"
        if (
            input_class == InputClass()
            and result.old
            and (result.old.state, result.new.state) == ("right", "gap")
        ):
            status, summary = "regressed", f"it was checked before, and no longer can be: {summary}"
        name = finding_id(kind, self.op.name, aspect, input_class.name, detail, status if second else "")
        self.shown[name] = (topic, trial)
        shown = status not in ("same", "not-checked")
        return Finding(
            name,
            kind,
            self.op.name,
            aspect,
            input_class.name,
            status,
            summary,
            cases=cell.cases,
            case=trial.case.to_json() if shown else None,
            case_text=describe(trial.case) if shown else "",
            old=result.old.evidence() if result.old and status != "same" else None,
            new=result.new.evidence() if status != "same" else None,
            expected_gap=status == "not-checked",
            warning=result.warning,
        )


def _mixed(form: str) -> InputClass:
    return InputClass(kind="several classes mixed", form=form)


def _preference(trial: Trial, result: Result) -> tuple[bool, int, int]:
    """Lower is the better case to show: one that carries a warning, then the smallest."""
    return not result.warning, _size(trial.case), len(trial.case.key)


def _size(case: Case) -> int:
    return sum(math.prod(spec.shape) for spec in specs(case.args).values() if not isinstance(spec, Data))


def _settled(fails: Callable[[Args], bool], answers: dict[str, bool]) -> Callable[[Args], bool]:
    """Hypothesis replays its last example, and must get the same answer even if time has run out."""

    def remembered(args: Args) -> bool:
        if (key := repr(args)) not in answers:
            try:
                answers[key] = fails(args)
            except OutOfTime:
                answers[key] = False
        return answers[key]

    return remembered
