"""Runs one case on each release and compares what they did."""

import dataclasses
import inspect
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from harness.cases import modes
from harness.cases.case import Case, specs
from harness.cases.tensors import Tensors, gradient_layouts, input_layouts, input_values
from harness.checks.numerics import programs, topics
from harness.checks.numerics.crew import Crew, Question
from harness.checks.numerics.judge import (
    Judgement,
    beyond_rounding,
    distances,
    judge_outputs,
    same_values,
    within_jitter,
    worst,
)
from harness.checks.numerics.kept import Kept
from harness.checks.numerics.reference import Expected, Reference, expectation, reference
from harness.checks.numerics.status import most_telling
from harness.checks.numerics.topics import VALUES, VARIES, Result, Topic
from harness.errors import UsageError
from harness.report.model import Status
from harness.suite.loading import Suites, suite_mistake
from harness.suite.op import ASPECTS, Op
from harness.suite.tensors import Floats
from harness.worker.outcome import READS_OUTSIDE, READS_UNINITIALISED, Outcome, Pass
from harness.worker.process import Worker


@dataclass(frozen=True)
class Trial:
    case: Case
    results: dict[Topic, Result] = field(default_factory=dict)
    """Empty if the case's class changes nothing about these arguments."""
    configs: int = 1
    interpreted: bool = False
    ran: frozenset[str] = frozenset()
    kept_eager: bool = False
    unsteady: bool = False
    """Whether a result's error changed when the case ran again, and neither rounding nor poison did it."""

    def status(self, topic: Topic) -> Status | None:
        return self.results[topic].status if topic in self.results else None

    @property
    def hung(self) -> bool:
        return any(side and side.state == "hung" for r in self.results.values() for side in (r.old, r.new))


@dataclass
class _Variation:
    jittery: set[str] = field(default_factory=set)
    """The aspects whose bits differ between two runs of the old release."""
    unsteady: bool = False


