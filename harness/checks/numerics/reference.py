"""The truth for a case, and how far from it a correct kernel may land."""

import dataclasses
import math
from dataclasses import dataclass

import torch

from harness.cases import modes
from harness.cases.case import Case, specs, substitute
from harness.cases.tensors import (
    Tensors,
    arranged,
    differentiable,
    gradient_layouts,
    gradient_values,
    input_layouts,
    named_outputs,
    seed_for,
)
from harness.cases.values import NON_FINITE
from harness.suite.op import ASPECTS, Op
from harness.suite.tensors import Floats

PLAIN_TORCH = 3.0
"""A kernel may err this many times as much as plain torch does at the same precision."""
ROUNDINGS = 4.0
"""It may also round its inputs and its result this many times, whatever plain torch does."""


@dataclass(frozen=True)
class Expected:
    truth: torch.Tensor
    specified: torch.Tensor
    """Which elements have a right answer at all."""
    tolerance: float
    scale: float
    """The largest true value."""
    dtype: torch.dtype
    rounding: float
    """The error that one rounding of the result makes."""

    @property
    def demanding(self) -> bool:
        """Whether an all-zero output would fail. An empty one still has a shape to get right."""
        return self.scale > self.tolerance or not self.truth.numel()


@dataclass(frozen=True)
class Reference:
    expected: dict[str, dict[str, Expected]]
    """By aspect, then by output or gradient."""
    upstream: Tensors


def reference(op: Op, case: Case, inputs: Tensors) -> Reference:
    truth, upstream = _evaluate(op, case, _widened(case, inputs), None)
    try:
        plain = _evaluate(op, case, inputs, upstream)[0]
    except (RuntimeError, NotImplementedError):  # torch lacks some half-precision operators on the CPU.
        plain = {aspect: {} for aspect in ASPECTS}
    dtypes = [getattr(torch, case.dtype), *(t.dtype for t in inputs.values() if t.is_floating_point())]
    autocast = case.input_class.mode == modes.AUTOCAST
    exact = () if autocast else op.exact
    if autocast or (op.tf32 and case.dtype == "float32"):
        dtypes.append(torch.float16)  # tf32 has float16's mantissa.
    unit = max(torch.finfo(dtype).eps for dtype in dtypes)
    nudged = []
    if any(truth[aspect] and aspect not in exact for aspect in ASPECTS):
        nudged = [_nudged(op, case, inputs, upstream, unit, attempt) for attempt in range(2)]
    expected = {
        aspect: {
            name: expectation(
                case,
                inputs,
                value,
                plain[aspect].get(name),
                [each[aspect][name] for each in nudged if name in each[aspect]],
                0.0 if aspect in exact else unit,
            )
            for name, value in truth[aspect].items()
        }
        for aspect in ASPECTS
    }
    return Reference(expected, upstream)


def expectation(
    case: Case,
    inputs: Tensors,
    truth: torch.Tensor,
    plain: torch.Tensor | None,
    nudged: list[torch.Tensor],
    unit: float,
) -> Expected:
    """`unit` is the relative rounding of the case's arithmetic, and 0 where the result must be exact."""
    if not truth.is_floating_point():
        scale = float(truth.double().abs().max()) if truth.numel() else 0.0
        return Expected(
            truth.double(), torch.ones_like(truth, dtype=torch.bool), 0.0, scale, truth.dtype, 0.0
        )
    dtype = plain.dtype if plain is not None and plain.is_floating_point() else getattr(torch, case.dtype)
    truth = truth.double() if unit else truth.to(dtype).double()
    overflows = truth.isfinite() & truth.to(dtype).isinf()
    specified = ~overflows & (~truth.isnan() | (case.input_class.values == NON_FINITE))
    finite = specified & truth.isfinite()

    def largest(values: torch.Tensor) -> float:
        return float(values[finite].abs().nan_to_num(math.inf, math.inf).max()) if bool(finite.any()) else 0.0

    def distance(other: torch.Tensor | None) -> float:
        return largest(other.double() - truth) if other is not None and other.shape == truth.shape else 0.0

    scale = largest(truth)
    if not unit:
        return Expected(truth, specified, 0.0, scale, dtype, 0.0)
    # Sums are taken to accumulate in float32 or better, with an error that grows as a random walk.
    sizes = [size for t in inputs.values() for size in (*t.shape, t.numel() // max(truth.numel(), 1))]
    accumulation = min(unit, torch.finfo(torch.float32).eps) * math.sqrt(max(sizes, default=1)) * scale
    subnormal = torch.finfo(dtype).smallest_normal * torch.finfo(dtype).eps
    rounding = max(unit, torch.finfo(dtype).eps) * scale + subnormal
    conditioning = max(map(distance, nudged), default=0.0)
    tolerance = PLAIN_TORCH * distance(plain) + ROUNDINGS * (rounding + conditioning) + accumulation
    return Expected(truth, specified, tolerance, scale, dtype, rounding)


def _widened(case: Case, inputs: Tensors) -> Tensors:
    return {path: t.double() if t.is_floating_point() else t for path, t in inputs.items()}


def _nudged(
    op: Op, case: Case, inputs: Tensors, upstream: Tensors, unit: float, attempt: int
) -> dict[str, Tensors]:
    """The truth for inputs that are off by one rounding, which measures the case's conditioning."""
    generator = torch.Generator().manual_seed(seed_for(case.seed, f"nudge {attempt}"))

    def nudge(t: torch.Tensor) -> torch.Tensor:
        return t.double() * (1 + unit * (torch.rand(t.shape, generator=generator, dtype=torch.float64) - 0.5))

    # Where values are tied by design, a nudge would break the ties and measure a jump instead.
    tied = case.input_class.values in ("ties", "zeros")
    drawn = {path for path, spec in specs(case.args).items() if isinstance(spec, Floats) and not tied}
    # Laid out first, so that the elements of an expanded tensor each get a nudge of their own.
    inputs = arranged(_widened(case, inputs), input_layouts(op, case))
    upstream = arranged(upstream, gradient_layouts(case, upstream))
    moved = {path: nudge(t) if path in drawn else t for path, t in inputs.items()}
    dense = dataclasses.replace(case, input_class=case.input_class.without("inputs").without("gradient"))
    return _evaluate(op, dense, moved, {name: nudge(t) for name, t in upstream.items()})[0]


def _evaluate(
    op: Op, case: Case, inputs: Tensors, upstream: Tensors | None
) -> tuple[dict[str, Tensors], Tensors]:
    assert op.oracle
    tensors = arranged(inputs, input_layouts(op, case))
    leaves = {path: tensors[path].requires_grad_() for path in differentiable(case)}
    args = substitute(case.args, lambda path, _: tensors[path])
    result = op.oracle(**args)
    outputs = named_outputs(op.observe(result, **args) if op.observe else result)
    if upstream is None:
        upstream = {name: gradient_values(case, name, t) for name, t in outputs.items() if t.requires_grad}
    gradients: Tensors = {}
    if upstream and leaves:
        given = arranged(upstream, gradient_layouts(case, upstream))
        found = torch.autograd.grad(
            [outputs[name] for name in given],
            list(leaves.values()),
            [tensor.to(outputs[name].dtype) for name, tensor in given.items()],
            materialize_grads=True,
        )
        gradients = dict(zip(leaves, found, strict=True))
    return {"forward": {name: t.detach() for name, t in outputs.items()}, "backward": gradients}, upstream
