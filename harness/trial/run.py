"""One case on each release, in four steps: prepare, execute, judge, diagnose."""

import dataclasses
import math
from collections.abc import Collection, Sequence

import msgspec
import numpy as np

from harness.cases import modes
from harness.cases.case import Case, Validity
from harness.cases.tensors import differentiable
from harness.common.errors import UsageError
from harness.judge import addresses, stacks
from harness.judge.admission import admitted
from harness.judge.arrays import as_array
from harness.judge.observations import RIGHT_SIDE, Observations, Side
from harness.judge.outcomes import Results, faults_of, judge, judge_agreement, judge_outputs, judge_refusal
from harness.judge.reference import Reference, from_oracle, from_results
from harness.judge.reference_source import evaluation_of
from harness.judge.rulings import with_rulings
from harness.judge.status import worst
from harness.model.states import Fault, State
from harness.recording.ops import RecordedOp
from harness.suite.loading import Suites
from harness.suite.op import ASPECTS
from harness.trial import batch_law
from harness.trial.diagnose import Diagnosis
from harness.trial.execute import Executor, ReleaseSource
from harness.trial.laws import Laws
from harness.trial.prepare import UNLIMITED, Cost, Prepared, is_complete, prepare, with_reference
from harness.trial.ranges import in_range
from harness.trial.record import Trial, are_alike, shared_options, trial_of
from harness.worker.messages import Poison, RunRequest
from harness.worker.outcome import Outcome, PassResult
from harness.worker.wire import Packed


def run_trial(
    suites: Suites,
    executor: Executor,
    case: Case,
    *,
    repeat: bool = False,
    finds_old_bugs: bool = True,
    known_wrong: Collection[str] = (),
    known_steady: Collection[int] = (),
    cost: Cost = UNLIMITED,
) -> Trial:
    """With `repeat` the case also runs with the other poison, as a wrong one always does.

    Without `finds_old_bugs`, a case on which the releases agree gets no reference.
    """
    if case.input_class.mode == modes.PRODUCTION:
        request = RunRequest(Packed(case), {}, None, most_seconds=cost.seconds)
        outcomes = executor.run(executor.sides, request)
        return trial_of(case, outcomes, addresses.judge(case, outcomes))
    prepared = prepare(suites, case, cost)
    if prepared is None:
        return Trial(case)
    if case.input_class.mode == modes.OTHER_ROWS:
        return Trial(case, batch_law.judge(prepared, executor))
    if prepared.is_invalid:
        return _trial_of_refusal(prepared, executor)

    has_own_request = case.input_class.mode in modes.STACKS  # It is stacked with the oracle's gradients.
    # A bug that both releases have counts only in a case that is known to be valid.
    needs_reference = (
        len(executor.sides) == 1 or has_own_request or (finds_old_bugs and case.validity is Validity.ALWAYS)
    )
    if needs_reference and not _is_in_range(prepared, executor):
        return Trial(case)
    if has_own_request:
        prepared = with_reference(prepared)
    outcomes = _execute(prepared, executor)
    if any(outcome.was_too_costly for outcome in outcomes):
        return Trial(case, was_too_costly=True)
    if not needs_reference:
        if _agree(prepared, outcomes) and (not repeat or _agree_with_other_poison(prepared, executor)):
            return _trial_of_agreement(prepared, outcomes)
        if not _is_in_range(prepared, executor):
            return Trial(case)
    if not has_own_request:
        prepared = with_reference(prepared)
        if not _had_these_gradients(prepared, outcomes):
            outcomes = _execute(prepared, executor)
    return _trial_with_reference(suites, executor, prepared, outcomes, repeat, known_wrong, known_steady)


def _trial_of_refusal(prepared: Prepared, executor: Executor) -> Trial:
    case = prepared.case
    outcomes = _execute(prepared, executor)
    # That a mutated call is invalid is a guess, until the old release says so.
    is_guess = case.validity is not Validity.ALWAYS and len(outcomes) == 2
    if is_guess and outcomes[0].forward.state is not State.REFUSED:
        return Trial(case)
    return trial_of(case, outcomes, judge_refusal(outcomes))


