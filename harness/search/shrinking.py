"""Looks for the smallest case that shows each bug of an input class."""

import contextlib
from dataclasses import dataclass, field

from harness.cases import modes
from harness.cases.case import Case
from harness.cases.input_class import InputClass
from harness.judge import stateful
from harness.judge.judgement import Topic
from harness.model.states import Status
from harness.search.mutators.base import USUAL_COST
from harness.search.result_table import BUGS, Cell, Example, ResultTable
from harness.search.runner import Runner
from harness.suite.op import Args
from harness.trial.execute import OutOfTime


@dataclass(frozen=True)
class Shrinker:
    runner: Runner
    _shrunk: set[tuple[Topic, Status]] = field(default_factory=set)

    def shrink(self, input_class: InputClass) -> None:
        table = self.runner.table
        statuses = BUGS if self.runner.finds_old_bugs else (Status.REGRESSED, Status.FIXED)
        for (seen, topic), cell in list(table.cells.items()):
            for status in statuses:
                if seen == input_class and status in cell.shown and not cell.shown[status].trial.hung:
                    with contextlib.suppress(OutOfTime):
                        self._shrink_one(table, cell, topic, status)

    def _shrink_one(self, table: ResultTable, cell: Cell, topic: Topic, status: Status) -> None:
        """A smaller case must have the same status, so that a new bug cannot shrink into an old one."""
        start = cell.shown[status].trial.case
        if start.input_class.mode in modes.DEFINING:
            return  # Its mode decides its size.
        allowance = self.runner.seeds.shrink_trials(is_first=(topic, status) not in self._shrunk)
        self._shrunk.add((topic, status))
        most_trials = len(self.runner.trials) + allowance
        # Hypothesis replays its last example, and must get the same answer even if time has run out.
        answers: dict[str, bool] = {}

        def fails(args: Args) -> bool:
            if repr(args) not in answers:
                affordable = len(self.runner.trials) < most_trials and not self.runner.gave_up
                answers[repr(args)] = self._shows(
                    self.runner.seeds.varied(start, args), cell, topic, status, affordable
                )
            return answers[repr(args)]

        ordinary = InputClass(form=start.input_class.form)
        if start.input_class != ordinary and table.explained(ordinary, topic, status):
            # The ordinary class's case speaks for a bug that every class has.
            if not start.input_class.kind:
                fails(table.cells[ordinary, topic].shown[status].trial.case.args)
        else:
            self.runner.seeds.shrink(start, fails)
        if self.runner.seeds.op.program:
            most_trials = len(self.runner.trials) + allowance
            answers.clear()
            stateful.shorten(cell.shown[status].trial.case.args, self.runner.seeds.op.program, fails)

    def _shows(self, case: Case, cell: Cell, topic: Topic, status: Status, affordable: bool) -> bool:
        """Whether this case shows the cell's bug plainly. If so, the cell may take it for its example."""
        trial = self.runner.trials.get(case.key)
        if trial is None and affordable:
            with contextlib.suppress(OutOfTime):
                trial = self.runner.run(case, USUAL_COST)
        if trial is None or trial.status(topic) is not status:
            return False
        example = Example(trial, topic)
        cell.offer(example)
        return cell.is_plain(example)
