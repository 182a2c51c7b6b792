"""Runs one case on each release and compares what they did."""

import dataclasses
import itertools
import time
from collections.abc import Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass, field

import torch

from harness.cases import modes
from harness.cases.case import Case, specs
from harness.cases.tensors import Tensors, gradient_layouts, input_layouts, input_values
from harness.checks.numerics import status as table
from harness.checks.numerics.judge import (
    Judgement,
    beyond_rounding,
    distances,
    judge_outputs,
    same_values,
    worst,
)
from harness.checks.numerics.reference import Expected, Reference, expectation, reference
from harness.errors import UsageError
from harness.report.model import Kind, Status
from harness.suite.loading import Suites, suite_mistake
from harness.suite.op import ASPECTS, Op
from harness.suite.tensors import Floats
from harness.worker.outcome import READS_OUTSIDE, READS_UNINITIALISED, Outcome, Pass
from harness.worker.process import Worker, WorkerDied

VARIES = "varies from run to run"
Topic = tuple[Kind, str, str]
"""A kind, an aspect, and which fault or property of it is meant (empty for the values)."""

# A hang is a wait of this many times the slowest call so far. A GPU's first call also compiles.
_PATIENCE = 30
_LEAST_WAIT = {"cpu": 20.0, "cuda": 60.0}
_FIRST_WAIT = {"cpu": 60.0, "cuda": 300.0}


@dataclass(frozen=True)
class Result:
    status: Status
    summary: str
    old: Judgement | None
    new: Judgement
    demanding: bool = True
    warning: str = ""


@dataclass(frozen=True)
class Trial:
    case: Case
    results: dict[Topic, Result] = field(default_factory=dict)
    """Empty if the case's class changes nothing about these arguments."""
    configs: int = 1
    interpreted: bool = False
    ran: frozenset[str] = frozenset()

    def status(self, topic: Topic) -> Status | None:
        return self.results[topic].status if topic in self.results else None

    @property
    def hung(self) -> bool:
        return any(side and side.state == "hung" for r in self.results.values() for side in (r.old, r.new))


