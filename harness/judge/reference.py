"""The truth for a case, and what is expected of each output."""

import dataclasses
import fnmatch
import functools
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
import torch

from harness.cases import modes, values
from harness.cases.case import Case, specs
from harness.cases.parts import as_real, from_real, holds_floats
from harness.cases.tensors import Tensors, all_layouts, arranged, gradient_layouts, seed_for
from harness.judge import tolerance
from harness.judge.arrays import Array, as_array, distances, largest
from harness.judge.reference_source import Evaluation, ReferenceSource, widened
from harness.judge.tolerance import FLOAT32, ROUNDINGS, Precision, Sensitivity, Strictness
from harness.suite.op import ASPECTS, Comparator, Op
from harness.suite.tensors import Floats

FIRST_SAMPLES = 2
MOST_SAMPLES = 32
"""Perturbed evaluations. Most results pass with the first few, so the rest wait until one does not."""
_NEAR_TIE = 2.0**-9
"""How near to a step a value must be, beside its size, for a quantiser to round it either way."""

OutputKey = tuple[str, str]
"""An aspect, and the name of an output or of the input that a gradient belongs to."""


@dataclass(frozen=True)
class Expected:
    comparator: Comparator
    """Never `RANDOM`: this is how it is compared where the draws are the same."""
    random: bool
    truth: Array
    shape: torch.Size
    dtype: torch.dtype
    specified: Array
    """Which elements have a right answer at all."""
    allowed: Array
    far: Array
    may_overflow: bool
    """Whether an infinity is excused, as the reciprocal of a subnormal input is one."""

    @functools.cached_property
    def scale(self) -> float:
        """The largest true value; 0 if no kernel's arithmetic could tell it from that."""
        scale = largest(self.truth[self.specified])
        return scale if scale > 1e-45 else 0.0

    @property
    def non_vacuous(self) -> bool:
        """Whether an all-zero output would fail. An empty one still has a shape to get right."""
        return not self.truth.size or bool((np.abs(self.truth) > self.allowed)[self.specified].any())


@dataclass(frozen=True)
class Reference:
    op: Op
    case: Case
    inputs: Tensors
    upstream: Tensors = field(default_factory=dict)
    outputs: dict[OutputKey, Sensitivity] = field(default_factory=dict)
    samples: int = 0
    is_wide: bool = False
    """Whether the truth comes from a higher precision than the case's."""
    is_random: bool = False
    strictness: Strictness | None = None
    """As in `Precision`."""
    seeds: tuple[str, ...] = ()
    """The arguments that make it random, if it draws from no generator of the caller's."""
    draws: tuple[Evaluation, ...] = ()
    """A random reference's results for other seeds, once they are needed."""
    gradient_terms: Tensors = field(default_factory=dict)
    """As in `Outcome`, for either release."""

    @functools.cached_property
    def expected(self) -> dict[str, dict[str, Expected]]:
        """By aspect, then by output or gradient."""
        expected: dict[str, dict[str, Expected]] = {aspect: {} for aspect in ASPECTS}
        for aspect, name in self.outputs:
            expected[aspect][name] = _expected(self, aspect, name)
        return expected

    @functools.cached_property
    def precision(self) -> Precision:
        floats = [tensor for tensor in self.inputs.values() if holds_floats(tensor)]
        dtypes = [getattr(torch, self.case.dtype), *(tensor.dtype.to_real() for tensor in floats)]
        unit = max(torch.finfo(dtype).eps for dtype in dtypes if dtype.itemsize > 1)
        arithmetic = min(unit, FLOAT32)
        if self.case.input_class.mode == modes.AUTOCAST or (self.op.tf32 and unit == FLOAT32):
            arithmetic = torch.finfo(torch.float16).eps  # tf32 has float16's mantissa.
        results = [
            each.truth
            for (aspect, name), each in self.outputs.items()
            if aspect == "forward" and name in self.upstream
        ]
        return Precision(
            unit=max(unit, arithmetic),
            arithmetic=arithmetic,
            terms=1,
            input_size=_largest_of(map(as_array, floats)),
            output_size=_largest_of(results),
            upstream_size=_largest_of(map(as_array, self.upstream.values())),
            strictness=self.strictness,
        )

    @functools.cached_property
    def input_shapes(self) -> set[torch.Size]:
        return {tensor.shape for tensor in self.inputs.values()}

    @functools.cached_property
    def comparators(self) -> dict[OutputKey, Comparator]:
        return {key: _by_contract(self, key) for key in self.outputs}


