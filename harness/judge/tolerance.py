"""How far from the truth each element of a correct result may land. docs/verdicts.md gives the method."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np
import torch

from harness.judge.arrays import Array, row_maximum

ROUNDINGS = 2.0
"""A result may be off by this many units in its last place, and its inputs are perturbed by as many."""
PLAIN_TORCH = 3.0
"""A kernel may lose this many times what plain torch loses at the same precision."""
FLOAT32 = float(torch.finfo(torch.float32).eps)
_FLOAT32_ROUNDINGS = 8.0
"""For a kernel's arithmetic apart from its sums: a few steps, some of them by approximate instructions."""
_NOISE = 2.0**-10
"""The most that float32's rounding is taken to grow to where terms cancel, beside the terms' size."""
_STRICT_ROUNDINGS = 64.0
"""Of float32. One rounding to float16 is thousands."""
_SHORT_ROW = 8
_FLOAT64_RESOLVES = 2.0**-33
"""Beside its terms, the least remainder in which float64 still shows a perturbation of float32's size."""


class Strictness(Enum):
    """What measures the room for arithmetic where a conversion to 16 bits gets none. Strictest first."""

    BY_ELEMENT = auto()
    BY_ROW = auto()


@dataclass(frozen=True)
class Sensitivity:
    """What the reference showed of one output."""

    truth: Array
    dtype: torch.dtype
    shape: torch.Size
    plain_error: Array
    """The most that it lost at the case's own precision."""
    response: Array
    """The most that the truth moved when the inputs were perturbed."""
    near_tie: Array
    """The same for a larger perturbation, which only quantised outputs get."""


@dataclass(frozen=True)
class Precision:
    """What the case says about its arithmetic."""

    unit: float
    """One rounding of its narrowest dtype."""
    arithmetic: float
    """One rounding inside a kernel: float32's, unless the contract allows less precision."""
    terms: int
    """The length of the longest sum that it may hold."""
    input_size: float
    output_size: float
    upstream_size: float
    strictness: Strictness | None = None
    """See `_room_without_precision_loss`."""


@dataclass(frozen=True)
class Gradient:
    """What else is known of an output that is a gradient."""

    input: Array
    other_inputs_size: float


@dataclass(frozen=True)
class Tolerance:
    allowed: Array
    far: Array
    """An error past this is large, even where plain torch is as bad and `allowed` admits it."""


@np.errstate(all="ignore")
def rounded(output: Sensitivity, precision: Precision, gradient: Gradient | None) -> Tolerance:
    size = np.where(np.isfinite(output.truth), np.abs(output.truth), 0)
    row_size = row_maximum(size)
    limits = torch.finfo(output.dtype)
    # GPUs flush float32's subnormals to zero. Narrower types round theirs to a fixed step.
    underflow = max(ROUNDINGS * limits.smallest_normal * limits.eps, _least_normal(output.dtype))

    # The rounding of the result is relative to each element.
    result = ROUNDINGS * limits.eps * size + underflow
    # The rounding of the arithmetic is relative to the row or to the terms summed, and adds up as a random
    # walk. How far an element moves with its inputs measures its terms.
    terms = output.response / (ROUNDINGS * precision.unit)
    walk = min(precision.unit, FLOAT32) * (_FLOAT32_ROUNDINGS + math.sqrt(precision.terms))
    arithmetic = (ROUNDINGS * precision.arithmetic + walk) * np.maximum(row_size, terms)
    if gradient is None:
        cancellation = _saturation(size, terms, precision)
    else:
        cancellation = _gradient_noise(row_size, terms, precision, gradient)
        arithmetic = arithmetic + _saved_statistic(size, terms, precision)
    careful = result + arithmetic + cancellation
    far = np.maximum(4 * careful, max(16 * precision.unit, _NOISE) * row_size)
    if precision.strictness and precision.arithmetic <= FLOAT32:
        careful = np.minimum(
            careful, result + _room_without_precision_loss(output, size, terms, cancellation, precision)
        )

    # A kernel may also round its intermediate values to the case's dtype, as plain torch does.
    own_rounding = 0.5 * limits.eps * size
    plain_loss = np.maximum(output.plain_error - own_rounding, 0)
    low_precision = _around(np.maximum(output.response, PLAIN_TORCH * plain_loss), size)
    allowed = careful + low_precision + ROUNDINGS * max(precision.unit - limits.eps, 0) * size
    return Tolerance(allowed, far)


def carried(earlier: Sequence[Array], dtype: torch.dtype) -> Array:
    """What a stateful op's output has kept of its own roundings at the earlier steps.

    An element that was large and is now small still holds the errors that it got while it was large.
    """
    states = np.nan_to_num(np.stack(earlier), posinf=0, neginf=0)
    return ROUNDINGS * torch.finfo(dtype).eps * np.hypot.reduce(np.abs(states), axis=0)


def quantised(output: Sensitivity) -> Tolerance:
    """A step either way where the reference itself takes one for slightly other inputs, and else none."""
    allowed = np.maximum(output.plain_error, np.maximum(output.response, output.near_tie))
    if output.dtype.is_floating_point and output.dtype.itemsize > 1:
        # Steps that were multiplied by a scale again carry that product's rounding.
        size = np.nan_to_num(np.abs(output.truth), posinf=0)
        allowed = allowed + ROUNDINGS * torch.finfo(output.dtype).eps * size
    return Tolerance(allowed, np.full_like(allowed, np.inf))


