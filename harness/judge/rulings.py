"""Puts what the laws decided into the results of a case that has no oracle."""

import dataclasses
import math

from harness.cases.case import Case
from harness.judge.comparators import compare
from harness.judge.judgement import Judgement, Result, Topic
from harness.judge.observations import NEW, OLD, Law, Observations, Ruling
from harness.judge.outcomes import Results
from harness.judge.summaries import describe
from harness.model.states import Fault, State, Status


def with_rulings(case: Case, observed: Observations, results: Results) -> Results:
    kept = {}
    for topic, judged in results.items():
        result = _in_words(case, observed, topic, judged)
        if result.status is Status.PRE_EXISTING and topic.detail == Fault.OVERWRITES:
            continue  # Nothing says that it may not.
        if case.input_class.is_strided and result.only_bits and _differ_anyway(observed, topic.aspect):
            continue  # The same call without these strides reports that.
        kept[topic] = result
    return kept


def _in_words(case: Case, observed: Observations, topic: Topic, result: Result) -> Result:
    """Names the law that decided, or says that none did."""
    if topic.detail:
        return result
    if len(observed.sides) == 1:
        for (aspect, name), ruling in observed.rulings.items():
            if aspect == topic.aspect:
                wrong = Judgement(State.WRONG, f"for `{name}`, {ruling.law}", name, math.inf)
                return dataclasses.replace(result, status=Status.REGRESSED, summary=wrong.message, new=wrong)
    culprit = result.culprit
    if culprit.state is not State.WRONG or result.status is Status.CHANGED:
        return result
    ruling = observed.rulings.get((topic.aspect, culprit.output), Ruling())
    if case.input_class.is_strided:
        ruling = Ruling(Law.STRIDES, (OLD,) if result.status is Status.FIXED else (NEW,))
    elif (topic.aspect, culprit.output) in observed.accuracy_gaps:
        ruling = Ruling(Law.PRECISION, (OLD,) if result.status is Status.FIXED else (NEW,))
    what = (
        f"in `{culprit.output}`, "
        if culprit.output not in ("", "output") and "`" not in culprit.message
        else ""
    )
    what += describe(culprit)

    if ruling.broken_by == (OLD, NEW) and ruling.law in (Law.MEMORY, Law.STRIDES):
        return dataclasses.replace(
            result, status=Status.PRE_EXISTING, summary=f"in both releases, {ruling.law}"
        )
    if len(ruling.broken_by) != 1:
        is_undecided = (
            result.status is Status.REGRESSED and result.old is not None and result.old.state is State.RIGHT
        )
        return (
            dataclasses.replace(result, summary=f"differs from the old release: {what}", is_undecided=True)
            if is_undecided
            else result
        )
    if result.status is Status.FIXED:
        summary = f"right (before: {what}, and {ruling.law})"
        return dataclasses.replace(
            result, summary=summary, is_local=ruling.law in (Law.MEMORY, Law.FINITE, Law.STRIDES)
        )
    both = ", in both releases" if result.status is Status.PRE_EXISTING else ""
    return dataclasses.replace(result, summary=f"{what}, and {ruling.law}{both}")


def _differ_anyway(observed: Observations, aspect: str) -> bool:
    tensors = observed.sides[-1].outcome.of(aspect).tensors
    expected = observed.sides[0].reference.expected[aspect]
    return any(compare(name, tensors.get(name), each).state is State.WRONG for name, each in expected.items())