def from_results(op: Op, case: Case, inputs: Tensors, plain: Evaluation) -> Reference:
    """A reference that takes these results, of the case's own precision, for the truth."""
    outputs = {}
    for aspect in ASPECTS:
        for name, tensor in plain.tensors[aspect].items():
            truth = as_array(tensor)
            zeros = np.zeros_like(truth)
            outputs[aspect, name] = Sensitivity(truth, tensor.dtype, tensor.shape, zeros, zeros, zeros)
    is_random = plain.drew_random or Comparator.RANDOM in op.comparators.values()
    return Reference(op, case, inputs, plain.upstream, outputs, is_random=is_random)


def from_oracle(op: Op, case: Case, inputs: Tensors, oracle: ReferenceSource) -> Reference:
    truth = oracle.evaluate(case, widened(inputs, oracle), None)
    assert truth
    plain = oracle.evaluate(case, inputs, truth.upstream)
    if plain is None:
        plain = _rounded_to(truth, getattr(torch, case.dtype))
    reference = from_results(op, case, inputs, plain)
    if reference.is_random:
        return reference  # Another dtype can get other draws from the same seed.
    return sampled(_with_truth(reference, truth), oracle, FIRST_SAMPLES)


def with_own_truth(reference: Reference, release: ReferenceSource) -> Reference:
    """Without an oracle, the release's own result at a higher precision is the truth, if it has one."""
    truth = release.evaluate(reference.case, widened(reference.inputs, release), reference.upstream)
    if truth is None:
        return reference
    for key, output in reference.outputs.items():
        wide = _array_like(output, truth, key)
        if wide is None:
            return reference
        if key[0] == "backward":
            continue  # A gradient can be all rounding, and so can a result that is next to nothing.
        # Most elements must agree, or it does something else in that dtype.
        finite = np.isfinite(output.truth)
        least = 16 * FLOAT32 * reference.precision.input_size
        differs = distances(wide, output.truth) > np.maximum(np.abs(output.truth), least)
        if finite.any() and np.mean(differs[finite]) > 0.75:
            return reference
    return _with_truth(reference, truth)


def sampled(reference: Reference, source: ReferenceSource, count: int) -> Reference:
    """The reference once it has been evaluated on `count` perturbed copies of its inputs."""
    comparators = set(reference.comparators.values())
    outputs = dict(reference.outputs)
    if comparators <= {Comparator.EXACT}:
        return dataclasses.replace(reference, samples=count)
    # Layouts are applied before perturbing, so that each element of an expanded tensor moves by itself.
    case = reference.case
    dense = dataclasses.replace(case, input_class=case.input_class.without("inputs").without("gradient"))

    def evaluate(inputs: Tensors, upstream: Tensors, wide: bool) -> Evaluation | None:
        return source.evaluate(dense, widened(inputs, source) if wide else inputs, upstream)

    size = ROUNDINGS * reference.precision.unit
    for number in range(reference.samples, count):
        perturbed = _perturbed(reference, size, number)
        truth = evaluate(*perturbed, wide=reference.is_wide)
        plain = None
        if reference.is_wide and number >= FIRST_SAMPLES:
            plain = evaluate(*perturbed, wide=False)
        further = None
        if Comparator.QUANTISED in comparators and size < _NEAR_TIE:
            further = evaluate(*_perturbed(reference, _NEAR_TIE, number), wide=reference.is_wide)
        for key, output in outputs.items():
            outputs[key] = _updated(
                output, *(_array_like(output, each, key) for each in (truth, plain, further))
            )
    return dataclasses.replace(reference, outputs=outputs, samples=count)


