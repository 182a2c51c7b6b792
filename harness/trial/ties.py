"""Excuses differences at ties that a variant invented.

A 16-bit dtype, a large offset or a longer row makes values equal that were distinct in the recorded call.
Which of two equal scores a sort or a top-k puts first was then never the program's concern. So the case runs
again at a higher precision with its ties broken, in several ways. An element is not judged if the releases
agree on it once the ties are broken, and the old release's own answer depends on how they are broken.
"""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from harness.cases import samples, values
from harness.cases.case import CALL, Case, specs
from harness.cases.tensors import Tensors, seed_for
from harness.judge.arrays import Array, as_array, distances
from harness.judge.observations import NEW, OLD, Observations
from harness.judge.outcomes import judge_outputs
from harness.judge.reference import OutputKey, Reference
from harness.judge.reference_source import Evaluation, ReferenceSource, widened
from harness.recording.model import Sizes, invocation_of, with_invocation
from harness.suite.tensors import RecordedFloats

_ORDERS = 8
"""By position, against it, and at random. Most ties need only the first two."""


def without_invented_ties(
    observed: Observations, releases: Sequence[ReferenceSource], aspects: Sequence[str]
) -> Observations:
    """With a reference that leaves those elements unspecified. All others are still judged."""
    reference = observed.sides[OLD].reference
    new = observed.sides[NEW]
    wrong = {
        (aspect, each.output): each.wrong_where
        for aspect in aspects
        for each in judge_outputs(new, aspect)
        if each.wrong_where is not None
    }
    paths = _varied_floats(reference.case) if wrong and not reference.is_random else []
    if not paths:
        return observed

    case = dataclasses.replace(reference.case, args=with_invocation(reference.case.args, autocast=None))
    at_ties = {key: np.zeros_like(where) for key, where in wrong.items()}
    for number, inputs in enumerate(_untied_inputs(reference, paths, releases[OLD])):
        untied = releases[OLD].evaluate(case, inputs, reference.upstream)
        if number == 0:
            again = releases[NEW].evaluate(case, inputs, reference.upstream) if untied else None
            at_ties = {key: each for key, each in at_ties.items() if _agree(reference, key, untied, again)}
        for key, so_far in at_ties.items():
            before, after = (_values(side.outcome.of(key[0]).tensors, key) for side in observed.sides)
            other = _values(untied.tensors[key[0]], key) if untied else None
            if before is not None and after is not None and other is not None and other.shape == before.shape:
                so_far |= wrong[key] & _moves_as_far(reference, key, before, after, other)
        if all(each[wrong[key]].all() for key, each in at_ties.items()):
            break

    outputs = dict(reference.outputs)
    for key, where in at_ties.items():
        outputs[key] = dataclasses.replace(outputs[key], truth=np.where(where, np.nan, outputs[key].truth))
    if not any(where.any() for where in at_ties.values()):
        return observed
    return observed.with_reference(reference, dataclasses.replace(reference, outputs=outputs))


def _varied_floats(case: Case) -> list[str]:
    """The inputs whose ties may be broken. None are in a call as it was made, or where ties are the point."""
    if CALL not in case.args or case.input_class.values in values.TIED:
        return []
    is_resized = invocation_of(case.args).sizes not in (Sizes.RECORDED, Sizes.CUT)
    if not (is_resized or case.input_class.dtype or case.input_class.values):
        return []
    return [
        path
        for path, spec in specs(case.args).items()
        # The equal values of a mask are its meaning.
        if isinstance(spec, RecordedFloats)
        and (spec.extremes or not samples.has_ties(samples.values_of(spec.sample)))
    ]


def _untied_inputs(reference: Reference, paths: Sequence[str], release: ReferenceSource) -> Iterator[Tensors]:
    wide = widened(reference.inputs, release)
    generator = torch.Generator().manual_seed(seed_for(reference.case.seed, "order of ties"))
    real = [path for path in paths if reference.inputs[path].is_floating_point()]
    for number in range(_ORDERS):
        inputs = dict(wide)
        for path in real:
            count = wide[path].numel()
            order = torch.arange(count) if number < 2 else torch.randperm(count, generator=generator)
            order = order.flip(0) if number == 1 else order
            inputs[path] = _spread_out(reference.inputs[path], order).to(wide[path].dtype)
        yield inputs


def _spread_out(tensor: torch.Tensor, order: torch.Tensor) -> torch.Tensor:
    """Equal values rise in this order, by so little that unequal ones keep their own."""
    ordered, places = tensor.double().flatten()[order].sort(stable=True)
    first = torch.searchsorted(ordered, ordered)
    count = torch.searchsorted(ordered, ordered, right=True) - first
    offset = (torch.arange(len(ordered)) - first + 0.5) / count.clamp(min=1) - 0.5
    result = torch.empty_like(ordered)
    result[order[places]] = ordered * (1 + ordered.sign() * offset * torch.finfo(tensor.dtype).eps / 4)
    return result.view(tensor.shape)


def _values(tensors: Tensors, key: OutputKey) -> Array | None:
    return as_array(tensors[key[1]]) if key[1] in tensors else None


def _agree(reference: Reference, key: OutputKey, old: Evaluation | None, new: Evaluation | None) -> bool:
    one, other = (_values(each.tensors[key[0]], key) if each else None for each in (old, new))
    allowed = reference.expected[key[0]][key[1]].allowed
    if one is None or other is None or not one.shape == other.shape == allowed.shape:
        return False
    return bool((distances(one, other) <= allowed).all())


def _moves_as_far(reference: Reference, key: OutputKey, old: Array, new: Array, untied: Array) -> Array:
    """An index either moves or does not. A float also moves by its rounding, which excuses nothing larger."""
    if not reference.outputs[key].dtype.to_real().is_floating_point:
        return untied != old
    return distances(untied, old) >= distances(new, old) / 2
