"""What one op's cases showed, by input class and topic, and the findings that follow."""

import math
from collections import Counter
from dataclasses import dataclass, field

from harness.cases.case import Case, InputClass, describe, specs
from harness.checks.numerics.topics import VALUES, Result, Topic
from harness.checks.numerics.trial import Trial
from harness.report.model import Finding, Status, finding_id
from harness.suite.op import Op
from harness.suite.tensors import Data

BUGS: tuple[Status, ...] = ("regressed", "fixed", "pre-existing")
_ORDER: tuple[Status, ...] = (*BUGS, "changed", "same", "not-checked")


@dataclass
class Cell:
    """All that was seen for one topic in one input class."""

    cases: int = 0
    statuses: Counter[Status] = field(default_factory=Counter)
    shown: dict[Status, tuple[Trial, Result]] = field(default_factory=dict)

    def offer(self, trial: Trial, result: Result) -> None:
        """Show this case for its status, if it is a better one than any so far."""
        shown = self.shown.get(result.status)
        if shown is None or _preference(trial, result) < _preference(*shown):
            self.shown[result.status] = (trial, result)


class Ledger:
    def __init__(self, op: Op) -> None:
        self.op = op
        self.cells: dict[tuple[InputClass, Topic], Cell] = {}
        self.shown: dict[str, tuple[Topic, Trial]] = {}
        """What each of `findings()` rests on, by id."""
        self.unsteady = False
        """Whether any wrong result varied by itself. One case can fail twice alike by chance."""
        self._jittery: set[tuple[str, Topic]] = set()

    def record(self, trial: Trial) -> None:
        for topic in trial.results:
            self.file(trial.case.input_class, topic, trial)

    def file(self, input_class: InputClass, topic: Topic, trial: Trial) -> None:
        cell, result = self.cells.setdefault((input_class, topic), Cell()), trial.results[topic]
        cell.cases += result.demanding and result.status != "not-checked"
        cell.statuses[result.status] += 1
        cell.offer(trial, result)
        self.unsteady |= trial.unsteady
        if result.jitters and result.status == "same":
            self._jittery.add((input_class.form, topic))

    def explained(self, mixed: InputClass, topic: Topic, status: Status) -> bool:
        """Whether this class, or one that it includes, already shows the same thing."""
        return any(
            seen == topic and cell.statuses[status] and simpler.factors.items() <= mixed.factors.items()
            for (simpler, seen), cell in self.cells.items()
        )

    def unusable(self, form: str) -> bool:
        """Whether no release can run the op here at all; then no other class is worth trying."""
        cell = self.cells.get((InputClass(form=form), VALUES))
        results = [result for _, result in cell.shown.values()] if cell else []
        absent = all(
            side is None or side.state in ("unsupported", "gap") for r in results for side in (r.old, r.new)
        )
        return bool(results) and absent

    def findings(self) -> list[Finding]:
        found = []
        for (input_class, topic), cell in self.cells.items():
            # An old bug stays visible beside a new one; otherwise the weightiest status speaks for the class.
            statuses = [status for status in _ORDER if status in cell.shown]
            if "regressed" in statuses:
                statuses = [status for status in statuses if status in ("regressed", "pre-existing")]
            else:
                statuses = ["pre-existing"] if "pre-existing" in statuses else statuses[:1]
            found += [
                self._finding(input_class, topic, cell, status, status != statuses[0]) for status in statuses
            ]
        return found

    def _finding(
        self, input_class: InputClass, topic: Topic, cell: Cell, status: Status, second: bool
    ) -> Finding:
        (kind, aspect, detail), (trial, result) = topic, cell.shown[status]
        # Atomics often repeat their order by chance, so one case that did not speaks for all.
        if (input_class.form, topic) in self._jittery:
            result = result.given_jitter()
            status = result.status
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


def _preference(trial: Trial, result: Result) -> tuple[bool, bool, int, int]:
    """Lower is the better case to show: one with a warning, or more than other bits, then the smallest."""
    return not result.warning, result.only_bits, size(trial.case), len(trial.case.key)


def size(case: Case) -> int:
    return sum(math.prod(spec.shape) for spec in specs(case.args).values() if not isinstance(spec, Data))