def _updated(
    output: Sensitivity, truth: Array | None, plain: Array | None, further: Array | None
) -> Sensitivity:
    def at_least(so_far: Array, one: Array | None, other: Array | None) -> Array:
        if one is None or other is None:
            return so_far
        return np.maximum(so_far, distances(one, other))

    return dataclasses.replace(
        output,
        response=at_least(output.response, truth, output.truth),
        plain_error=at_least(output.plain_error, plain, truth),
        near_tie=at_least(output.near_tie, further, output.truth),
    )


def _perturbed(reference: Reference, size: float, number: int) -> tuple[Tensors, Tensors]:
    """The inputs and upstream gradients, each value moved by half of `size` to all of it, either way."""
    case = reference.case
    generator = torch.Generator().manual_seed(seed_for(case.seed, f"perturbation {number}"))

    def moved(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_complex():
            return from_real(moved(as_real(tensor)), tensor.dtype)
        uniform = torch.rand(tensor.shape, generator=generator, dtype=torch.float64) - 0.5
        change = size * (uniform + 0.5 * uniform.sign())
        result = (tensor.double() * (1 + change)).to(tensor.dtype)
        if case.input_class.exact_value is not None:  # It is there to be compared, and was not rounded.
            result = result.where(tensor != case.input_class.exact_value, tensor)
        return result.where(result.float().isfinite(), tensor)

    drawn = {path for path, spec in specs(case.args).items() if isinstance(spec, Floats)}
    inputs = arranged(reference.inputs, all_layouts(reference.op, case))
    upstream = arranged(reference.upstream, gradient_layouts(case, reference.upstream))
    return (
        {path: moved(t) if path in drawn and t.itemsize > 1 else t for path, t in inputs.items()},
        {name: moved(tensor) for name, tensor in upstream.items()},
    )


def _with_truth(reference: Reference, truth: Evaluation) -> Reference:
    """What the reference took for the truth becomes plain torch's result."""
    outputs = {}
    for key, output in reference.outputs.items():
        wide = _array_like(output, truth, key)
        if wide is None:
            outputs[key] = output
        else:
            outputs[key] = dataclasses.replace(output, truth=wide, plain_error=distances(output.truth, wide))
    return dataclasses.replace(reference, outputs=outputs, is_wide=True)


def _rounded_to(truth: Evaluation, dtype: torch.dtype) -> Evaluation:
    tensors = {
        aspect: {name: t.to(dtype) if t.dtype == torch.float64 else t for name, t in named.items()}
        for aspect, named in truth.tensors.items()
    }
    return dataclasses.replace(truth, tensors=tensors)


def _array_like(output: Sensitivity, evaluation: Evaluation | None, key: OutputKey) -> Array | None:
    aspect, name = key
    tensor = evaluation.tensors[aspect].get(name) if evaluation else None
    return as_array(tensor) if tensor is not None and tensor.shape == output.shape else None


def _largest_of(arrays: Iterable[Array]) -> float:
    return max(map(largest, arrays), default=0.0)


def _named_comparator(op: Op, key: OutputKey) -> Comparator | None:
    aspect, name = key
    label = name if aspect == "forward" else f"gradient of {name}"
    matches = [chosen for glob, chosen in op.comparators.items() if fnmatch.fnmatchcase(label, glob)]
    return Comparator(matches[-1]) if matches else None


def _by_contract(reference: Reference, key: OutputKey) -> Comparator:
    """The suite's word, or else what the dtype implies."""
    dtype = reference.outputs[key].dtype
    is_real = dtype.is_floating_point or dtype.is_complex
    named = _named_comparator(reference.op, key)
    if named is Comparator.ROUNDED and not is_real:
        return Comparator.QUANTISED
    if named and named is not Comparator.RANDOM:
        return named
    if key[0] in reference.op.exact and reference.case.input_class.mode != modes.AUTOCAST:
        return Comparator.EXACT
    if dtype.itemsize == 1 and dtype != torch.bool:
        return Comparator.QUANTISED
    return Comparator.ROUNDED if is_real else Comparator.EXACT


@np.errstate(all="ignore")
def _expected(reference: Reference, aspect: str, name: str) -> Expected:
    output = reference.outputs[aspect, name]
    comparator = reference.comparators[aspect, name]
    value_class = reference.case.input_class.values
    truth = output.truth
    specified = ~np.isnan(truth) | (value_class == values.NON_FINITE)
    real_dtype = output.dtype.to_real()
    if real_dtype.is_floating_point:
        # Within a few roundings of the largest value, overflowing and not overflowing are both right.
        limits = torch.finfo(real_dtype)
        margin = 1.0 if comparator is not Comparator.ROUNDED else 1 + 4 * limits.eps
        specified &= ~(np.isfinite(truth) & (np.abs(truth) > limits.max / margin))
        if value_class in values.DRAWN and not reference.op.oracle:
            specified &= np.isfinite(truth)  # It may be the release's own overflow.
        if comparator is not Comparator.ROUNDED:
            truth = as_array(torch.from_numpy(truth).to(real_dtype))

    if comparator is Comparator.EXACT:
        limit = tolerance.exact(output)
    elif comparator is Comparator.QUANTISED:
        limit = tolerance.quantised(output)
    else:
        limit = _rounded(reference, aspect, name)
    named = _named_comparator(reference.op, (aspect, name))
    return Expected(
        comparator,
        random=reference.is_random and named in (None, Comparator.RANDOM),
        truth=truth,
        shape=output.shape,
        dtype=output.dtype,
        specified=specified,
        allowed=limit.allowed,
        far=limit.far,
        may_overflow=value_class == values.UNDERFLOWING and comparator is Comparator.ROUNDED,
    )


def _rounded(reference: Reference, aspect: str, name: str) -> tolerance.Tolerance:
    output = reference.outputs[aspect, name]
    lengths = [1]
    for shape in reference.input_shapes:
        lengths += [*shape, shape.numel() // max(output.truth.size, 1)]
    precision = dataclasses.replace(reference.precision, terms=max(lengths))
    if aspect == "forward":
        limit = tolerance.rounded(output, precision, None)
        earlier = _at_earlier_steps(reference, name)
        if not earlier:
            return limit
        carried = tolerance.carried(earlier, output.dtype)
        return tolerance.Tolerance(limit.allowed + carried, limit.far + carried)
    if reference.case.input_class.values in values.TIED:
        # A perturbation breaks the ties, and the jump that follows says nothing about rounding.
        jump = min(2.0**8 * precision.unit, 1 / 16) * largest(output.truth)
        output = dataclasses.replace(output, response=np.where(output.response > jump, 0, output.response))
    others = [as_array(t) for path, t in reference.inputs.items() if path != name and holds_floats(t)]
    gradient = tolerance.Gradient(as_array(reference.inputs[name]), _largest_of(others))
    limit = tolerance.rounded(output, precision, gradient)
    terms = reference.gradient_terms.get(name)
    if terms is None or terms.shape != output.shape:
        return limit
    lost = torch.finfo(output.dtype).eps * np.nan_to_num(as_array(terms), posinf=0)
    return tolerance.Tolerance(limit.allowed + lost, limit.far + 4 * lost)


def _at_earlier_steps(reference: Reference, name: str) -> list[Array]:
    """For an output of a stateful op, such as `output.3.weight`: the truth of the same one before."""
    parts = name.split(".")
    if not reference.op.program or len(parts) < 2 or not parts[1].isdecimal():
        return []
    shape = reference.outputs["forward", name].truth.shape
    names = (".".join([parts[0], str(step), *parts[2:]]) for step in range(int(parts[1])))
    outputs = (reference.outputs.get(("forward", each)) for each in names)
    return [output.truth for output in outputs if output and output.truth.shape == shape]
