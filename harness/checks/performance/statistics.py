"""From timings to a ratio, its interval and a verdict. docs/performance.md gives the method."""

import functools
import itertools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from harness.model.states import Status

CONFIDENCE = 0.99
"""That every interval of a run holds at once."""
LEAST_ROUNDS = 3


@dataclass(frozen=True)
class Round:
    """Interleaved samples from three fresh processes. `control` is the old release a second time."""

    old: list[float]
    new: list[float]
    control: list[float]

    def effect(self) -> float:
        """The logarithm of new over old. Two medians, since stalls would bias the median of a mean."""
        return statistics.fmean(
            statistics.median(_log_ratios(self.new, base)) for base in (self.old, self.control)
        )

    def standard_error(self) -> float:
        """Of this round's log ratio, from its own samples alone."""
        variances = [_variance_of_median(_log_ratios(self.new, base)) for base in (self.old, self.control)]
        return math.sqrt(0.75 * statistics.fmean(variances))


@dataclass(frozen=True)
class Estimate:
    """Logarithms of new over old."""

    centre: float
    half_width: float
    noise: float = 0.0
    own_half_width: float = math.inf
    """Of an interval that holds for this figure alone, where that is narrower."""

    @property
    def interval(self) -> list[float]:
        return [math.exp(min(self.centre + sign * self.half_width, 50)) for sign in (-1, 1)]

    def alone(self) -> "Estimate":
        return Estimate(self.centre, min(self.half_width, self.own_half_width), self.noise)

    def verdict(self, threshold: float) -> Status:
        """A change is an estimate past the threshold whose whole interval is past half of it.

        Many figures give many chances of a false alarm, so a change needs the interval that holds for all
        of them. They give a slowdown no more chances to be missed, so `same` needs only the figure's own.
        """
        limit = math.log1p(threshold)
        if abs(self.centre) > limit and abs(self.centre) - self.half_width > limit / 2:
            return Status.REGRESSED if self.centre > 0 else Status.IMPROVED
        own = self.alone().half_width
        # A gain that is near the threshold would take many rounds to place, and fails no gate either way.
        if -limit <= self.centre <= limit - own and self.centre - own >= -2 * limit:
            return Status.SAME
        return Status.INCONCLUSIVE


def _log_ratios(above: Sequence[float], below: Sequence[float]) -> list[float]:
    return [math.log(max(a, 1e-12) / max(b, 1e-12)) for a, b in zip(above, below, strict=True)]


def _variance_of_median(values: Sequence[float]) -> float:
    centre = statistics.median(values)
    spread = 1.4826 * statistics.median(abs(value - centre) for value in values)
    return math.pi / 2 * spread**2 / len(values)


def paired(rounds: Sequence[Round], alpha: float, as_if: int | None = None) -> Estimate:
    """The unit of evidence is the round, since samples from one process share its luck.

    `as_if` gives the interval that this many rounds of the same noise would have.
    """
    effects = [each.effect() for each in rounds]
    nulls = [statistics.median(_log_ratios(each.control, each.old)) for each in rounds]
    sampling = [each.standard_error() ** 2 for each in rounds]
    # With a variance v for each process, an effect has 1.5 v, and a null has 2 v around a known mean of 0.
    count = len(rounds)
    spread = statistics.variance(effects)
    pooled = ((count - 1) * spread + 0.75 * sum(null**2 for null in nulls)) / (2 * count - 1)
    variance = max(pooled, spread, statistics.fmean(sampling))
    count = as_if or count
    half_width = t_quantile(alpha, 2 * count - 1) * math.sqrt(variance / count)
    return Estimate(statistics.fmean(effects), half_width, math.sqrt(statistics.fmean(n**2 for n in nulls)))


def unpaired(old: Sequence[float], new: Sequence[float], alpha: float) -> Estimate:
    """For two runs made apart. Batches of successive samples stand in for rounds, to expose drift."""

    def batches(samples: Sequence[float]) -> list[float]:
        count = min(len(samples), 10)
        cuts = [len(samples) * index // count for index in range(count + 1)]
        return [math.log(max(statistics.median(samples[a:b]), 1e-12)) for a, b in itertools.pairwise(cuts)]

    before = batches(old)
    after = batches(new)
    centre = statistics.fmean(after) - statistics.fmean(before)
    fewest = min(len(before), len(after))
    if fewest < 2:
        return Estimate(centre, math.inf)
    variance = sum(statistics.variance(side) / len(side) for side in (before, after))
    return Estimate(centre, t_quantile(alpha, fewest - 1) * math.sqrt(variance))


@functools.cache
def t_quantile(alpha: float, freedom: int) -> float:
    """The t that Student's distribution exceeds in size with probability `alpha`."""

    def inside(angle: float) -> float:
        # P(|T| < sqrt(freedom) tan(angle)) is a finite series (Abramowitz and Stegun, 26.7.3 and 26.7.4).
        cosine = math.cos(angle)
        odd = freedom % 2
        term = cosine if odd else 1.0
        total = 0.0
        for power in range(odd, freedom - 1, 2):
            total += term
            term *= cosine**2 * (power + 1) / (power + 2)
        return (angle + math.sin(angle) * total) * 2 / math.pi if odd else math.sin(angle) * total

    low = 0.0
    high = math.pi / 2
    for _ in range(60):
        middle = (low + high) / 2
        low, high = (middle, high) if inside(middle) < 1 - alpha else (low, middle)
    return math.sqrt(freedom) * math.tan(high)
