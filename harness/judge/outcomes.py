"""The third step of a trial: from observations to results. It is pure, and runs nothing."""

import dataclasses
import math
from collections.abc import Sequence

from harness.cases.tensors import TEXT, as_text
from harness.judge import distribution, stateful
from harness.judge.arrays import as_array, same_values
from harness.judge.comparators import compare
from harness.judge.judgement import Judgement, Result, Topic, values_of
from harness.judge.observations import Observations, Side
from harness.judge.reference import Expected, OutputKey
from harness.judge.reference_source import evaluation_of
from harness.judge.status import DECLINES, UNJUDGED, less_accurate, most_telling, status
from harness.judge.summaries import describe, summary
from harness.model.states import Fault, Kind, State, Status
from harness.report.formatting import listed
from harness.suite.op import Op
from harness.worker.outcome import Outcome, PassResult

Results = dict[Topic, Result]
_RIGHT = Judgement(State.RIGHT)


def judge(op: Op, aspects: Sequence[str], observed: Observations) -> Results:
    results: Results = {}
    for aspect in aspects:
        if aspect == "backward" and not observed.sides[-1].reference.expected[aspect]:
            continue  # Nothing is differentiable.
        results[values_of(aspect)] = _values(op, aspect, observed)
        passes = [side.outcome.of(aspect) for side in observed.sides]
        # A release that never ran its kernels says nothing about whether they stay in bounds.
        if not any(each.state in UNJUDGED for each in passes):
            results |= _faults(aspect, observed.sides)
        if len(passes) == 2 and all(each.state is State.RETURNED for each in passes):
            results |= _dtypes(aspect, passes[0], passes[1], observed.sides[-1].reference.expected[aspect])
            results |= _aliases(op, aspect, *passes) or _strides(aspect, *passes)
    if "forward" in aspects:
        values = results[values_of("forward")]
        results |= _texts(observed, values) or _defaults(observed, values)
    return results


def judge_agreement(aspects: Sequence[str], sides: Sequence[Side]) -> Results:
    """For releases that did the same, to the bit. That is no regression, whatever the truth may be."""
    results: Results = {}
    for aspect in aspects:
        ran = sides[-1].outcome.of(aspect)
        if ran.state is State.RETURNED:
            non_vacuous = any(not each.numel() or as_array(each).any() for each in ran.tensors.values())
            results[values_of(aspect)] = _result([_RIGHT, _RIGHT], same=True, non_vacuous=non_vacuous)
            results |= _faults(aspect, sides)
    return results


def judge_refusal(outcomes: Sequence[Outcome]) -> Results:
    """For an invalid input any error is right."""
    sides = []
    for outcome in outcomes:
        if outcome.forward.state is State.RETURNED:
            sides.append(Judgement(State.WRONG, "accepts an invalid input", excess=math.inf))
        elif outcome.forward.state in (State.REFUSED, State.RAISED):
            sides.append(Judgement(State.RIGHT, "refuses it"))
        else:
            sides.append(Judgement.of_failure(outcome.forward))
    # A release that refuses everything would pass, so this is no coverage of the op.
    return {values_of("forward"): _result(sides, same=True, non_vacuous=False)}


def judge_outputs(side: Side, aspect: str) -> list[Judgement]:
    """One judgement for each output, or a single one if the release did not return."""
    first = _judge_run(side, side.outcome, aspect)
    dependence = side.dependence.get(aspect)
    if side.rerun is None or dependence is None or (dependence is Fault.FLAKY and side.reference.is_random):
        return first
    if all(each.state is State.RIGHT for each in first):
        return _judge_run(side, side.rerun, aspect)  # It was right by luck.
    return first


def accuracy_gaps(observed: Observations, aspects: Sequence[str]) -> dict[OutputKey, int]:
    """The outputs in which one side is near the truth and the other far from it, each with the far side."""
    gaps = {}
    # A release is always near to itself, so without a wider truth the old one would win every time.
    has_truth = all(side.reference.is_wide for side in observed.sides)
    for aspect in aspects if len(observed.sides) == 2 and has_truth else ():
        for old, new in zip(*(judge_outputs(side, aspect) for side in observed.sides), strict=False):
            if old.is_near and new.if_held_strictly:
                gaps[aspect, new.output] = 1
            elif new.is_near and old.if_held_strictly:
                gaps[aspect, old.output] = 0
    return gaps