class Trials:
    """The workers (old and new, or one alone), and how long they have been taking."""

    def __init__(self, suites: Suites, workers: Sequence[Worker]) -> None:
        self.suites, self.workers = suites, workers
        self._slowest: dict[str, float] = {}
        self._cancelled = False

    def cancel(self) -> None:
        """From another thread: make the case in progress end now, without an outcome."""
        self._cancelled = True
        for worker in self.workers:
            worker.hang_up()

    def run(self, case: Case, repeat: bool = False) -> Trial:
        """With `repeat`, or if a result is wrong, the case runs again to see what it depends on."""
        op = self.suites.ops[case.op]
        invalid = case.input_class.kind in op.refuses
        if not _applies(op, case):
            return Trial(case)
        try:
            inputs = input_values(case)
            truth = reference(op, case, inputs) if op.oracle and not invalid else None
        except Exception as error:
            raise suite_mistake(error, self.suites.paths) from error
        upstream = {} if invalid else truth.upstream if truth else None
        if case.input_class.gradient and not _alters_gradient(case, upstream):
            return Trial(case)
        if deep := case.input_class.mode == modes.DEEP:
            assert truth and op.deep
            outcomes = [self._ask([worker], case, inputs, upstream, (0, 0))[0] for worker in self.workers]
            _take_worst_copies(outcomes, truth, op.deep.stacked)
        else:
            outcomes = self._ask(self.workers, case, inputs, upstream, (0, 0))
        if invalid:
            return _trial(case, outcomes, {("numerics", "forward", ""): _refusal(outcomes)})
        truth = truth or _old_as_reference(op, case, inputs, outcomes)
        aspects = [a for a in ASPECTS if truth.expected[a] or a == "forward"]
        if case.input_class.gradient:
            aspects.remove("forward")  # It never sees the gradient.
        judged = [
            {a: judge_outputs(outcome.of(a), truth.expected[a]) for a in aspects} for outcome in outcomes
        ]
        # A GPU's atomics add in any order, so other bits may be a release's own jitter.
        alike = {a: same_values(outcomes[0].of(a).tensors, outcomes[-1].of(a).tensors) for a in aspects}
        repeat |= self.workers[0].launcher.device == "cuda" and not all(alike.values())
        if not deep and (repeat or any(worst(j).state == "wrong" for each in judged for j in each.values())):
            again = self._ask(self.workers, case, inputs, upstream, (1, 1))
            for worker, first, second, each in zip(self.workers, outcomes, again, judged, strict=True):
                for aspect in aspects:
                    expected = truth.expected[aspect]
                    alike[aspect] |= not same_values(first.of(aspect).tensors, second.of(aspect).tensors)
                    if beyond_rounding(first.of(aspect), second.of(aspect), expected):
                        fault = self._dependence(
                            worker, case, inputs, upstream, aspect, first.of(aspect), expected
                        )
                        first.of(aspect).faults.setdefault(
                            fault, "and its result depends on that" * (fault != VARIES)
                        )
                        if worst(each[aspect]).state == "right":
                            each[aspect] = judge_outputs(second.of(aspect), expected)
        results: dict[Topic, Result] = {}
        for aspect in aspects:
            halves = [outcome.of(aspect) for outcome in outcomes]
            results |= _compare(
                op,
                aspect,
                halves,
                table.most_telling([each[aspect] for each in judged]),
                truth.expected[aspect],
                alike[aspect],
            )
        return _trial(case, outcomes, results)

    def _dependence(
        self,
        worker: Worker,
        case: Case,
        inputs: Tensors,
        upstream: Tensors | None,
        aspect: str,
        first: Pass,
        expected: dict[str, Expected],
    ) -> str:
        """Two runs with different poison differ: change one poison at a time to see which did it."""
        for poison, fault in (((0, 0), VARIES), ((1, 0), READS_UNINITIALISED)):
            if beyond_rounding(
                first, self._ask([worker], case, inputs, upstream, poison)[0].of(aspect), expected
            ):
                return fault
        return READS_OUTSIDE

    def _ask(
        self,
        workers: Sequence[Worker],
        case: Case,
        inputs: Tensors,
        upstream: Tensors | None,
        poison: tuple[int, int],
    ) -> list[Outcome]:
        if self._cancelled:
            raise CancelledError
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.send("run", case=case.to_json(), inputs=inputs, upstream=upstream, poison=poison)
        started = time.monotonic()
        outcomes = [self._outcome(worker, case.op, started) for worker in workers]
        if self._cancelled:
            raise CancelledError
        for outcome in outcomes:
            if outcome.forward.state in ("gap", "unsupported", "refused"):
                outcome.backward.message = (
                    "refuses: " if outcome.forward.state == "refused" else ""
                ) + outcome.forward.message
        return outcomes

    def _outcome(self, worker: Worker, op: str, started: float) -> Outcome:
        device = worker.launcher.device
        wait = (
            max(_LEAST_WAIT[device], _PATIENCE * self._slowest[op])
            if op in self._slowest
            else _FIRST_WAIT[device]
        )
        outcome, running = Outcome(), "forward"
        try:
            while "partial" in (reply := worker.receive(wait)):
                outcome, running = Outcome.from_message(reply["partial"]), "backward"
        except WorkerDied as death:
            return dataclasses.replace(outcome, **{running: Pass(death.state, f"the process {death}")})  # type: ignore[arg-type]
        if "failed" in reply:
            return dataclasses.replace(outcome, **{running: Pass(*reply["failed"])})  # type: ignore[arg-type]
        if worker is self.workers[0]:  # The second one's time includes the wait for the first.
            self._slowest[op] = max(self._slowest.get(op, 0.0), time.monotonic() - started)
        return Outcome.from_message(reply["outcome"])


