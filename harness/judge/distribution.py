"""The comparator of random outputs, for releases that do not draw the same numbers from the same seed.

Elements of one call can depend on each other, as when a whole row is dropped. So the call is the unit of
evidence: each gives one value of a few statistics, and these are compared between the two sets of calls.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from harness.judge.arrays import Array, as_array, distances
from harness.judge.judgement import Judgement
from harness.judge.reference import Expected, OutputKey
from harness.judge.reference_source import Evaluation
from harness.model.states import State

DRAWS = 64
"""Of a release. The reference gets twice as many, and half of those only set each element's scale."""
_STANDARD_ERRORS = 7.0
"""A search makes many thousands of these comparisons, and none may fail by chance."""
_SLACK = 0.05
"""In standard deviations: more than rounding can add."""
_CLIP = 4.0
_LEAST_RANDOM_ELEMENTS = 16


def has_same_draws(
    key: OutputKey, actual: Evaluation, expected: Expected, reference: Sequence[Evaluation]
) -> bool:
    """Whether a result is far nearer to the reference's of the same seed than another draw would be."""
    values = _stacked(key, [actual], expected)
    draws = _stacked(key, reference, expected)
    if values is None or draws is None:
        return False
    spread = draws.std(axis=0)
    varying = spread > expected.allowed
    if not varying.any():
        return True  # This output of a random op is not random.
    apart = distances(values[0], expected.truth)
    # By the range of the draws and not their size, or any noise on a large value would pass for the same.
    near = apart <= np.maximum(np.maximum(spread, np.ptp(draws, axis=0) / 4) / 4, expected.allowed)
    return varying.sum() >= _LEAST_RANDOM_ELEMENTS and bool(near[expected.specified].all())


@np.errstate(all="ignore")
def compare_draws(
    key: OutputKey,
    draws: Sequence[Evaluation],
    reference: Sequence[Evaluation],
    expected: dict[OutputKey, Expected],
) -> Judgement:
    name = key[1]
    scores = {
        each: _scores(each, draws, reference, wanted) for each, wanted in expected.items() if wanted.random
    }
    own = scores[key]
    if own is None:
        return Judgement(State.WRONG, "it fails, or has another shape, for some seeds", name, math.inf)
    # A gradient must use the same draws as its forward pass did.
    partners = [pair for (aspect, _), pair in scores.items() if aspect != key[0] == "backward" and pair]
    partners = [pair for pair in partners if pair[0].shape == own[0].shape]
    theirs = dict(_statistics(own[1], [pair[1] for pair in partners]))
    excess = 0.0
    which = ""
    for label, values in _statistics(own[0], [pair[0] for pair in partners]):
        error = np.sqrt(values.var(axis=0) / len(values) + theirs[label].var(axis=0) / len(theirs[label]))
        allowed = _STANDARD_ERRORS * error + _SLACK
        if values.ndim > 1:  # A rare event may be in neither set, and then leaves no variance to measure.
            allowed = allowed + 2 * _CLIP / len(values)
        ratio = float((np.abs(values.mean(axis=0) - theirs[label].mean(axis=0)) / allowed).max(initial=0))
        excess, which = max((excess, which), (ratio, label))
    if excess <= 1:
        return Judgement(State.RIGHT, "the same distribution", name)
    return Judgement(
        State.WRONG, f"another distribution over {len(draws)} seeds: {which} differs", name, excess
    )


def _stacked(key: OutputKey, draws: Sequence[Evaluation], expected: Expected) -> Array | None:
    tensors = [draw.tensors[key[0]].get(key[1]) for draw in draws]
    arrays = [as_array(t) for t in tensors if t is not None and t.shape == expected.shape]
    if not arrays or len(arrays) < len(draws):
        return None
    return np.nan_to_num(np.stack(arrays), nan=1e100, posinf=1e100, neginf=-1e100)


def _scores(
    key: OutputKey, draws: Sequence[Evaluation], reference: Sequence[Evaluation], expected: Expected
) -> tuple[Array, Array] | None:
    """The release's draws and the reference's, in standard deviations of each element, away from zero."""
    ours = _stacked(key, draws, expected)
    theirs = _stacked(key, reference, expected)
    if ours is None or theirs is None or len(ours) < DRAWS:
        return None
    calibration, theirs = np.split(theirs, [len(theirs) // 2])
    mean = calibration.mean(axis=0)
    # Rounding must stay below the slack, even in an element that never varies.
    rounding = np.where(np.isfinite(expected.allowed), expected.allowed, 0)
    spread = np.maximum(calibration.std(axis=0), np.maximum(2 / _SLACK * rounding, 1e-300))
    unit = np.copysign(spread, mean)
    return np.clip((ours - mean) / unit, -_CLIP, _CLIP), np.clip((theirs - mean) / unit, -_CLIP, _CLIP)


def _statistics(scores: Array, partners: Sequence[Array]) -> Iterator[tuple[str, Array]]:
    """Each has a value for each draw. `scores` has the draws as its first axis."""

    def mean(values: Array) -> Array:
        return values.reshape(len(values), -1).mean(axis=1)

    yield "the mean", mean(scores)
    yield "the mean of single elements", scores.reshape(len(scores), -1)
    yield "the spread", mean(scores**2)
    yield "the skew", mean(np.sign(scores) * scores**2)
    yield "the variation between seeds", mean((scores[0:-1:2] - scores[1::2]) ** 2)
    for axis in range(1, scores.ndim):
        if scores.shape[axis] > 1:
            yield f"the correlation along dimension {axis - 1}", mean(scores * np.roll(scores, 1, axis))
    for number, partner in enumerate(partners):
        yield f"the correlation with output {number}", mean(np.abs(scores) * np.abs(partner))