class Trials:
    def __init__(self, suites: Suites, workers: Sequence[Worker], kept: Sequence[Kept | None] = ()) -> None:
        self.suites, self.crew = suites, Crew(workers, kept)

    def run(self, case: Case, repeat: bool = False, alone: bool = False) -> Trial:
        """With `repeat`, or if a result is wrong, the case runs again to see what it depends on."""
        op, workers = self.suites.ops[case.op], self.crew.workers[-1:] if alone else self.crew.workers
        if not _applies(op, case):
            return Trial(case)
        invalid = case.input_class.kind in op.refuses
        try:
            inputs = input_values(case)
        except Exception as error:
            raise suite_mistake(error, self.suites.paths) from error
        truth = self._reference(case, inputs) if not invalid and _is_complete(op, case) else None
        forward_only = invalid or case.input_class.mode == modes.GRAPHED
        question = Question(case, inputs, {} if forward_only else truth.upstream if truth else None)
        backward_only = bool(case.input_class.gradient) and not input_layouts(op, case)
        if backward_only and not _alters_gradient(case, question.upstream):
            return Trial(case)
        if deep := case.input_class.mode == modes.DEEP:
            assert truth and op.deep
            outcomes = [self.crew.ask([worker], question)[0] for worker in workers]
            _take_worst_copies(outcomes, truth, op.deep.stacked)
        else:
            outcomes = self.crew.ask(workers, question, reuse=True)
        if invalid:
            return _trial(case, outcomes, {VALUES: topics.refusal(outcomes)})
        expected = [each.expected for each in self._references(question, outcomes, truth)]
        aspects = [a for a in ASPECTS if (not backward_only if a == "forward" else expected[-1][a])]
        aspects = aspects[:1] if forward_only else aspects
        judged = [
            {a: judge_outputs(outcome.of(a), wanted[a]) for a in aspects}
            for outcome, wanted in zip(outcomes, expected, strict=True)
        ]
        # A GPU's atomics add in any order, so other bits may be a release's own jitter.
        alike = {a: same_values(outcomes[0].of(a).tensors, outcomes[-1].of(a).tensors) for a in aspects}
        repeat |= workers[0].pool.device == "cuda" and not all(alike.values())
        wrong = any(worst(j).state == "wrong" for each in judged for j in each.values())
        variation = _Variation()
        if not deep and (repeat or wrong):
            again = self.crew.ask(workers, dataclasses.replace(question, poison=(1, 1)), reuse=not wrong)
            variation = self._compare_runs(workers, question, (outcomes, again), expected, judged)
        results: dict[Topic, Result] = {}
        for aspect in aspects:
            sides = most_telling([each[aspect] for each in judged])
            if op.program and aspect == "forward":
                sides = [programs.with_steps(s, each[aspect]) for s, each in zip(sides, judged, strict=True)]
            sides = [
                dataclasses.replace(s, defaults=o.defaults) for s, o in zip(sides, outcomes, strict=True)
            ]
            halves = [outcome.of(aspect) for outcome in outcomes]
            results |= topics.compare(op, aspect, halves, sides, expected[-1][aspect], alike[aspect])
            if aspect in variation.jittery:
                results["numerics", aspect, ""] = results["numerics", aspect, ""].given_jitter()
        if VALUES in results:
            values = results[VALUES]
            results |= topics.changed_texts(outcomes, values) or topics.changed_defaults(outcomes, values)
        return dataclasses.replace(_trial(case, outcomes, results), unsteady=variation.unsteady)

    def _compare_runs(
        self,
        workers: Sequence[Worker],
        question: Question,
        runs: tuple[list[Outcome], list[Outcome]],
        expected: list[dict[str, dict[str, Expected]]],
        judged: list[dict[str, list[Judgement]]],
    ) -> _Variation:
        """What only the second run shows is added to the first one's faults and to `judged`."""
        variation = _Variation()
        for side, aspect in itertools.product(range(len(workers)), judged[0]):
            first, second = (run[side].of(aspect) for run in runs)
            wanted, once = expected[side][aspect], worst(judged[side][aspect])
            first.faults = second.faults | first.faults  # A write can leave one poison as it was.
            varied = not same_values(first.tensors, second.tensors)
            if varied and side == 0:
                variation.jittery.add(aspect)
            if beyond_rounding(first, second, wanted):
                fault = self._dependence(workers[side], question, aspect, first, second, wanted)
                first.faults.setdefault(fault, "and its result depends on that" * (fault != VARIES))
                if once.state == "right":
                    judged[side][aspect] = judge_outputs(second, wanted)
                variation.unsteady |= fault == VARIES
            elif varied and once.state == "wrong":
                twice = worst(judge_outputs(second, wanted))
                variation.unsteady |= not math.isclose(once.excess, twice.excess, rel_tol=0.01)
        return variation

    def _reference(self, case: Case, inputs: Tensors) -> Reference:
        try:
            return reference(self.suites.ops[case.op], case, inputs)
        except Exception as error:
            raise suite_mistake(error, self.suites.paths) from error

    def _references(
        self, question: Question, outcomes: list[Outcome], truth: Reference | None
    ) -> list[Reference]:
        """The truth for each side, given the options that were in effect there."""
        case, op = question.case, self.suites.ops[question.case.op]
        if not op.oracle:
            return [_old_as_reference(op, case, question.inputs, outcomes)] * len(outcomes)
        known = {repr({}): truth} if truth else {}
        for outcome in outcomes:
            if outcome.forward.state == "returned" and repr(outcome.defaults) not in known:
                known[repr(outcome.defaults)] = self._reference(case.given(outcome.defaults), question.inputs)
        other = next(iter(known.values()), Reference({aspect: {} for aspect in ASPECTS}, {}))
        return [known.get(repr(outcome.defaults), other) for outcome in outcomes]

    def _dependence(
        self,
        worker: Worker,
        question: Question,
        aspect: str,
        first: Pass,
        second: Pass,
        expected: dict[str, Expected],
    ) -> str:
        """Two runs with different poison differ: change one poison at a time to see which did it."""

        def with_poison(poison: tuple[int, int]) -> Pass:
            return self.crew.ask([worker], dataclasses.replace(question, poison=poison))[0].of(aspect)

        again = with_poison((0, 0))
        if beyond_rounding(first, again, expected) or within_jitter(first, second, again):
            return VARIES
        if beyond_rounding(first, with_poison((1, 0)), expected):
            return READS_UNINITIALISED
        # A rare race spoils one run only, and must not be blamed on the poison that is left.
        return READS_OUTSIDE if beyond_rounding(first, with_poison((1, 1)), expected) else VARIES