def exact(output: Sensitivity) -> Tolerance:
    return Tolerance(np.zeros_like(output.truth), np.full_like(output.truth, np.inf))


def _least_normal(dtype: torch.dtype) -> float:
    return torch.finfo(torch.float64 if dtype.to_real() == torch.float64 else torch.float32).smallest_normal


def _around(errors: Array, size: Array) -> Array:
    """For each element, the largest error of those in its row that are at most twice its size.

    One element's own error can be small by luck, so its neighbours speak for it. Larger ones do not: that
    would let them pay for a fault in the small ones.
    """
    if not errors.any():
        return errors
    width = errors.shape[-1] if errors.shape[-1] >= _SHORT_ROW else errors.size
    sizes = torch.from_numpy(np.ascontiguousarray(size).reshape(-1, width))
    ordered, order = sizes.sort()
    so_far = (
        torch.from_numpy(np.ascontiguousarray(errors).reshape(-1, width)).gather(1, order).cummax(1).values
    )
    last_neighbour = torch.searchsorted(ordered, 2 * sizes, right=True) - 1
    return so_far.gather(1, last_neighbour).numpy().reshape(errors.shape)


def _room_without_precision_loss(
    output: Sensitivity, size: Array, terms: Array, cancellation: Array | float, precision: Precision
) -> Array:
    """The room for arithmetic where one release rounds to a 16-bit dtype that the other does without.

    The usual room is for any order of additions. In a long recurrence that is as much as a rounding to
    float16, and beside a row's largest element it is more than all that float16's range loses.
    """
    if precision.unit <= FLOAT32:
        by_row = _STRICT_ROUNDINGS * FLOAT32 * row_maximum(size) + output.response + cancellation
        if precision.strictness is Strictness.BY_ROW:
            return by_row
        return np.minimum(by_row, _STRICT_ROUNDINGS * FLOAT32 * np.maximum(size, terms))
    is_steady = (size > 0) & (output.response <= size / 2)
    return np.where(is_steady, size / 8, np.inf)


def _saturation(size: Array, terms: Array, precision: Precision) -> Array | float:
    """A result that is next to nothing may be what is left of terms as large as the inputs.

    Examples are 1 + tanh(x) for negative x, and the loss of a confident prediction. They show in a result
    that is far more sensitive than its size suggests, or that is zero throughout.
    """
    if not size.any():
        return _NOISE * precision.input_size
    if precision.input_size < 1:
        return 0.0
    # By 16, exp(-x) is below float32's precision, so no larger term can leave a remainder.
    noise = ROUNDINGS * min(precision.unit, FLOAT32) * min(precision.input_size, 16)
    # Far enough out the float64 reference saturates too, and a perturbation no longer reveals the terms.
    is_unresolved = size < _FLOAT64_RESOLVES * precision.input_size
    return np.where((terms > 4 * size) | is_unresolved, noise, 0)


def _gradient_noise(row_size: Array, terms: Array, precision: Precision, gradient: Gradient) -> Array | float:
    """A gradient is often a difference of terms that are far larger than it, as softmax's is at a peak.

    Perturbing the inputs does not reveal those terms, so their size is estimated from the upstream gradient.
    """
    noise = _FLOAT32_ROUNDINGS * min(precision.unit, FLOAT32)
    largest_term = (
        precision.upstream_size * max(precision.output_size, 1.0) * max(gradient.other_inputs_size, 1.0)
    )
    if not row_size.any():
        return max(noise * largest_term, _NOISE * precision.upstream_size)
    # An exponential that has shrunk the gradient by exp(-s) also makes it s times as sensitive.
    sensitivity = row_maximum(terms) / row_size
    term = np.fmin(largest_term, row_size * np.exp(sensitivity))
    # In an op that normalises, the terms grow with a row's distance from zero and as its spread shrinks.
    given = gradient.input
    if given.shape[-1] > 1 and given.shape[:-1] == row_size.shape[:-1]:
        distance = row_maximum(np.abs(given))
        variance = given.var(axis=-1, keepdims=True)
        most = _NOISE / (_FLOAT32_ROUNDINGS * FLOAT32)
        amplified = np.minimum(np.nan_to_num(distance / variance), most)
        # The two multiply in a short row that is far from zero, and whose values are close by chance.
        amplified = np.fmax(amplified, np.minimum(distance, most) / np.maximum(variance, _NOISE))
        usual = precision.upstream_size * min(precision.output_size, 1.0)
        term = np.maximum(term, usual * amplified)
    return noise * term


def _saved_statistic(size: Array, terms: Array, precision: Precision) -> Array:
    """A backward pass may make exp(x - s) again from a saved log-sum-exp s, as large as the inputs.

    The rounding of s scales the whole row, though no perturbation of x moves a probability that is near 1.
    The row's other elements give such an op away: each is about x times as sensitive as its size suggests.
    """
    is_seen = size > 0
    sensitivities = np.where(is_seen, np.fmin(terms / size, precision.input_size), 0)
    typical = sensitivities.sum(-1, keepdims=True) / np.maximum(is_seen.sum(-1, keepdims=True), 1)
    rounding = ROUNDINGS * min(precision.unit, FLOAT32) * typical
    # Where 1 is taken from that probability, its rounding stays, but is never more than the remainder.
    row_size = row_maximum(size)
    before_cancelling = np.fmin(precision.upstream_size, row_size * np.exp(row_maximum(terms) / row_size))
    return np.minimum(rounding * np.maximum(row_size, before_cancelling), row_size)
