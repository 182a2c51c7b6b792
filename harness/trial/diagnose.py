"""The fourth step of a trial: more runs, where the first ones leave a question open.

Each function returns the observations that it was given, or ones that know more.
"""

import dataclasses
import math
from collections.abc import Callable, Collection, Sequence

import msgspec

from harness.cases import modes
from harness.cases.case import Case
from harness.cases.tensors import seed_for
from harness.judge import distribution, reference
from harness.judge.arrays import same_values
from harness.judge.comparators import beyond_rounding, compare, within_jitter
from harness.judge.judgement import Judgement
from harness.judge.observations import Observations, Side
from harness.judge.outcomes import Results, accuracy_gaps, judge_outputs, uses_distribution
from harness.judge.reference import MOST_SAMPLES, Reference
from harness.judge.reference_source import Evaluation, ReferenceSource
from harness.judge.tolerance import Strictness
from harness.model.finding import PLAIN_ERROR
from harness.model.states import Fault, State
from harness.trial import chance, seeds
from harness.trial.execute import Executor, ReleaseSource
from harness.trial.prepare import Prepared
from harness.worker.messages import Poison
from harness.worker.outcome import Outcome, PassResult
from harness.worker.wire import Packed

_REDRAWS = 16
_LEAST_RECURRENCES = 5
"""In `_REDRAWS` other values. Where a case is ill-conditioned, either side can be near the truth by luck."""
_PLAINLY_WRONG = 1000.0
"""Times the tolerance, in a quarter of the elements. More samples would not excuse that."""
_ENOUGH_RELEASE_SAMPLES = 8
"""For an error that large in any number of elements. A release is far slower than an oracle."""
_CLEARLY_WRONG = 16.0
"""Times the tolerance, where another case has already shown the fault with all of its samples."""
_POISON_REPEATS = 3
"""Before a difference is blamed on a read that no guard saw."""

Observe = Callable[[Case], Observations | None]
"""The first two steps of a trial, for another case."""


