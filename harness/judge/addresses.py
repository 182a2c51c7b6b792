"""Judges a case past 2^31 elements on the CPU device, of which only the addresses and grids are known."""

import math
from collections.abc import Sequence

from harness.cases.case import Case, Validity, specs
from harness.judge.judgement import Judgement, Result, Topic
from harness.judge.outcomes import Results
from harness.judge.status import status
from harness.judge.summaries import summary
from harness.model.states import Fault, Kind, State, Status
from harness.suite.op import ASPECTS
from harness.suite.tensors import Ints
from harness.worker.outcome import Outcome, PassResult

_STRAY = (Fault.READS_OUTSIDE, Fault.WRITES_OUTSIDE)
_ON_DATA = "its addresses may depend on its integer inputs, which were all 0 at this size"


def judge(case: Case, outcomes: Sequence[Outcome]) -> Results:
    has_indices = any(isinstance(spec, Ints) for spec in specs(case.args).values())
    results = {}
    for aspect in ASPECTS:
        passes = [outcome.of(aspect) for outcome in outcomes]
        if all(each.state is State.SKIPPED for each in passes):
            continue
        sides = [_judgement(each) for each in passes]
        old = sides[0] if len(sides) == 2 else None
        found = status(old, sides[-1], same_values=True)
        text = (
            "its first and last programs stay in bounds"
            if found is Status.SAME
            else summary(found, old, sides[-1])
        )
        if found is Status.SAME and has_indices:
            found = Status.NOT_CHECKED
            text = _ON_DATA
        if found is Status.PRE_EXISTING and case.validity is not Validity.ALWAYS:
            continue  # Nothing promises that the op takes this size.
        is_launch = any(each.state is State.RAISED for each in sides) and not any(
            each.fault for each in sides
        )
        topic = (
            Topic(Kind.NUMERICS, aspect, "launch") if is_launch else Topic(Kind.MEMORY, aspect, "addresses")
        )
        results[topic] = Result(found, text, old, sides[-1], non_vacuous=False)
    return results


def _judgement(result: PassResult) -> Judgement:
    for fault in _STRAY:
        if fault in result.faults:
            return Judgement(State.WRONG, f"{fault}, {result.faults[fault]}", excess=math.inf, fault=fault)
    if result.state is State.RETURNED:
        return Judgement(State.RIGHT, "in bounds")
    failure = result.failure
    is_refused_launch = failure is not None and "Triton Error" in failure.message
    if is_refused_launch or result.state is State.REFUSED:
        return Judgement.of_failure(result)
    # Any other error may well come from values that are all zero.
    return Judgement(State.GAP, failure.message if failure else "its forward pass did not return")