def _applies(op: Op, case: Case) -> bool:
    chosen = case.input_class
    floats = [spec for spec in specs(case.args).values() if isinstance(spec, Floats)]
    return bool(
        (not chosen.inputs or input_layouts(op, case))
        and (not chosen.gradient or any(spec.grad for spec in floats))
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
    return Trial(case, results, configs, interpreted, frozenset(name for o in outcomes for name in o.ran))


def _old_as_reference(op: Op, case: Case, inputs: Tensors, outcomes: list[Outcome]) -> Reference:
    if len(outcomes) == 1:
        raise UsageError(f"Op {op.name!r} has no oracle, so it can only be compared between two targets.")
    # Both sides round, and nothing measures the case's conditioning, hence the wider unit.
    unit = 8 * torch.finfo(torch.float16 if op.tf32 else getattr(torch, case.dtype)).eps
    expected = {
        aspect: {
            name: expectation(case, inputs, tensor, tensor, [], 0.0 if aspect in op.exact else unit)
            for name, tensor in (outcomes[0].of(aspect).tensors or outcomes[1].of(aspect).tensors).items()
        }
        for aspect in ASPECTS
    }
    return Reference(expected, {})


def _result(sides: list[Judgement], same: bool, demanding: bool = True) -> Result:
    old, new = sides[0] if len(sides) == 2 else None, sides[-1]
    found = table.status(old, new, same)
    warning = "markedly less accurate, though still in tolerance" if table.less_accurate(old, new) else ""
    return Result(found, table.summary(found, old, new), old, new, demanding, warning)


def _refusal(outcomes: list[Outcome]) -> Result:
    """For an invalid input any error is right."""

    def judged(half: Pass) -> Judgement:
        if half.state == "returned":
            return Judgement("wrong", "accepts an invalid input", excess=float("inf"))
        return (
            Judgement("right", "refuses it")
            if half.state in ("refused", "raised")
            else Judgement(half.state, half.message)
        )

    # A release that refuses everything would pass, so this is no coverage of the op.
    return _result([judged(outcome.forward) for outcome in outcomes], same=True, demanding=False)


def _compare(
    op: Op,
    aspect: str,
    halves: list[Pass],
    sides: list[Judgement],
    expected: dict[str, Expected],
    alike: bool,
) -> dict[Topic, Result]:
    returned = any(half.state == "returned" for half in halves)
    demanding = returned and any(wanted.demanding for wanted in expected.values())
    results: dict[Topic, Result] = {("numerics", aspect, ""): _result(sides, alike, demanding)}
    # A release that never ran its kernels says nothing about whether they stay in bounds.
    if any(half.state in ("gap", "skipped") for half in halves):
        return results
    for fault in dict.fromkeys(fault for half in halves for fault in half.faults):
        if fault not in halves[-1].faults and halves[-1].state != "returned":
            continue
        touched = [
            Judgement("wrong", ", ".join(filter(None, [fault, half.faults[fault]])), excess=float("inf"))
            if fault in half.faults
            else Judgement("right", "clean")
            for half in halves
        ]
        results["numerics" if fault == VARIES else "memory", aspect, fault] = _result(touched, same=True)
    if len(halves) == 2 and all(half.state == "returned" for half in halves):
        results |= _interface(op, aspect, halves[0], halves[1], expected)
    return results


def _interface(
    op: Op, aspect: str, old: Pass, new: Pass, expected: dict[str, Expected]
) -> dict[Topic, Result]:
    """What a caller can notice besides the values: the outputs' dtypes, and whose memory they are."""
    results: dict[Topic, Result] = {}
    for name, wanted in expected.items():
        if name in old.tensors and name in new.tensors and old.tensors[name].dtype != new.tensors[name].dtype:
            before, after = (str(half.tensors[name].dtype).removeprefix("torch.") for half in (old, new))
            broke = wanted.dtype.is_floating_point and old.tensors[name].dtype == wanted.dtype
            results["numerics", aspect, "dtype"] = Result(
                "regressed" if broke else "changed",
                f"`{name}` is {after} (before: {before})",
                Judgement("right", before, name),
                Judgement("wrong" if broke else "right", after, name),
            )
    if changed := sorted(path for path in {*old.aliases} ^ {*new.aliases} if path not in op.overwrites):
        shares = changed[0] in new.aliases
        results["memory", aspect, "aliasing"] = Result(
            "regressed" if shares else "changed",
            f"the result {'now' if shares else 'no longer'} shares memory with `{changed[0]}`",
            Judgement("right"),
            Judgement("wrong" if shares else "right"),
        )
    return results
