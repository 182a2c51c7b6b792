"""Central differences of a release's forward pass, with a step that suits the function.

No one step suits all: a long one jumps over a nearby pole, and a short one is lost in rounding. So each step
also measures how far the function bends over it, and shorter ones are tried while that is what spoils it.
Gradients and directions are flat float64 tensors, in which a complex number takes two places.
"""

import dataclasses
import functools
import math
from dataclasses import dataclass

import torch

from harness.cases.case import CALL, Case
from harness.cases.parts import as_real, from_real
from harness.cases.tensors import Tensors, all_layouts, arranged
from harness.judge.reference import Reference
from harness.judge.reference_source import ReferenceSource
from harness.recording.model import with_invocation

_STEPS = tuple(2.0**-power for power in (4, 7, 9, 11, 13, 15, 17, 19))
"""As shares of the input's spread. Most functions need only the first two."""
_STRAIGHT = 0.25
"""The most bend that a step may have to be trusted. Beside a pole, that is an error of 7% in the slope."""
_ROUGH = 0.5
"""With more bend than this, a step that spans a pole cannot be told from one that is only noisy."""
_SUDDEN = 64.0
"""A smooth function's bend shrinks with the step. If it shrinks this much, the longer step held a jump."""


@dataclass(frozen=True)
class Difference:
    """One step forwards and one back."""

    moved: torch.Tensor
    """How far each element of the input really moved."""
    change: float
    """Of the sum that the gradient belongs to: the outputs, weighted by the upstream gradients."""
    bend: float
    """The size of the outputs' second difference over that of their first. NaN if the call failed."""

    def error_of(self, gradient: torch.Tensor) -> float:
        return self.change - float(gradient @ self.moved)

    def size_of(self, gradient: torch.Tensor) -> float:
        """The change that this gradient predicts, or the size of its terms where they cancel."""
        terms = gradient * self.moved
        return max(float(terms.norm()), abs(float(terms.sum())))

    @property
    def is_straight(self) -> bool:
        return self.bend <= _STRAIGHT

    @property
    def is_local(self) -> bool:
        """Whether it measures the slope here, however noisily."""
        return self.bend <= _ROUGH


def flat(tensor: torch.Tensor) -> torch.Tensor:
    return as_real(tensor).double().flatten()


def in_float32(reference: Reference) -> tuple[Case, Tensors]:
    """The case at no less precision than that, since a kernel seldom has more."""
    case = reference.case
    if CALL in case.args:
        case = dataclasses.replace(case, args=with_invocation(case.args, autocast=None))
    return case, {
        path: t.float() if t.is_floating_point() and t.itemsize == 2 else t
        for path, t in reference.inputs.items()
    }


class ForwardPass:
    """A release's forward pass as a function of the input at `path`."""

    def __init__(self, release: ReferenceSource, reference: Reference, path: str) -> None:
        self._release = release
        self._reference = reference
        self._path = path
        self._case, self._inputs = in_float32(reference)

    def along(self, direction: torch.Tensor) -> list[Difference]:
        """Ever shorter steps, until two are straight or a shorter one would be no better."""
        found = [self._difference(direction, step) for step in _STEPS[:2]]
        for step in _STEPS[2:]:
            longer, last = found[-2:]
            is_noise = longer.is_local and last.bend >= longer.bend
            if longer.is_straight or is_noise or not last.bend * _SUDDEN > longer.bend:
                break
            found.append(self._difference(direction, step))
        # Between two jumps the slope is another one than across them, and either may be what is meant.
        if len(found) > 2 and not found[-1].bend * _SUDDEN > found[-2].bend:
            found.pop()
        return found

    def _difference(self, direction: torch.Tensor, step: float) -> Difference:
        start = self._inputs[self._path]
        parts = as_real(start).double()
        spread = float(parts.std(correction=0)) or float(parts.abs().max()) or 1.0
        change = (step * spread * direction).reshape(parts.shape)
        ends = [from_real(parts + sign * change, start.dtype) for sign in (1, -1)]
        layouts = all_layouts(self._reference.op, self._case)
        first, second = (
            flat(arranged(self._inputs | {self._path: end}, layouts)[self._path]) for end in ends
        )
        ahead, behind = map(self._terms, ends)
        if ahead is None or behind is None or self._centre is None:
            return Difference(first - second, math.nan, math.nan)
        rise = float((ahead - behind).norm())
        bend = float((ahead + behind - 2 * self._centre).norm())
        ratio = bend / rise if rise else (math.inf if bend else 0.0)
        return Difference(first - second, float((ahead - behind).sum()), ratio)

    @functools.cached_property
    def _centre(self) -> torch.Tensor | None:
        return self._terms(self._inputs[self._path])

    def _terms(self, value: torch.Tensor) -> torch.Tensor | None:
        """Each element of the outputs times its upstream gradient."""
        evaluation = self._release.evaluate(self._case, self._inputs | {self._path: value}, {})
        outputs = evaluation.tensors["forward"] if evaluation else {}
        terms = []
        for name, upstream in self._reference.upstream.items():
            output = outputs.get(name)
            if output is None or as_real(output).shape != as_real(upstream).shape:
                return None
            terms.append(flat(output) * flat(upstream))
        return torch.cat(terms) if terms else None
