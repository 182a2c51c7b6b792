"""How far apart two runs of a script are in one value, and how far rounding alone could take them.

The noise floor is measured: it is how far the old release's run moved when it was perturbed by one rounding.
docs/scripts.md gives the method.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from harness.model.finding import Element
from harness.worker.trace_file import Digest

MARGIN = 4.0
"""A difference counts if it is this many times the noise floor."""
_MARGIN_OF_THE_NORM = 3.0
_MARGIN_OF_AN_ELEMENT = 8.0
_FADING = 0.9
"""What is left of a value's noise floor at its next occurrence. One sample can be small by chance."""
_LINEAR_UP_TO = 0.05
"""Past this noise floor, the noise moves a norm as much as it moves the elements."""
_UNRELATED = 2.0
"""No two finite tensors are further apart."""
_SAMPLE = 32


class Discrepancy(NamedTuple):
    """Both are relative to the larger norm."""

    distance: float = 0.0
    norm: float = 0.0
    """Rounding errors mostly cancel in a norm, so it shows a small error of scale that the distance hides."""


def gap(old: Digest, new: Digest) -> Discrepancy:
    if old.shape != new.shape or bool(old.non_finite) != bool(new.non_finite):
        return Discrepancy(math.inf, math.inf)
    scale = max(old.norm, new.norm) or 1.0
    norm = abs(old.norm - new.norm) / scale
    counts = abs(old.non_finite - new.non_finite) / max(old.non_finite, new.non_finite, 1)
    if len(old.projections) != len(new.projections):  # One is complex, or sparse.
        return Discrepancy(max(norm, counts), norm)
    return Discrepancy(max(math.dist(old.projections, new.projections) / scale, norm, counts), norm)


@dataclass(frozen=True)
class Allowance:
    floor: float
    distance: float
    norm: float

    def is_exceeded_by(self, found: Discrepancy) -> bool:
        if self.floor >= _UNRELATED:  # Rounding alone makes it overflow, or gives it another shape.
            return False
        return found.distance > self.distance or found.norm > self.norm


class NoiseFloor:
    """Of one value that a script computes again and again, such as one gradient of one op."""

    def __init__(self) -> None:
        self._last = Discrepancy()

    def next(self, samples: Sequence[Discrepancy]) -> Discrepancy:
        """`samples` are how far each perturbed run is from the plain one, for one rounding."""
        faded = Discrepancy(*(_FADING * min(each, _UNRELATED) for each in self._last))
        self._last = Discrepancy(*(max(each) for each in zip(faded, *samples, strict=True)))
        return self._last


def allowance(old: Digest, floor: Discrepancy, rounding: float, inputs_norm: float | None) -> Allowance:
    """`inputs_norm` is how far the norms of a call's inputs differ, or None if there was no call."""
    if not _is_float(old):
        rounding = 0.0
    elements = max(math.prod(old.shape), 1)
    # With few elements, the measured noise may be a small part of the true noise.
    margin = MARGIN * 10 ** (1 / min(elements, _SAMPLE))
    norm = math.inf
    if inputs_norm is not None and elements >= _SAMPLE and floor.distance < _LINEAR_UP_TO:
        random_share = floor.distance / math.sqrt(min(elements, 1024))
        norm = rounding + 2 * inputs_norm + _MARGIN_OF_THE_NORM * max(floor.norm, random_share)
    return Allowance(floor.distance, rounding + margin * floor.distance, norm)


def is_negligible(old: Digest, new: Digest, others: Sequence[Digest], rounding: float) -> bool:
    """Whether an exact zero became what is left when terms of the size of `others` cancel, or the reverse."""
    if (old.norm and new.norm) or old.shape != new.shape or old.non_finite != new.non_finite:
        return False
    return max(_typical(old), _typical(new)) <= rounding * max(map(_typical, others), default=0.0)


def _is_float(digest: Digest) -> bool:
    return digest.dtype.startswith(("float", "bfloat", "complex"))


def _typical(digest: Digest) -> float:
    return (
        digest.norm / math.sqrt(max(math.prod(digest.shape), 1))
        if _is_float(digest) and digest.shape
        else 0.0
    )


def could_be_other_draws(old: Digest, new: Digest) -> bool:
    """Whether two random tensors may be samples of one distribution, and are not one sample at two scales."""
    found = gap(old, new)
    return 1.5 * found.norm < found.distance and found.norm < 0.01 + 6 / math.sqrt(
        max(math.prod(old.shape), 1)
    )


@dataclass(frozen=True)
class Elementwise:
    worst: Element
    wrong: int
    """How many elements are further off than the noise moves any."""
    is_widespread: bool
    """Whether too many are off for a near tie that went the other way to explain it."""


def by_element(
    old: torch.Tensor, new: torch.Tensor, perturbed: Sequence[tuple[torch.Tensor, float]], rounding: float
) -> Elementwise | None:
    """Each perturbed result comes with the number of roundings that moved it."""
    if (
        not old.numel()
        or not perturbed
        or any(each.shape != old.shape for each in (new, *(t for t, _ in perturbed)))
    ):
        return None
    own = 2 * rounding * old.double().abs().nan_to_num(0, 0, 0) if old.is_floating_point() else 0.0
    noises = [_difference(old, each) / abs(roundings) for each, roundings in perturbed]
    most = max(float(each.max()) for each in noises)
    typical = max(float(each.square().mean().sqrt()) for each in noises)
    difference = _difference(old, new)
    allowed = torch.as_tensor(own + _MARGIN_OF_AN_ELEMENT * most).expand(old.shape)
    index = torch.unravel_index((difference - allowed).nan_to_num(-math.inf).argmax(), old.shape)
    actual, expected, tolerance = (float(each[index]) for each in (new, old, allowed))
    worst = Element([int(each) for each in index], *(_finite(each) for each in (actual, expected, tolerance)))
    clearly_off = int((difference > own + _MARGIN_OF_AN_ELEMENT * typical).sum())
    return Elementwise(worst, int((difference > allowed).sum()), clearly_off >= max(16, old.numel() / 4))


def _difference(old: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    old, other = old.double(), other.double()
    is_same = (old == other) | (old.isnan() & other.isnan())
    return torch.where(is_same, 0.0, (old - other).abs().nan_to_num(math.inf, math.inf))


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
