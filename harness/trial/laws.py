"""With no oracle, laws that any right op keeps say which release is wrong, so that a fix reads as a fix."""

import dataclasses
import functools
from collections.abc import Sequence

import msgspec
import numpy as np
import torch

from harness.cases.case import Case, substitute
from harness.cases.tensors import Tensors, all_layouts, arranged, gradient_layouts
from harness.judge.arrays import Array, as_array, distances, largest
from harness.judge.comparators import compare
from harness.judge.observations import NEW, OLD, Law, Observations, Ruling, Side
from harness.judge.outcomes import accuracy_gaps, judge_outputs
from harness.judge.reference import OutputKey, Reference, from_results
from harness.judge.reference_source import Evaluation, evaluation_of
from harness.model.states import State
from harness.suite.tensors import Recorded, TensorSpec
from harness.trial import differences, gradients, ties
from harness.trial.execute import Executor, ReleaseSource
from harness.trial.memory_law import MemoryLaw
from harness.trial.prepare import Prepared
from harness.worker.messages import Poison
from harness.worker.outcome import Outcome

# A law speaks if one side's error is about the whole gap between the sides, and the other's is a small part.
_BREAKS = 0.5
_KEEPS = 0.2
_SAME_WITHIN = 0.02
"""Of the largest value: how far the releases may still differ once a law has accounted for its part."""
_LOSS_MARGIN = 8.0
"""How many times more a fixed gradient may lose to rounding, since it has terms that the wrong one lacked."""