def _trial_of_agreement(prepared: Prepared, outcomes: Sequence[Outcome]) -> Trial:
    case = prepared.case
    empty = Reference(prepared.op, case, prepared.request.inputs)
    observed = Observations(tuple(Side(outcome, empty) for outcome in outcomes))
    results = judge_agreement(prepared.aspects, observed.sides)
    if _is_held_to_laws(prepared):
        results = with_rulings(case, observed, results)
    return trial_of(case, outcomes, admitted(case, observed, results))


def _trial_with_reference(
    suites: Suites,
    executor: Executor,
    prepared: Prepared,
    outcomes: Sequence[Outcome],
    repeat: bool,
    known_wrong: Collection[str],
    known_steady: Collection[int],
) -> Trial:
    case = prepared.case

    def observe(other: Case) -> Observations | None:
        again = prepare(suites, other)
        if again is None:
            return None
        again = with_reference(again)
        return _observations(again, _execute(again, executor), executor)

    # The runs that diagnose a case are no costlier than the one that has just passed the limit.
    prepared = dataclasses.replace(
        prepared, request=msgspec.structs.replace(prepared.request, most_seconds=math.inf)
    )
    observed = _observations(prepared, outcomes, executor)
    results = judge(prepared.op, prepared.aspects, observed)
    diagnosed = observed
    if not any(outcome.hung for outcome in outcomes):  # Each further run would wait as long again.
        diagnosis = Diagnosis(prepared, executor, executor.sides, observe, known_wrong, known_steady)
        diagnosed = diagnosis.diagnose(observed, results, repeat)
        if _is_held_to_laws(prepared):
            diagnosed = Laws(prepared, executor, executor.sides).rule(diagnosed)
    if diagnosed is not observed:
        results = judge(prepared.op, prepared.aspects, diagnosed)
    if _is_held_to_laws(prepared):
        results = with_rulings(case, diagnosed, results)
    results = admitted(case, diagnosed, results)
    if case.input_class.option:
        results = _due_to_the_option(suites, executor, case, outcomes, results)
    flaky = frozenset(
        index
        for index, side in enumerate(diagnosed.sides)
        for aspect in prepared.aspects
        if _is_flaky(side, aspect)
    )
    is_random = any(side.reference.is_random for side in diagnosed.sides)
    return dataclasses.replace(
        trial_of(case, outcomes, results),
        flaky_sides=flaky,
        seldom_varied=diagnosed.seldom_varied,
        is_random=is_random,
        repeated=repeat,
    )


def _agree(prepared: Prepared, outcomes: Sequence[Outcome]) -> bool:
    """Whether both returned the same finite bits in the same way, so that there is nothing to judge."""
    old, new = outcomes
    if old.defaults != new.defaults or old.forward.state is not State.RETURNED or not are_alike(old, new):
        return False
    if (
        prepared.oracle
        and "backward" in prepared.aspects
        and differentiable(prepared.case)
        and not old.upstream
    ):
        return False  # Only the oracle knows whether both have lost a gradient.

    def conduct(result: PassResult) -> tuple[object, ...]:
        return result.state, result.aliases, result.strided, [each.dtype for each in result.tensors.values()]

    return all(
        old.of(aspect).failure is None
        and conduct(old.of(aspect)) == conduct(new.of(aspect))
        and all(np.isfinite(as_array(tensor)).all() for tensor in old.of(aspect).tensors.values())
        for aspect in ASPECTS
    )


def _agree_with_other_poison(prepared: Prepared, executor: Executor) -> bool:
    request = msgspec.structs.replace(prepared.request, poison=Poison(1, 1))
    return _agree(prepared, executor.run(executor.sides, request, reuse=True))


def _had_these_gradients(prepared: Prepared, outcomes: Sequence[Outcome]) -> bool:
    """A worker draws the same upstream gradients as the oracle does, if it has the same outputs."""
    if prepared.reference is None or prepared.aspects == ("forward",):
        return True
    wanted = {name: each.shape for name, each in prepared.reference.upstream.items()}
    return all(
        {name: outcome.forward.tensors[name].shape for name in outcome.upstream} == wanted
        for outcome in outcomes
        if outcome.forward.state is State.RETURNED
    )


def _is_held_to_laws(prepared: Prepared) -> bool:
    return isinstance(prepared.op, RecordedOp) or prepared.case.input_class.is_beyond_oracles


