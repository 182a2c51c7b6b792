"""The one rule for what a case may show, given how certain it is to be a valid call.

A case that is always valid shows whatever it shows. Any other counts only as far as a release proves it
valid, by handling it soundly: the old one for a regression, and the new one for a fix.
"""

import dataclasses
import math

import numpy as np

from harness.cases.case import CALL, Case, Validity
from harness.judge.arrays import as_array
from harness.judge.judgement import Result, Topic, values_of
from harness.judge.observations import NEW, OLD, Law, Observations
from harness.judge.outcomes import Results, faults_of
from harness.judge.summaries import describe
from harness.model.states import Fault, State, Status
from harness.recording.model import invocation_of
from harness.worker.outcome import Outcome, PassResult

AT_ANY_SIZE = frozenset({Fault.READS_UNINITIALISED, Fault.FALSE_HINT})
"""Faults that kernels which work in practice have at valid sizes too."""
_NON_FINITE = "non-finite results"
_UNSURE = "no call that is known to be valid has such inputs"


def flaws_of(outcome: Outcome, aspect: str) -> set[str]:
    """What suggests that a call is invalid, short of an error in its forward pass."""
    result = outcome.of(aspect)
    flaws: set[str] = {fault for fault in result.faults if fault is not Fault.OVERWRITES}
    if result.failure:
        flaws.add(f"its {aspect} pass fails")
    if not all(np.isfinite(as_array(tensor)).all() for tensor in result.tensors.values()):
        flaws.add(_NON_FINITE)
    return flaws


def admitted(case: Case, observed: Observations, results: Results) -> Results:
    """Values that cannot be judged come back as not checked, with the reason."""
    if case.validity is Validity.ALWAYS or len(observed.sides) == 1:
        return results
    evidence = _Evidence(case, observed, results)
    kept = {topic: evidence.admit(topic, result) for topic, result in results.items()}
    return {topic: result for topic, result in kept.items() if result}


@dataclasses.dataclass(frozen=True)
class _Evidence:
    case: Case
    observed: Observations
    results: Results

    @property
    def has_oracle(self) -> bool:
        return self.observed.sides[OLD].reference.op.oracle is not None

    def admit(self, topic: Topic, result: Result) -> Result | None:
        if result.status is Status.NOT_CHECKED:
            return result
        is_regression = result.status is Status.REGRESSED
        breaks_a_law = is_regression and result.new.state is State.WRONG and not result.is_undecided
        doubt = self._doubt(OLD, topic.aspect, is_lenient=breaks_a_law)
        if not doubt and result.status is not Status.PRE_EXISTING:
            return self._as_a_warning_if_unsure(topic, result) if is_regression else result
        if result.status is Status.FIXED and not self._doubt(NEW, topic.aspect):
            if self.has_oracle or not result.old or result.old.state is not State.REFUSED:
                return result
            summary = f"returns a result, which nothing here can judge (before: {describe(result.old)})"
            return dataclasses.replace(result, status=Status.CHANGED, summary=summary)
        if topic.detail:
            return None
        summary = f"it may be no valid call, since in the old release {doubt or describe(result.sides[OLD])}"
        return dataclasses.replace(result, status=Status.NOT_CHECKED, summary=summary, warning="")

    def _doubt(self, index: int, aspect: str, is_lenient: bool = False) -> str:
        """Why this release does not prove the case valid. Empty if it does.

        `is_lenient` excuses a masked load without `other` and a false hint, but not reading unwritten memory.
        """
        side = self.observed.sides[index]
        known = set(invocation_of(self.case.args).flaws) if CALL in self.case.args else set()
        for each in dict.fromkeys(("forward", aspect)):
            ran = side.outcome.of(each)
            if ran.failure:
                return f"its {each} pass fails: {ran.failure.message}"
            flaws = flaws_of(side.outcome, each) | set(faults_of(side, each)) - {Fault.OVERWRITES}
            if is_lenient:
                flaws -= AT_ANY_SIZE & ran.faults.keys()
            if self.has_oracle or _share_non_finite(*(one.outcome.of(each) for one in self.observed.sides)):
                flaws.discard(_NON_FINITE)
            if flaws - known:
                return f"its {each} pass is flawed: {min(flaws - known)}"
            judged = self.results.get(values_of(each))
            if self.has_oracle and judged and judged.sides[index].state is not State.RIGHT:
                return f"its {each} pass is wrong: {describe(judged.sides[index])}"
        for (each, _), ruling in self.observed.rulings.items():
            # A gradient that both get wrong may be wrong on purpose.
            on_purpose = ruling.law is Law.GRADIENT and not self.case.input_class.values
            if each == aspect and len(ruling.broken_by) == 2 and not on_purpose:
                return f"its {each} pass breaks a law that the new release breaks too"
        return ""

    def _as_a_warning_if_unsure(self, topic: Topic, result: Result) -> Result:
        chosen = self.case.input_class
        new = self.observed.sides[NEW].outcome
        # Any finite answer will do for a masked row, and the other rows are as in any case.
        if chosen.has_masked_rows and not topic.detail and not flaws_of(new, topic.aspect):
            return dataclasses.replace(result, status=Status.CHANGED)
        states = (new.forward.state, result.new.state)
        may_decline = (self.case.validity >= Validity.UNKNOWN and State.REFUSED in states) or (
            self.case.validity >= Validity.UNLIKELY and State.RAISED in states
        )
        # At a tie or a kink, either choice is right.
        is_finite = result.new.error is not None and math.isfinite(result.new.error)
        at_a_tie = chosen.has_ties and result.new.state is State.WRONG and is_finite
        if may_decline or at_a_tie:
            return dataclasses.replace(result, status=Status.CHANGED, warning=_UNSURE)
        return result


def _share_non_finite(old: PassResult, new: PassResult) -> bool:
    """Whether the same elements are NaN or infinite in both. That excuses those elements, and no others."""
    if old.tensors.keys() != new.tensors.keys():
        return False
    masks = [[np.isfinite(as_array(each.tensors[name])) for each in (old, new)] for name in old.tensors]
    return all(np.array_equal(one, other) for one, other in masks) and any(one.any() for one, _ in masks)