def _is_complete(op: Op, case: Case) -> bool:
    """Whether the oracle can be called without waiting for a package's defaults."""
    if not op.oracle:
        return False
    try:
        signature = inspect.signature(op.oracle)
        given = signature.bind_partial(**case.args).arguments
    except (TypeError, ValueError):  # Calling it names the mistake, if it is one.
        return True
    optional = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    return all(
        name in given or each.default is not each.empty or each.kind in optional
        for name, each in signature.parameters.items()
    )


def _applies(op: Op, case: Case) -> bool:
    chosen = case.input_class
    floats = [spec for spec in specs(case.args).values() if isinstance(spec, Floats)]
    return bool(
        (not chosen.inputs or input_layouts(op, case))
        and (not chosen.gradient or any(spec.grad for spec in floats) or input_layouts(op, case))
        and (not chosen.values or any(spec.extremes for spec in floats))
        and (not chosen.dtype or any(spec.dtype is None for spec in floats))
    )


def _alters_gradient(case: Case, upstream: Tensors | None) -> bool:
    """Without an oracle the outputs' shapes are unknown, and are taken to be like the inputs'."""
    return bool(gradient_layouts(case, input_values(case) if upstream is None else upstream))


def _take_worst_copies(outcomes: list[Outcome], truth: Reference, stacked: Sequence[str]) -> None:
    """Of the least and the greatest value over a deep case's copies, keep the one further from the truth."""
    for name in set(truth.expected["backward"]) - set(stacked):
        del truth.expected["backward"][name]  # A sum over the copies, which the small case does not predict.
    for outcome, aspect in itertools.product(outcomes, ASPECTS):
        tensors = outcome.of(aspect).tensors
        for name, (least, greatest) in tensors.items():
            wanted = truth.expected[aspect].get(name)
            tensors[name] = least
            if wanted and least.shape == wanted.truth.shape:
                tensors[name] = least.where(
                    distances(least, wanted.truth) > distances(greatest, wanted.truth), greatest
                )


def _trial(case: Case, outcomes: list[Outcome], results: dict[Topic, Result]) -> Trial:
    configs, interpreted = max(o.configs for o in outcomes), any(o.interpreted for o in outcomes)
    ran = frozenset(name for o in outcomes for name in o.ran)
    return Trial(case, results, configs, interpreted, ran, any(o.kept_eager for o in outcomes))


def _old_as_reference(op: Op, case: Case, inputs: Tensors, outcomes: list[Outcome]) -> Reference:
    if len(outcomes) == 1:
        raise UsageError(f"Op {op.name!r} has no oracle, so it can only be compared between two targets.")
    autocast = case.input_class.mode == modes.AUTOCAST
    # Both sides round, and nothing measures the case's conditioning, hence the wider unit.
    unit = 8 * torch.finfo(torch.float16 if op.tf32 or autocast else getattr(torch, case.dtype)).eps
    expected = {
        aspect: {
            name: expectation(case, inputs, tensor, tensor, [], 0.0 if aspect in op.exact else unit)
            for name, tensor in (outcomes[0].of(aspect).tensors or outcomes[1].of(aspect).tensors).items()
        }
        for aspect in ASPECTS
    }
    return Reference(expected, {})
