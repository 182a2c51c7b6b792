"""Visits every input class of one op, then mixes them, and shrinks what it finds."""

import contextlib
import dataclasses
import itertools
import math
import random
import time
from collections.abc import Callable, Iterator, Sequence

from hypothesis.strategies import SearchStrategy

from harness.cases import modes, search
from harness.cases.case import Case, InputClass
from harness.cases.tensors import seed_for
from harness.checks.numerics import plan, programs
from harness.checks.numerics.ledger import BUGS, Cell, Ledger, size
from harness.checks.numerics.topics import Topic
from harness.checks.numerics.trial import Trial, Trials
from harness.checks.reach import Reach
from harness.report.model import MIXED, Finding, Status, finding_id
from harness.suite.loading import suite_mistake
from harness.suite.op import Args, Op

ORDINARY_SHARE = 4
"""The ordinary class and the mixtures each get this many times the cases of another class."""
SHRINK_TRIALS = 30
_MISSES = 16  # Draws that a class may leave unchanged, as transposing does a vector, before it is dropped.
_POOL = 32  # Draws for each case: Hypothesis starts with its smallest examples, and repeats itself.


class OutOfTime(Exception):
    pass


class OpSearch:
    def __init__(
        self, trials: Trials, op: Op, forms: Sequence[str], seed: int, cases: int, opted: Sequence[str] = ()
    ) -> None:
        self.trials, self.op, self.forms, self.seed, self.cases = trials, op, forms, seed, cases
        self.deadline = math.inf
        self.ran: set[str] = set()
        self.interpreted = False
        self.kept_eager = False
        self.ledger = Ledger(op)
        self.reach: Reach | None = None
        """What the change can reach, for as long as a short pass may do."""
        self._classes = [each for form in forms for each in plan.classes(op, form, opted)]
        self._unvisited = list(self._classes)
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
            if not self.reach:
                self._visit(input_class)
            elif not self._glance(input_class, self.reach):
                self.reach, self.ledger = None, Ledger(self.op)
                self._unvisited = list(self._classes)
                continue
            self._unvisited.remove(input_class)
            if input_class.factors.keys() <= {"form"} and self.ledger.unusable(input_class.form):
                self._unvisited = [each for each in self._unvisited if each.form != input_class.form]
            yield
        for batch in itertools.count() if endless else [0]:
            usable = [form for form in self.forms if not self.ledger.unusable(form)]
            if self._hangs >= 2 or not usable or self.reach:
                return
            for form in usable:
                self._mix(form, batch)
            yield

    def go_deep(self) -> None:
        self.deadline = math.inf  # It was asked for by name, so no budget rules it out.
        if self.op.deep and self.op.oracle and not self.ledger.unusable(""):
            self.ledger.record(
                self._run(plan.make_case(self.op, InputClass(mode=modes.DEEP), self.op.deep.args, self.seed))
            )

    def replay(self, case: Case) -> None:
        """Try a case that failed in an earlier run, if the op still has its class."""
        found = case.input_class
        known = found.kind in ("", *self.op.classes, *self.op.refuses) and found.form in self.forms
        opt_in = found.mode == modes.DEEP or found.mode in modes.OPT_IN.values()
        if known and (not opt_in or found in self._classes):
            self.reach = None
            self.ledger.record(self._run(case))

    def _run(self, case: Case, repeat: bool = False) -> Trial:
        if case.key not in self._remembered:
            self._remembered[case.key] = trial = self._try(case, repeat)
            self._hangs += trial.hung
            if trial.interpreted and case.input_class.factors.keys() <= {"form"}:
                self.largest = max(case, self.largest or case, key=size)
        return self._remembered[case.key]

    def _try(self, case: Case, repeat: bool = False, alone: bool = False) -> Trial:
        if time.monotonic() > self.deadline:
            raise OutOfTime
        trial = self.trials.run(case, repeat, alone)
        self.ran |= trial.ran
        self.interpreted |= trial.interpreted
        self.kept_eager |= trial.kept_eager
        return trial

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

    def _candidates(self, input_class: InputClass, wanted: int) -> Iterator[Case]:
        simplest, *rest = self._pool(input_class)
        random.Random(self._seed(input_class.name)).shuffle(rest)
        # The simplest case is an edge of its own, and too plain to stand for a layout or a dtype.
        edge = wanted > 1 and (input_class.factors.keys() <= {"form"} or input_class.kind)
        for args in ([simplest, *rest] if edge else [*rest, simplest])[: wanted + _MISSES]:
            yield plan.make_case(self.op, input_class, args, self.seed)

    def _glance(self, input_class: InputClass, reach: Reach) -> bool:
        """The short pass: one case, on the new release alone if the class is no ordinary one and that is
        plainly right. False if anything suggests that the op has changed after all."""
        alone = bool(self.op.oracle and input_class.factors.keys() - {"form"})
        for case in self._candidates(input_class, 1):
            trial = self._try(case, alone=alone)
            plain = all(r.status == "same" or r.new.state == "gap" for r in trial.results.values())
            if alone and not plain and not trial.hung:
                trial = self._try(case)
            if trial.results:
                self.ledger.record(trial)
                alike = all(result.alike for result in trial.results.values())
                absent = not trial.ran and (alone or self.ledger.unusable(input_class.form))
                return alike and not trial.hung and (absent or reach.spares(trial.ran))
        return True

    def _visit(self, input_class: InputClass) -> None:
        ordinary = input_class.factors.keys() <= {"form"}
        wanted = self.cases * (ORDINARY_SHARE if ordinary else 1)
        seen: set[str] = set()
        for case in self._candidates(input_class, wanted):
            if case.key in seen:
                continue
            trial = self._run(
                case, repeat=len(seen) == min(1, wanted - 1) or (ordinary and len(seen) % 4 == 3)
            )
            if trial.results:
                seen.add(case.key)
                self.ledger.record(trial)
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
            result.status == "pre-existing" and not self.ledger.explained(ordinary, topic, "pre-existing")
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
                    self.ledger.file(shown_as if counts_as_class else _mixed(shown_as.form), topic, trial)
            elif not self.ledger.explained(trial.case.input_class, topic, result.status):
                reduced = trial if trial.hung else self._fewest_factors(trial, topic)
                self.ledger.file(reduced.case.input_class, topic, reduced)
                self._shrink(reduced.case.input_class)

    def _fewest_factors(self, trial: Trial, topic: Topic) -> Trial:
        for factor in [name for name in trial.case.input_class.factors if name not in ("kind", "form")]:
            case = trial.case
            simpler = self._run(
                plan.make_case(self.op, case.input_class.without(factor), case.args, self.seed, case.config)
            )
            if simpler.status(topic) == trial.status(topic):
                trial = simpler
        return trial

    def _shrink(self, input_class: InputClass) -> None:
        for (seen, topic), cell in list(self.ledger.cells.items()):
            for status in BUGS:
                if seen == input_class and status in cell.shown and not cell.shown[status][0].hung:
                    with contextlib.suppress(OutOfTime):
                        self._shrink_one(cell, topic, status)

    def _shrink_one(self, cell: Cell, topic: Topic, status: Status) -> None:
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
            cell.offer(trial, trial.results[topic])
            return True

        kind, pool = start.input_class.kind, self._pool(start.input_class)
        # The ordinary class's case speaks for a bug that every class has.
        ordinary = InputClass(form=start.input_class.form)
        if start.input_class != ordinary and self.ledger.explained(ordinary, topic, status):
            if not kind:
                fails(self.ledger.cells[ordinary, topic].shown[status][0].case.args)
        elif not fails(pool[0]):
            # Straight to the case that is known to fail, if Hypothesis will come to it.
            known = (
                {repr(args): False for args in pool[: pool.index(start.args)]} if start.args in pool else {}
            )
            strategy = plan.strategy(self.op, start.input_class)
            search.shrink(strategy, self._seed(kind), self._pool_size(kind), _settled(fails, known))
        if self.op.program:
            budget = len(self._remembered) + SHRINK_TRIALS
            programs.shorten(cell.shown[status][0].case.args, self.op.program, fails)

    def findings(self) -> list[Finding]:
        found = self.ledger.findings()
        reason = "not run: the op hung twice" if self._hangs >= 2 else "not run: the run ended first"
        for input_class in self._unvisited:
            begun = any(seen == input_class for seen, _ in self.ledger.cells)
            if not begun and input_class.factors.keys() <= {"kind", "form"}:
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


def _mixed(form: str) -> InputClass:
    return InputClass(kind=MIXED, form=form)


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