def _due_to_the_option(
    suites: Suites, executor: Executor, case: Case, outcomes: Sequence[Outcome], results: Results
) -> Results:
    """A difference that is also there with the binding's own value is for the oracle to judge."""
    tried = case.input_class.option
    assert tried
    usual = next((each for each in shared_options(outcomes) if each.option == tried.option), None)
    if usual is None:
        return {}
    if usual == tried or not any(each.status in RIGHT_SIDE for each in results.values()):
        return results
    as_it_was = dataclasses.replace(case.input_class, option=usual)
    control = run_trial(suites, executor, dataclasses.replace(case, input_class=as_it_was))
    return {topic: each for topic, each in results.items() if control.status(topic) not in RIGHT_SIDE}


def _is_in_range(prepared: Prepared, executor: Executor) -> bool:
    if prepared.oracle and is_complete(prepared.op, prepared.case):
        return in_range(prepared.case, prepared.oracle)
    return in_range(prepared.case, ReleaseSource(executor, 0))


def _execute(prepared: Prepared, executor: Executor) -> list[Outcome]:
    if prepared.case.input_class.mode == modes.DEEP:  # Each side needs most of the GPU's memory.
        return [executor.run([side], prepared.request)[0] for side in executor.sides]
    return executor.run(executor.sides, prepared.request, reuse=True)


def _observations(prepared: Prepared, outcomes: Sequence[Outcome], executor: Executor) -> Observations:
    observed = _with_references(prepared, outcomes, executor)
    terms = outcomes[0].gradient_terms | outcomes[-1].gradient_terms
    for side in observed.sides if terms else ():
        observed = observed.with_reference(
            side.reference, dataclasses.replace(side.reference, gradient_terms=terms)
        )
    return observed


def _with_references(prepared: Prepared, outcomes: Sequence[Outcome], executor: Executor) -> Observations:
    if prepared.case.input_class.is_beyond_oracles and len(outcomes) == 1:
        raise UsageError(
            f"No oracle has a result for this case ({prepared.case.input_class.name}), so it needs two "
            f"targets. Run `harness compare OLD NEW --op {prepared.op.name}`."
        )
    if _is_held_to_laws(prepared):
        return Laws(prepared, executor, executor.sides).observations(outcomes)
    if prepared.case.input_class.mode in modes.STACKS:
        assert prepared.reference
        reference = stacks.of_one_copy(prepared.reference)
        return Observations(tuple(Side(stacks.worst_copy(each, reference), reference) for each in outcomes))
    references = _references(prepared, outcomes)
    return Observations(tuple(map(Side, outcomes, references)))


def _references(prepared: Prepared, outcomes: Sequence[Outcome]) -> list[Reference]:
    """The truth for each side, given the options that were in effect there."""
    op = prepared.op
    case = prepared.case
    inputs = prepared.request.inputs
    if prepared.oracle is None:
        if len(outcomes) == 1:
            raise UsageError(f"Op {op.name!r} has no oracle, so it can only be compared between two targets.")
        old, new = (evaluation_of(outcome, case) for outcome in outcomes)
        # Where the old release returned nothing, the new one has only itself to be compared with.
        tensors = {aspect: old.tensors[aspect] or new.tensors[aspect] for aspect in old.tensors}
        merged = dataclasses.replace(old, tensors=tensors, upstream=old.upstream or new.upstream)
        return [from_results(op, case, inputs, merged)] * 2

    by_defaults = {repr({}): prepared.reference} if prepared.reference else {}
    for outcome in outcomes:
        if outcome.forward.state is State.RETURNED and repr(outcome.defaults) not in by_defaults:
            by_defaults[repr(outcome.defaults)] = from_oracle(
                op, case.given(outcome.defaults), inputs, prepared.oracle
            )
    fallback = next(iter(by_defaults.values()), Reference(op, case, inputs))
    return [by_defaults.get(repr(outcome.defaults), fallback) for outcome in outcomes]


def _is_flaky(side: Side, aspect: str) -> bool:
    if aspect in side.dependence:
        return Fault.FLAKY in faults_of(side, aspect)
    if side.rerun is None or side.reference.is_random:
        return False
    once = worst(judge_outputs(side, aspect))
    if once.state is not State.WRONG:
        return False
    twice = worst(judge_outputs(dataclasses.replace(side, outcome=side.rerun), aspect))
    return not math.isclose(once.excess, twice.excess, rel_tol=0.01)