@dataclasses.dataclass(frozen=True)
class Diagnosis:
    prepared: Prepared
    executor: Executor
    sides: Sequence[int]
    observe: Observe
    known_wrong: Collection[str] = ()
    """The aspects in which a like case is wrong, and not at random. Fewer runs then confirm the fault."""
    known_steady: Collection[int] = ()
    """The sides that have already stayed steady over many runs, in a case where the other one varied."""

    def diagnose(self, observed: Observations, results: Results, repeat: bool) -> Observations:
        """With `repeat`, or if a result is wrong, the case runs again to see what it depends on."""
        aspects = self.prepared.aspects
        # A wrong result may be another draw of a random one, or rounding that the first samples missed.
        wrong = any(side.state is State.WRONG for result in results.values() for side in result.sides)
        if wrong:
            observed = self._sample_randomness(observed)
            observed = self._calibrate(observed, self._may_be_rounding)
            wrong = any(each.state is State.WRONG for side in observed.sides for each in self._outputs(side))
        if self.prepared.case.input_class.mode in modes.STACKS:
            return observed
        first, last = (observed.sides[index].outcome for index in (0, -1))
        differ = not all(same_values(first.of(aspect).tensors, last.of(aspect).tensors) for aspect in aspects)
        # A GPU's atomics add in any order, so other bits may be a release's own jitter.
        if repeat or wrong or (differ and self.executor.device == "cuda"):
            observed = self._rerun_with_other_poison(observed, reuse=not wrong)
        if differ and not wrong:
            observed = self._rule_out_precision_loss(observed)
        if differ:
            observed = self._confirm_accuracy_gaps(observed)
            observed = self._try_old_defaults(observed)
        return observed

    def _outputs(self, side: Side) -> list[Judgement]:
        return [each for aspect in self.prepared.aspects for each in judge_outputs(side, aspect)]

    def _source(self, observed: Observations, index: int) -> ReferenceSource:
        """The oracle, or else the release whose results are the reference."""
        if self.prepared.oracle:
            return self.prepared.oracle
        own = observed.sides[index].reference_from
        if own is not None:
            return ReleaseSource(self.executor, self.sides[own])
        old_returned = observed.sides[0].outcome.forward.state is State.RETURNED
        return ReleaseSource(self.executor, self.sides[0 if old_returned else -1])

    def _may_be_rounding(self, side: Side) -> bool:
        samples = side.reference.samples
        wrong = []
        for aspect in self.prepared.aspects:
            found = [each for each in judge_outputs(side, aspect) if each.state is State.WRONG]
            if samples and not self.prepared.oracle and aspect in self.known_wrong:
                found = [each for each in found if each.excess < _CLEARLY_WRONG]
            wrong += found
        if samples == 0:  # Nothing is known yet about the case's conditioning.
            return any(each.element for each in wrong)
        if not self.prepared.oracle and samples >= _ENOUGH_RELEASE_SAMPLES:
            wrong = [each for each in wrong if each.excess < _PLAINLY_WRONG or each.tolerance == 0]
        return any(
            each.wrong_where is not None
            and (each.excess < _PLAINLY_WRONG or each.wrong_where.mean() < 0.25 or each.wrong_where.size < 16)
            for each in wrong
        )

    def _calibrate(self, observed: Observations, in_doubt: Callable[[Side], bool]) -> Observations:
        """Evaluate the reference on more perturbed inputs, until the doubt is gone or the samples are."""
        for index in range(len(observed.sides)):
            source = self._source(observed, index)
            while observed.sides[index].reference.samples < MOST_SAMPLES and in_doubt(observed.sides[index]):
                known = observed.sides[index].reference
                better = known
                if known.samples == 0 and not known.is_random:
                    better = reference.with_own_truth(known, source)
                better = reference.sampled(better, source, max(4 * known.samples, reference.FIRST_SAMPLES))
                observed = observed.with_reference(known, better)
        return observed

    def _sample_randomness(self, observed: Observations) -> Observations:
        """If the reference is random, gather the draws that its comparator needs."""
        for index in range(len(observed.sides)):
            source = self._source(observed, index)
            side = observed.sides[index]
            known = side.reference
            if not any(each.state is State.WRONG for each in self._outputs(side)):
                continue
            if not known.draws:
                random = self._as_random(known, source, index)
                if random is None:
                    continue
                numbers = range(1, 2 * distribution.DRAWS + 1)
                draws = random.draws or _draws(known, seeds.Reseeded(source, random.seeds), numbers)
                observed = observed.with_reference(known, dataclasses.replace(random, draws=draws))
                side = observed.sides[index]
            if any(uses_distribution(side, key) for key in known.outputs):
                release = seeds.Reseeded(
                    ReleaseSource(self.executor, self.sides[index]), side.reference.seeds
                )
                own = dataclasses.replace(known, case=self.prepared.case)
                # Not the reference's numbers, so that the two sets are independent.
                numbers = range(1000, 1000 + distribution.DRAWS)
                observed = observed.with_side(index, draws=_draws(own, release, numbers))
        return observed

    def _as_random(self, known: Reference, source: ReferenceSource, index: int) -> Reference | None:
        """The reference, marked with what makes it random. None if nothing does."""
        if self.prepared.oracle or self.known_wrong:
            return known if known.is_random else None
        if _varies(known, source):
            return dataclasses.replace(known, is_random=True)
        seeded = seeds.with_seeds(known, source)
        if seeded and seeds.uses_each(seeded.seeds, known, ReleaseSource(self.executor, self.sides[index])):
            return seeded
        return known if known.is_random else None

    def _run_with(self, sides: Sequence[int], poison: Poison, reuse: bool = False) -> list[Outcome]:
        return self.executor.run(sides, msgspec.structs.replace(self.prepared.request, poison=poison), reuse)

    def _run_again(self, index: int) -> Outcome:
        return self.executor.run([self.sides[index]], self.prepared.request)[0]

    def _rerun_with_other_poison(self, observed: Observations, reuse: bool) -> Observations:
        for index, rerun in enumerate(self._run_with(self.sides, Poison(1, 1), reuse)):
            observed = observed.with_side(index, rerun=rerun)

        def differing(side: Side) -> list[str]:
            assert side.rerun
            return [
                aspect
                for aspect in self.prepared.aspects
                if beyond_rounding(
                    side.outcome.of(aspect), side.rerun.of(aspect), side.reference.expected[aspect]
                )
            ]

        # Poison is huge or NaN. A smaller difference may be the order of additions.
        def in_doubt(side: Side) -> bool:
            assert side.rerun
            runs = (side, dataclasses.replace(side, outcome=side.rerun))
            return (
                not side.reference.is_random
                and bool(differing(side))
                and any(map(self._may_be_rounding, runs))
            )

        observed = self._calibrate(observed, in_doubt)
        for index, side in enumerate(observed.sides):
            dependence = {aspect: self._dependence(index, side, aspect) for aspect in differing(side)}
            observed = observed.with_side(index, dependence=dependence)
        for aspect in self.prepared.aspects:
            observed = chance.with_shared_variation(observed, aspect, self._run_again, self.known_steady)
        return observed

    def _dependence(self, index: int, side: Side, aspect: str) -> Fault:
        """Two runs with different poison differ: change one poison at a time to see which did it."""
        assert side.rerun
        first = side.outcome.of(aspect)
        expected = side.reference.expected[aspect]

        def run_with(fresh: int, outside: int) -> PassResult:
            return self._run_with([self.sides[index]], Poison(fresh, outside))[0].of(aspect)

        again = run_with(0, 0)
        if beyond_rounding(first, again, expected) or within_jitter(first, side.rerun.of(aspect), again):
            return Fault.FLAKY
        if side.reference.is_random and side.outcome.drew_random and _seldom_repeats(first, run_with):
            return Fault.FLAKY
        # A race spoils some runs only, whatever their poison. So the difference must come and go with it.
        for fault, poison in ((Fault.READS_UNINITIALISED, (1, 0)), (Fault.READS_OUTSIDE, (1, 1))):
            if beyond_rounding(first, run_with(*poison), expected):
                is_due_to_poison = all(
                    not beyond_rounding(first, run_with(0, 0), expected)
                    and beyond_rounding(first, run_with(*poison), expected)
                    for _ in range(0 if fault in first.faults else _POISON_REPEATS)
                )
                return fault if is_due_to_poison else Fault.FLAKY
        return Fault.FLAKY

    def _rule_out_precision_loss(self, observed: Observations) -> Observations:
        """If one side alone rounds to 16 bits, both get the strictest tolerance that the other meets."""
        known = observed.sides[0].reference
        old, new = (set(side.outcome.rounds_to) - {self.prepared.case.dtype} for side in observed.sides)
        if not (old < new or new < old) or known is not observed.sides[1].reference or known.is_random:
            return observed
        strict = observed
        for strictness in Strictness:
            known = strict.sides[0].reference  # With the samples that the last round took.
            strict = strict.with_reference(known, dataclasses.replace(known, strictness=strictness))
            strict = self._calibrate(strict, self._may_be_rounding)
            direct = strict.sides[0 if old < new else 1]
            if not any(each.state is State.WRONG for each in self._outputs(direct)):
                return strict
        return observed

    def _confirm_accuracy_gaps(self, observed: Observations) -> Observations:
        """One side is near the truth and the other far, within plain torch's error. Also on other values?"""
        case = self.prepared.case
        gaps = accuracy_gaps(observed, self.prepared.aspects)
        recurrences = dict.fromkeys(gaps, 0)
        for number in range(_REDRAWS):
            if not recurrences:
                return observed
            other = self.observe(dataclasses.replace(case, seed=seed_for(case.seed, f"redraw {number}")))
            if other is None:
                return observed
            if not self.prepared.oracle:
                other = self._calibrate(other, lambda side: side.reference.samples == 0)
            for aspect, name in list(recurrences):
                far_side = gaps[aspect, name]
                near, far = (_named(other.sides[side], aspect, name) for side in (1 - far_side, far_side))
                recurrences[aspect, name] += bool(far.if_held_strictly) or far.state is State.WRONG
                if not near.is_near:
                    del recurrences[aspect, name]
        confirmed = frozenset(key for key, count in recurrences.items() if count >= _LEAST_RECURRENCES)
        return dataclasses.replace(observed, accuracy_gaps=confirmed)

    def _try_old_defaults(self, observed: Observations) -> Observations:
        """A changed default is harmless only if a caller can still ask for the old one."""
        old = observed.sides[0]
        new = observed.sides[-1]
        options = {name: old.outcome.defaults[name] for name in observed.changed_defaults}
        if not options or any(each.state is not State.RIGHT for each in judge_outputs(new, "forward")):
            return observed
        explicit = self.prepared.case.given(options)
        request = msgspec.structs.replace(self.prepared.request, case=Packed(explicit))
        (outcome,) = self.executor.run(self.sides[-1:], request)
        asked = Observations((Side(outcome, old.reference),))
        asked = self._calibrate(asked, self._may_be_rounding) if self.prepared.oracle else asked
        restored = all(each.state is State.RIGHT for each in judge_outputs(asked.sides[0], "forward"))
        return observed if restored else dataclasses.replace(observed, lost_defaults=True)