def _judge_run(side: Side, outcome: Outcome, aspect: str) -> list[Judgement]:
    result = outcome.of(aspect)
    if result.state is State.SKIPPED and outcome.forward.state in (*DECLINES, State.GAP):
        return [Judgement(State.SKIPPED, describe(Judgement.of_failure(outcome.forward)))]
    if result.state is not State.RETURNED:
        return [Judgement.of_failure(result)]
    judgements = []
    for name, expected in side.reference.expected[aspect].items():
        if uses_distribution(side, (aspect, name)) and side.draws is not None:
            every = {
                (a, n): each for a, named in side.reference.expected.items() for n, each in named.items()
            }
            judgements.append(
                distribution.compare_draws((aspect, name), side.draws, side.reference.draws, every)
            )
        else:
            judgements.append(compare(name, result.tensors.get(name), expected))
    return judgements or [_RIGHT]


def uses_distribution(side: Side, key: OutputKey) -> bool:
    """Whether this output is random, and drawn otherwise than the reference's."""
    reference = side.reference
    expected = reference.expected[key[0]][key[1]]
    tensor = side.outcome.of(key[0]).tensors.get(key[1])
    if not (expected.random and reference.draws) or tensor is None or tensor.shape != expected.shape:
        return False
    actual = evaluation_of(side.outcome, reference.case)
    return not distribution.has_same_draws(key, actual, expected, reference.draws)


def _result(sides: Sequence[Judgement], same: bool, non_vacuous: bool = True) -> Result:
    old = sides[0] if len(sides) == 2 else None
    new = sides[-1]
    found = status(old, new, same)
    warning = "markedly less accurate, though still in tolerance" if less_accurate(old, new) else ""
    return Result(found, summary(found, old, new), old, new, non_vacuous, warning)


def _values(op: Op, aspect: str, observed: Observations) -> Result:
    outputs = [
        [
            _held_strictly(each) if (aspect, each.output) in observed.accuracy_gaps else each
            for each in judge_outputs(side, aspect)
        ]
        for side in observed.sides
    ]
    shown = []
    for judgement, each, side in zip(most_telling(outputs), outputs, observed.sides, strict=True):
        if op.program and aspect == "forward":
            judgement = stateful.with_steps(judgement, each)
        shown.append(dataclasses.replace(judgement, defaults=side.outcome.defaults))

    passes = [side.outcome.of(aspect) for side in observed.sides]
    returned = any(each.state is State.RETURNED for each in passes)
    expected = observed.sides[-1].reference.expected[aspect].values()
    non_vacuous = returned and any(each.non_vacuous for each in expected)
    result = _result(shown, same_values(passes[0].tensors, passes[-1].tensors), non_vacuous)
    rerun = observed.sides[0].rerun
    if rerun and not same_values(passes[0].tensors, rerun.of(aspect).tensors):
        return result.given_jitter()
    return result


def _held_strictly(judgement: Judgement) -> Judgement:
    """The other release has shown that plain torch's inaccuracy is no excuse."""
    if judgement.state is not State.RIGHT:
        return judgement
    return judgement.if_held_strictly or dataclasses.replace(judgement, excess=0.0)


def faults_of(side: Side, aspect: str) -> dict[Fault, str]:
    faults = side.outcome.of(aspect).faults
    if side.rerun:
        faults = side.rerun.of(aspect).faults | faults  # A write can leave one poison as it was.
    dependence = side.dependence.get(aspect)
    if dependence is Fault.FLAKY:
        by_design = side.reference.is_random and side.outcome.drew_random
        return faults if by_design else {dependence: ""} | faults
    if dependence:
        return {dependence: "and its result depends on that"} | faults
    return faults


def _faults(aspect: str, sides: Sequence[Side]) -> Results:
    seen = [faults_of(side, aspect) for side in sides]
    new_returned = sides[-1].outcome.of(aspect).state is State.RETURNED
    results = {}
    for fault in seen[0] | seen[-1]:
        if fault not in seen[-1] and not new_returned:
            continue  # It may have stopped before it came to the fault.
        if fault not in seen[0] and sides[0].outcome.of(aspect).state in (State.CRASHED, State.HUNG):
            continue  # What the old release saw went with its process.
        judgements = []
        for faults in seen:
            if fault in faults:
                message = ", ".join(filter(None, [fault, faults[fault]]))
                judgements.append(Judgement(State.WRONG, message, excess=math.inf, fault=fault))
            else:
                judgements.append(Judgement(State.RIGHT, "clean"))
        results[Topic(fault.kind, aspect, fault)] = _result(judgements, same=True)
    return results


