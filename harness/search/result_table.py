"""What one op's trials showed, by input class and topic, and the findings that follow."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace

from harness.cases.case import CALL, Case, specs
from harness.cases.input_class import InputClass
from harness.judge import summaries
from harness.judge.judgement import Result, Topic, values_of
from harness.judge.observations import RIGHT_SIDE
from harness.model.finding import PLAIN_ERROR, Finding, finding_id
from harness.model.states import Fault, Kind, State, Status
from harness.recording.call_source import describe
from harness.recording.model import invocation_of
from harness.recording.ops import RecordedOp
from harness.report.formatting import counted
from harness.suite.op import ASPECTS, Op
from harness.suite.tensors import Data
from harness.trial.prepare import is_invalid
from harness.trial.record import Trial

BUGS = (Status.REGRESSED, Status.FIXED, Status.PRE_EXISTING)
_BY_WEIGHT = (*BUGS, Status.CHANGED, Status.SAME, Status.NOT_CHECKED)
_PLAIN_EXCESS = 16.0


@dataclass(frozen=True)
class Example:
    trial: Trial
    topic: Topic

    @property
    def result(self) -> Result:
        return self.trial.results[self.topic]

    @property
    def error(self) -> float:
        """Infinite for anything but wrong values."""
        error = self.result.culprit.error
        return math.inf if error is None else error


@dataclass
class Cell:
    """All that was seen for one topic in one input class."""

    cases: int = 0
    statuses: Counter[Status] = field(default_factory=Counter)
    worst: dict[Status, Example] = field(default_factory=dict)
    shown: dict[Status, Example] = field(default_factory=dict)
    """The smallest case that shows each status plainly."""

    def offer(self, example: Example) -> None:
        status = example.result.status
        self.worst[status] = max(self.worst.get(status, example), example, key=lambda each: each.error)
        self.shown[status] = min(self.shown.get(status, example), example, key=self._preference)

    def is_plain(self, example: Example) -> bool:
        """Whether it shows a bug about as clearly as the worst case does, or beyond any doubt."""
        if example.result.status not in BUGS or example.result.culprit.state is not State.WRONG:
            return True
        worst = self.worst[example.result.status]
        large = example.error >= min(worst.error / 4, PLAIN_ERROR)
        clear = example.result.culprit.excess >= min(worst.result.culprit.excess / 4, _PLAIN_EXCESS)
        return large and clear

    def _preference(self, example: Example) -> tuple[bool, bool, bool, int, int]:
        """Lower is better: one with a warning, with more than other bits, that is plain, and then small."""
        result = example.result
        case = example.trial.case
        return not result.warning, result.only_bits, not self.is_plain(example), size(case), len(case.key)


class ResultTable:
    def __init__(self, op: Op) -> None:
        self.op = op
        self.cells: dict[tuple[InputClass, Topic], Cell] = {}
        self.flaky = False
        """Whether any wrong result varied by itself. One case can fail twice alike by chance."""
        self._is_random = False
        self._jittery: set[tuple[str, Topic]] = set()
        self._bugs: dict[tuple[int, Topic, Status], list[InputClass]] = defaultdict(list)
        """By the number of a recorded call."""
        self._too_costly: Counter[InputClass] = Counter()

    def note_too_costly(self, input_class: InputClass) -> None:
        self._too_costly[input_class] += 1

    def not_tried(self) -> list[Finding]:
        """One for each class with cases that were stopped at their limit of cost."""
        findings = []
        for input_class, count in self._too_costly.items():
            where = (self.op.name, "forward", input_class.name)
            summary = f"not tried: {counted(count, 'case')} took too long to compile or to run"
            name = finding_id(Kind.NUMERICS, *where, "not tried")
            findings.append(
                Finding(name, Kind.NUMERICS, *where, Status.NOT_CHECKED, summary, expected_gap=True)
            )
        return findings

    def record(self, trial: Trial) -> None:
        if trial.was_too_costly:
            self.note_too_costly(trial.case.input_class)
        for topic in trial.results:
            self.file(trial.case.input_class, topic, trial)

    def file(self, input_class: InputClass, topic: Topic, trial: Trial) -> None:
        cell = self.cells.setdefault((input_class, topic), Cell())
        result = trial.results[topic]
        if result.non_vacuous and result.status is not Status.NOT_CHECKED:
            cell.cases += 1
        cell.statuses[result.status] += 1
        cell.offer(Example(trial, topic))
        self.flaky |= bool(trial.flaky_sides)
        self._is_random |= trial.is_random
        if result.status in BUGS and CALL in trial.case.args and not result.is_local:
            self._bugs[invocation_of(trial.case.args).number, topic, result.status].append(
                trial.case.input_class
            )
        if result.jitters and result.status is Status.SAME:
            self._jittery.add((input_class.form, topic))

    def in_light_of_earlier(self, trial: Trial) -> Trial:
        """Once a simpler form of a call has shown one release wrong, that they differ is no news."""
        if trial.case.input_class.option and self._has(Status.FIXED):
            changed = {
                topic: replace(result, status=Status.CHANGED, warning="")
                for topic, result in trial.results.items()
                if result.is_undecided
            }
            return replace(trial, results=trial.results | changed)
        if CALL not in trial.case.args:
            return trial
        results = {}
        for topic, result in trial.results.items():
            if result.is_undecided and self._has_shown(trial.case, topic, Status.FIXED):
                results[topic] = replace(result, status=Status.CHANGED, warning="")
            elif not (result.warning and self._has_shown(trial.case, topic, Status.REGRESSED)):
                results[topic] = result
        return replace(trial, results=results)

    def has_no_reference(self, case: Case) -> bool:
        """Whether it varies a call whose results differ as it is. Then only strides can tell more."""
        if CALL not in case.args or not case.input_class.factors.keys() & {"kind", "dtype", "values"}:
            return False
        return (
            InputClass()
            in self._bugs[invocation_of(case.args).number, values_of("forward"), Status.REGRESSED]
        )

    def known_wrong(self, case: Case) -> set[str]:
        """The aspects in which this recorded call has regressed, in this class or in one that it includes."""
        if CALL not in case.args or self._is_random:
            return set()
        return {aspect for aspect in ASPECTS if self._has_shown(case, values_of(aspect), Status.REGRESSED)}

    def known_steady(self) -> set[int]:
        """The sides that stayed steady in a case where the other one varied by itself."""
        varied = [cell for (_, topic), cell in self.cells.items() if topic.detail == Fault.FLAKY]
        return {side for status, side in RIGHT_SIDE.items() if any(cell.statuses[status] for cell in varied)}

    def _has_shown(self, case: Case, topic: Topic, status: Status) -> bool:
        classes = self._bugs[invocation_of(case.args).number, topic, status]
        return any(case.input_class.includes(simpler) for simpler in classes)

    def explained(self, mixed: InputClass, topic: Topic, status: Status) -> bool:
        """Whether this class, or one that it includes, already shows the same thing."""
        return any(
            seen == topic and cell.statuses[status] and mixed.includes(simpler)
            for (simpler, seen), cell in self.cells.items()
        )

    @property
    def has_regressed(self) -> bool:
        return self._has(Status.REGRESSED)

    def _has(self, status: Status) -> bool:
        return any(cell.statuses[status] for cell in self.cells.values())

    def unusable(self, form: str) -> bool:
        """Whether no release can run the op here at all; then no other class is worth trying."""
        cell = self.cells.get((InputClass(form=form), values_of("forward")))
        if cell is None:
            return isinstance(self.op, RecordedOp)  # None of its calls could be made again.
        sides = [side for example in cell.shown.values() for side in example.result.sides]
        return all(side.state in (State.UNSUPPORTED, State.GAP) for side in sides)

    def findings(self) -> list[tuple[Finding, Example]]:
        """Each with the case that it rests on."""
        found = []
        for (input_class, _), cell in self.cells.items():
            for place, status in enumerate(_reported(cell)):
                found.append(
                    (self._finding(input_class, cell, status, is_second=place > 0), cell.shown[status])
                )
        return found

    def _regressed_in(self, input_class: InputClass, aspect: str) -> bool:
        """In this class, or in a simpler one that it includes."""
        return any(
            topic.aspect == aspect and Status.REGRESSED in cell.shown and input_class.includes(seen)
            for (seen, topic), cell in self.cells.items()
        )

    def _finding(self, input_class: InputClass, cell: Cell, status: Status, is_second: bool) -> Finding:
        example = cell.shown[status]
        topic = example.topic
        case = example.trial.case
        result = example.result
        # Atomics often repeat their order by chance, so one case that did not speaks for all.
        if (input_class.form, topic) in self._jittery:
            result = result.given_jitter()
        summary = result.summary
        worst = cell.worst[status]
        if status in BUGS and worst.error > 4 * example.error:
            summary = f"{worst.result.summary}; in the smallest case, {summaries.describe(result.culprit)}"
        status = result.status
        must_fail = is_invalid(self.op, input_class)
        if status is Status.SAME and not cell.cases and not must_fail and not topic.detail:
            summary += "; an all-zero result would pass too, so it counts as no coverage"
        if status is Status.FIXED and self._regressed_in(input_class, topic.aspect):
            status = Status.CHANGED  # A fault that turns into another one is no fix.
            summary += ", but it now goes wrong in another way"
        was_right = result.old is not None and result.old.state is State.RIGHT
        if input_class == InputClass() and was_right and result.new.state is State.GAP:
            status = Status.REGRESSED
            summary = f"it was checked before, and no longer can be: {summary}"

        where = (self.op.name, topic.aspect, input_class.name)
        has_case = status not in (Status.SAME, Status.NOT_CHECKED)
        has_evidence = status is not Status.SAME
        return Finding(
            finding_id(topic.kind, *where, topic.detail, status if is_second else ""),
            topic.kind,
            *where,
            status,
            summary,
            cases=cell.cases,
            case=case.to_json() if has_case else None,
            case_text=describe(case) if has_case else "",
            old=result.old.evidence() if has_evidence and result.old else None,
            new=result.new.evidence() if has_evidence else None,
            expected_gap=status is Status.NOT_CHECKED,
            warning=result.warning,
        )


def _reported(cell: Cell) -> list[Status]:
    """An old bug stays visible beside a new one. Otherwise the weightiest status speaks for the class."""
    lasting: list[Status] = [
        status for status in (Status.REGRESSED, Status.PRE_EXISTING) if status in cell.shown
    ]
    return lasting or [next(status for status in _BY_WEIGHT if status in cell.shown)]


def size(case: Case) -> int:
    return sum(math.prod(spec.shape) for spec in specs(case.args).values() if not isinstance(spec, Data))