def _named(side: Side, aspect: str, name: str) -> Judgement:
    return next(
        (each for each in judge_outputs(side, aspect) if each.output == name), Judgement(State.SKIPPED)
    )


def _draws(known: Reference, source: ReferenceSource, numbers: Sequence[int]) -> tuple[Evaluation, ...]:
    """Fewer than were asked for if a call fails."""
    draws = []
    for number in numbers:
        draw = source.evaluate(known.case, known.inputs, known.upstream, number)
        if draw is None:
            break
        draws.append(draw)
    return tuple(draws)


def _varies(known: Reference, release: ReferenceSource) -> bool:
    """Whether a release gives other results from call to call, though it uses no visible generator."""
    expected = known.expected["forward"]
    elements = sum(each.truth.size for each in expected.values())
    calls = min(
        math.ceil(256 / max(elements, 1)), distribution.DRAWS
    )  # A small result often repeats by chance.
    for draw in _draws(known, release, range(1, calls + 1)):
        for name, each in expected.items():
            judgement = compare(name, draw.tensors["forward"].get(name), each)
            if judgement.state is State.WRONG and (judgement.error or 0) > PLAIN_ERROR:
                return True
    return False


def _seldom_repeats(first: PassResult, run_with: Callable[[int, int], PassResult]) -> bool:
    """A small random result that was not seeded can come out the same twice by chance."""
    return not all(same_values(first.tensors, run_with(0, 0).tensors) for _ in range(distribution.DRAWS))