def _dtypes(aspect: str, old: PassResult, new: PassResult, expected: dict[str, Expected]) -> Results:
    results = {}
    for name, wanted in expected.items():
        if (
            name not in old.tensors
            or name not in new.tensors
            or old.tensors[name].dtype == new.tensors[name].dtype
        ):
            continue
        before, after = (str(each.tensors[name].dtype).removeprefix("torch.") for each in (old, new))
        broke = wanted.dtype.to_real().is_floating_point and old.tensors[name].dtype == wanted.dtype
        results[Topic(Kind.NUMERICS, aspect, "dtype")] = Result(
            Status.REGRESSED if broke else Status.CHANGED,
            f"`{name}` is {after} (before: {before})",
            Judgement(State.RIGHT, before, name),
            Judgement(State.WRONG if broke else State.RIGHT, after, name),
        )
    return results


def _aliases(op: Op, aspect: str, old: PassResult, new: PassResult) -> Results:
    changed = sorted((set(old.aliases) ^ set(new.aliases)) - set(op.overwrites))
    if not changed:
        return {}
    topic = Topic(Kind.MEMORY, aspect, "aliasing")
    if changed[0] in new.aliases:
        text = f"the result now shares memory with `{changed[0]}`"
        return {topic: Result(Status.REGRESSED, text, _RIGHT, Judgement(State.WRONG))}
    return {
        topic: Result(
            Status.CHANGED, f"the result no longer shares memory with `{changed[0]}`", _RIGHT, _RIGHT
        )
    }


def _strides(aspect: str, old: PassResult, new: PassResult) -> Results:
    """A caller's `view` then raises. It is only a warning, since torch's own ops promise no strides."""
    names = [name for name in new.strided if name in old.tensors and name not in old.strided]
    if not names:
        return {}
    text = f"`{names[0]}` is no longer contiguous"
    result = Result(Status.CHANGED, text, _RIGHT, _RIGHT, warning="a result has other strides")
    return {Topic(Kind.MEMORY, aspect, "strides"): result}


def _texts(observed: Observations, values: Result) -> Results:
    """Both sides can be right with other answers, if they have other options."""
    if values.status is not Status.CHANGED or values.new.state is not State.RIGHT or observed.lost_defaults:
        return {}
    old = observed.sides[0].outcome.forward.tensors
    outputs: dict[tuple[str, str], list[str]] = {}
    for name, tensor in observed.sides[-1].outcome.forward.tensors.items():
        if name in old and tensor.dtype == TEXT and as_text(old[name]) != as_text(tensor):
            outputs.setdefault((as_text(old[name]), as_text(tensor)), []).append(f"`{name}`")
    if not outputs:
        return {}
    text = "; ".join(
        f"{listed(names, 2)}: {after!r} (before: {before!r})" for (before, after), names in outputs.items()
    )
    return {
        values_of("forward"): Result(
            Status.CHANGED, text[:1000], _RIGHT, _RIGHT, warning="it answers differently"
        )
    }


def _defaults(observed: Observations, values: Result) -> Results:
    """Each side was judged by its own defaults, so both can be right and still not do the same."""
    old = observed.sides[0].outcome.defaults
    new = observed.sides[-1].outcome.defaults
    changes = ", ".join(
        f"`{name}` is {new[name]!r} (before: {old[name]!r})" for name in observed.changed_defaults
    )
    if not changes:
        return {}
    topic = Topic(Kind.NUMERICS, "forward", "defaults")
    if values.status in (Status.SAME, Status.CHANGED):
        topic = values_of("forward")
    if observed.lost_defaults:
        text = f"{changes}, and no option brings the old behaviour back"
        before = Judgement(State.RIGHT, defaults=old)
        return {topic: Result(Status.REGRESSED, text, before, Judgement(State.WRONG, text, excess=math.inf))}
    return {
        topic: Result(Status.CHANGED, f"by default, {changes}", _RIGHT, _RIGHT, warning="a default changed")
    }
