"""Whether a release's misuse of memory explains how its result differs from the other release's.

A fault that the result does not depend on explains nothing: a kernel may read past a row and then discard it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from harness.judge.arrays import Array, as_array, distances, largest
from harness.judge.observations import Side
from harness.judge.outcomes import faults_of
from harness.judge.reference import OutputKey
from harness.model.states import Fault
from harness.worker.outcome import Outcome

_NEUTRAL_VALUES = (-math.inf, math.inf, 1.0)
"""Besides zero, what a masked lane can be given so that it changes no reduction."""
_GARBAGE = (448.0, -448.0)
_SAME_WITHIN = 0.01


@dataclass(frozen=True)
class MemoryLaw:
    side: Side
    with_lanes: Callable[[float], Outcome]
    """Runs the case again on this release, with this value in each lane that a load leaves undefined."""

    def explains(self, key: OutputKey, where: Array, other: Array) -> bool:
        """`other` is the other release's result, and `where` says in which elements the two differ."""
        faults = faults_of(self.side, "forward").keys() | faults_of(self.side, key[0]).keys()
        values = _values(self.side.outcome, key)
        if Fault.RACE in faults:  # One order of programs cannot show which elements another would change.
            return True
        tainted = ~np.isfinite(values) | _changed(values, self.side.rerun, key)
        # Only the last rows of a stray access leave the tensor. The others read or write their neighbours.
        if faults & {Fault.READS_OUTSIDE, Fault.WRITES_OUTSIDE, Fault.FLAKY} and tainted.any():
            return True
        if Fault.READS_OUTSIDE in faults:
            return any(_changed(values, self.with_lanes(each), key).any() for each in _GARBAGE)
        if Fault.READS_UNINITIALISED not in faults:
            return False
        return bool(tainted[where].all()) or any(
            _matches(other, self.with_lanes(each), key, where, values) for each in _NEUTRAL_VALUES
        )


def _values(outcome: Outcome, key: OutputKey) -> Array:
    return as_array(outcome.of(key[0]).tensors[key[1]])


def _has(outcome: Outcome, key: OutputKey, like: Array) -> bool:
    return key[1] in outcome.of(key[0]).tensors and _values(outcome, key).shape == like.shape


def _changed(values: Array, again: Outcome | None, key: OutputKey) -> Array:
    if again is None or not _has(again, key, values):
        return np.full(values.shape, again is not None)
    return distances(values, _values(again, key)) > 0


def _matches(wanted: Array, outcome: Outcome, key: OutputKey, where: Array, before: Array) -> bool:
    """Whether this run closes the gap between `before` and `wanted`, but for rounding."""
    if not _has(outcome, key, wanted):
        return False
    allowed = min(_SAME_WITHIN * largest(wanted), largest(distances(before, wanted)[where]) / 2)
    return bool(distances(_values(outcome, key), wanted)[where].max() <= allowed)