class Laws:
    def __init__(self, prepared: Prepared, executor: Executor, sides: Sequence[int]) -> None:
        self.prepared = prepared
        self.case = prepared.case
        self.releases = [ReleaseSource(executor, side) for side in sides]

    def observations(self, outcomes: Sequence[Outcome]) -> Observations:
        """For other strides each release is held to its own result without them, else to the old one's."""
        if self.case.input_class.is_strided and not any(outcome.hung for outcome in outcomes):
            sides = [
                Side(
                    outcome, self._without_strides(index, outcome) or self._own(outcome), reference_from=index
                )
                for index, outcome in enumerate(outcomes)
            ]
            # A release that returned nothing is still to be judged on what the other returned.
            fullest = max((side.reference for side in sides), key=lambda reference: len(reference.outputs))
            return Observations(
                tuple(
                    side
                    if len(side.reference.outputs) == len(fullest.outputs) or not _failed(side.outcome)
                    else Side(side.outcome, fullest)
                    for side in sides
                )
            )
        old, new = (evaluation_of(outcomes[index], self.case) for index in (0, -1))
        tensors = {aspect: old.tensors[aspect] or new.tensors[aspect] for aspect in old.tensors}
        merged = dataclasses.replace(old, tensors=tensors, upstream=old.upstream or new.upstream)
        reference = self._reference(self.case, self.prepared.request.inputs, merged, outcomes[0])
        return Observations(tuple(Side(outcome, reference) for outcome in outcomes))

    def _reference(self, case: Case, inputs: Tensors, results: Evaluation, outcome: Outcome) -> Reference:
        """A release that multiplies in tf32 has promised no more."""
        return from_results(
            dataclasses.replace(self.prepared.op, tf32=outcome.used_tf32), case, inputs, results
        )

    def _own(self, outcome: Outcome) -> Reference:
        return self._reference(
            self.case, self.prepared.request.inputs, evaluation_of(outcome, self.case), outcome
        )

    def _without_strides(self, index: int, outcome: Outcome) -> Reference | None:
        if outcome.forward.state is not State.RETURNED:
            return None

        def contiguous(_: str, spec: TensorSpec) -> TensorSpec:
            """A suite's tensors have no strides of their own."""
            if isinstance(spec, Recorded):
                return dataclasses.replace(spec, strides=None, offset=0)
            return spec

        input_class = self.case.input_class.without("inputs")
        if input_class.gradient_layout:
            input_class = input_class.without("gradient")
        case = dataclasses.replace(
            self.case, input_class=input_class, args=substitute(self.case.args, contiguous)
        )
        # A layout that broadcasts changes the values too.
        inputs = arranged(self.prepared.request.inputs, all_layouts(self.prepared.op, self.case))
        upstream = evaluation_of(outcome, self.case).upstream
        upstream = arranged(upstream, gradient_layouts(self.case, upstream))
        results = self.releases[index].evaluate(case, inputs, upstream)
        if results is None:
            return None
        return self._reference(case, inputs, dataclasses.replace(results, upstream=upstream), outcome)

    def rule(self, observed: Observations) -> Observations:
        """Adds a ruling for each output in which the releases differ."""
        if self.case.input_class.is_strided:
            return observed
        if len(observed.sides) == 1:
            return self._rule_alone(observed)
        observed = ties.without_invented_ties(observed, self.releases, self.prepared.aspects)
        self.observed = observed
        gaps = accuracy_gaps(observed, ["forward"])
        old_is_wrong = any(gaps.get(key) == OLD for key in observed.accuracy_gaps)
        rulings = {}
        for aspect in self.prepared.aspects:
            for old, new in zip(*(judge_outputs(side, aspect) for side in observed.sides), strict=False):
                if old.state is not State.RIGHT or not new.output:
                    continue
                if new.state is State.WRONG:
                    ruling = self._ruling((aspect, new.output), new.wrong_where)
                elif self._became_finite((aspect, new.output)):
                    ruling = Ruling(Law.FINITE, (OLD,))
                else:
                    continue
                if aspect == "backward" and old_is_wrong and len(ruling.broken_by) != 1:
                    ruling = Ruling(Law.FORWARD, (OLD,))
                old_is_wrong |= aspect == "forward" and ruling.broken_by == (OLD,)
                rulings[aspect, new.output] = ruling
        return _with_rulings(observed, rulings)

    def _rule_alone(self, observed: Observations) -> Observations:
        (side,) = observed.sides
        if not self.case.input_class.is_ordinary or side.outcome.backward.state is not State.RETURNED:
            return observed
        wrong = gradients.plainly_wrong(self.releases[0], side.reference, side.outcome.backward.tensors)
        return dataclasses.replace(
            observed, rulings={("backward", name): Ruling(Law.GRADIENT, (0,)) for name in wrong}
        )

    def _ruling(self, key: OutputKey, where: Array | None) -> Ruling:
        ruling = Ruling()
        if where is None:  # A shape, a text, or a distribution.
            return ruling
        tests = {
            Law.FINITE: self._not_finite,
            Law.STRIDES: self._depends_on_strides,
            Law.PRECISION: self._imprecise,
            Law.GRADIENT: self._wrong_gradient,
            Law.MEMORY: self._misuses_memory,
        }
        for law, test in tests.items():
            broken_by = test(key, where)
            if len(broken_by) == 1:
                return Ruling(law, broken_by)
            if broken_by and ruling.law is None:
                ruling = Ruling(law, broken_by)
        return ruling

    def _values(self, key: OutputKey) -> list[Array]:
        return [as_array(side.outcome.of(key[0]).tensors[key[1]]) for side in self.observed.sides]

    def _became_finite(self, key: OutputKey) -> bool:
        """The judge takes a NaN or an overflow in the reference for "unspecified", and sees no difference."""
        old, new = self._values(key)
        where = self._is_not_finite(old)
        return bool(where.any() and np.isfinite(new[where]).all())

    def _not_finite(self, key: OutputKey, where: Array) -> tuple[int, ...]:
        """An overflow also spoils the rest of its row, as in a softmax. It does not explain other rows."""
        spoilt = [self._is_not_finite(values) for values in self._values(key)]
        broken_by = tuple(index for index, each in enumerate(spoilt) if each[where].any())
        is_confined = np.broadcast_to(spoilt[OLD].any(-1, keepdims=True), where.shape)[where].all()
        return () if broken_by == (OLD,) and not is_confined else broken_by

    def _is_not_finite(self, values: Array) -> Array:
        """An infinity that the recorded call returned may be meant, as in a mask."""
        is_variant = bool(self.case.input_class.factors.keys() & {"kind", "dtype", "values", "option"})
        return ~np.isfinite(values) if is_variant else np.isnan(values)

    def _by_second_opinion(
        self, key: OutputKey, where: Array, opinions: Sequence[Array | None]
    ) -> tuple[int, ...]:
        """The sides whose result is far from another of their own."""
        old, new = self._values(key)
        gap = np.nan_to_num(distances(old, new)[where], posinf=0).max()
        shares = []
        for values, opinion in zip((old, new), opinions, strict=True):
            if opinion is None or opinion.shape != values.shape or not gap:
                return ()
            shares.append(float(distances(values, opinion)[where].max() / gap))
        broken_by = _broken_by(shares)
        if broken_by == (OLD,):  # What the second opinions still disagree in, this law does not explain.
            left = largest(distances(opinions[OLD], opinions[NEW])[where])  # type: ignore[arg-type]
            return broken_by if left <= min(_KEEPS * gap, _SAME_WITHIN * largest(new)) else ()
        if broken_by == (NEW,) and key[0] == "backward":
            # If the old gradient is further still from that opinion, most of the gap has another cause.
            before, after = (largest(distances(each, opinions[NEW])[where]) for each in (old, new))  # type: ignore[arg-type]
            if np.isfinite(new[where]).all() and before > after:
                return ()
        return broken_by

    def _depends_on_strides(self, key: OutputKey, where: Array) -> tuple[int, ...]:
        if not all_layouts(self.prepared.op, self.case):
            return ()
        opinions = [
            each.outputs[key].truth if each and key in each.outputs else None for each in self._contiguous
        ]
        return self._by_second_opinion(key, where, opinions)

    @functools.cached_property
    def _contiguous(self) -> list[Reference | None]:
        return [self._without_strides(index, side.outcome) for index, side in enumerate(self.observed.sides)]

    def _imprecise(self, key: OutputKey, where: Array) -> tuple[int, ...]:
        if self.case.dtype not in ("float16", "bfloat16"):
            return ()
        tensors = [each.tensors[key[0]].get(key[1]) if each else None for each in self._wide]
        return self._by_second_opinion(
            key, where, [None if each is None else as_array(each) for each in tensors]
        )

    @functools.cached_property
    def _wide(self) -> list[Evaluation | None]:
        reference = self.observed.sides[0].reference
        case, inputs = differences.in_float32(reference)
        return [release.evaluate(case, inputs, reference.upstream) for release in self.releases]

    def _wrong_gradient(self, key: OutputKey, where: Array) -> tuple[int, ...]:
        if key[0] != "backward":
            return ()
        reference = self.observed.sides[OLD].reference
        claims = [torch.from_numpy(values).flatten() for values in self._values(key)]
        outcomes = [side.outcome for side in self.observed.sides]
        if gradients.was_deliberate(reference, outcomes, key[1], claims):
            return ()
        if outcomes[OLD].upstream != outcomes[NEW].upstream:
            # An output gained or lost its gradient. Only the gradients of the same outputs can be compared.
            again = self.releases[NEW].evaluate(reference.case, reference.inputs, reference.upstream)
            gradient = again.tensors["backward"].get(key[1]) if again else None
            if compare(key[1], gradient, reference.expected["backward"][key[1]]).wrong_where is None:
                return ()
            assert gradient is not None
            claims[NEW] = differences.flat(gradient)
        claims = self._gradients_in_float32(key[1], claims) or claims
        disagreement = gradients.Disagreement(self.releases, reference, key[1], claims)
        # A step that is too short makes both sides look wrong, and never the wrong one right.
        decided = {each for each in map(_broken_by, disagreement.errors()) if len(each) == 1}
        if decided == {(OLD,)} and disagreement.new_is_still_off(torch.from_numpy(where).flatten()):
            return ()
        if len(decided) == 1:
            return decided.pop()
        verdicts = set(map(_broken_by, disagreement.errors() or disagreement.errors_at_any_step()))
        return (OLD, NEW) if verdicts == {(OLD, NEW)} else ()

    def _gradients_in_float32(self, path: str, claims: Sequence[torch.Tensor]) -> list[torch.Tensor] | None:
        """Finite differences are taken in float32. In an ill-conditioned op, no 16-bit gradient matches them.

        None unless the new release loses about as little to 16 bits as the old one does. Otherwise a fix in
        float32 would excuse a fault that only 16 bits have.
        """
        if self.case.dtype not in ("float16", "bfloat16"):
            return None
        found = [each.tensors["backward"].get(path) if each else None for each in self._wide]
        wide = [differences.flat(each) for each in found if each is not None]
        if [each.shape for each in wide] != [each.shape for each in claims]:
            return None
        old, new = (
            float((claim - each).norm() / each.norm()) for claim, each in zip(claims, wide, strict=True)
        )
        return wide if new <= max(_SAME_WITHIN, _LOSS_MARGIN * old) else None

    def _misuses_memory(self, key: OutputKey, where: Array) -> tuple[int, ...]:
        def explains(index: int) -> bool:
            def with_lanes(value: float) -> Outcome:
                request = msgspec.structs.replace(self.prepared.request, poison=Poison(lanes=value))
                return self.releases[index].executor.run([self.releases[index].side], request)[0]

            law = MemoryLaw(self.observed.sides[index], with_lanes)
            return law.explains(key, where, self._values(key)[1 - index])

        return tuple(filter(explains, (OLD, NEW)))


def _failed(outcome: Outcome) -> bool:
    return any(each.failure for each in (outcome.forward, outcome.backward))


def _broken_by(shares: Sequence[float]) -> tuple[int, ...]:
    if not all(share > _BREAKS or share < _KEEPS for share in shares):
        return ()
    return tuple(index for index, share in enumerate(shares) if share > _BREAKS)


def _with_rulings(observed: Observations, rulings: dict[OutputKey, Ruling]) -> Observations:
    """Where the old release is the wrong one, the new one's result becomes the truth."""
    reference = observed.sides[0].reference
    outputs = dict(reference.outputs)
    for (aspect, name), ruling in rulings.items():
        tensor = observed.sides[NEW].outcome.of(aspect).tensors.get(name)
        if ruling.broken_by == (OLD,) and tensor is not None and tensor.shape == outputs[aspect, name].shape:
            zeros = np.zeros_like(outputs[aspect, name].truth)
            response = np.nan_to_num(outputs[aspect, name].response, posinf=0)
            outputs[aspect, name] = dataclasses.replace(
                outputs[aspect, name],
                truth=as_array(tensor),
                plain_error=zeros,
                response=response,
                near_tie=zeros,
            )
    ruled = observed.with_reference(reference, dataclasses.replace(reference, outputs=outputs))
    return dataclasses.replace(ruled, rulings=rulings) if rulings else observed
