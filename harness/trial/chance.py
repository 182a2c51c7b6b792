"""Whether a result that varied in one release is really steady in the other.

A race that both releases have spoils few runs, so two runs of each often show it in one release alone.
"""

import dataclasses
import time
from collections.abc import Callable, Collection

import msgspec

from harness.judge.comparators import beyond_rounding
from harness.judge.observations import Observations
from harness.judge.outcomes import faults_of
from harness.model.states import Fault, State
from harness.worker.outcome import Outcome

_RECURRENCES = 10
"""A fault that both have shows this often in one release before the other once in a thousand times."""
_LEAST_RECURRENCES = 3
"""With fewer, it is no surprise that the other release never varied."""
_MOST_ROUNDS = 256
_MOST_SECONDS = 10.0


def with_shared_variation(
    observed: Observations, aspect: str, run: Callable[[int], Outcome], known_steady: Collection[int]
) -> Observations:
    """Runs both sides in turn, until the steady one varies too or the other has varied often enough."""
    varying = [index for index, side in enumerate(observed.sides) if Fault.FLAKY in faults_of(side, aspect)]
    if len(observed.sides) != 2 or len(varying) != 1:
        return observed
    (varied,) = varying
    steady = observed.sides[1 - varied]
    first = steady.outcome.of(aspect)
    if 1 - varied in known_steady or first.state is not State.RETURNED:
        return observed

    # The steady side's own tolerance may have been sampled from spoilt runs, and would then hide more.
    expected = observed.sides[varied].reference.expected[aspect]
    recurrences = 0
    deadline = time.monotonic() + _MOST_SECONDS
    for _ in range(_MOST_ROUNDS):
        for again in (run(1 - varied).of(aspect) for _ in range(2)):
            if beyond_rounding(first, again, expected):
                rerun = msgspec.structs.replace(steady.rerun or steady.outcome, **{aspect: again})
                dependence = steady.dependence | {aspect: Fault.FLAKY}
                return observed.with_side(1 - varied, rerun=rerun, dependence=dependence)
        one, other = (run(varied) for _ in range(2))
        recurrences += beyond_rounding(one.of(aspect), other.of(aspect), expected)
        if recurrences == _RECURRENCES or time.monotonic() > deadline:
            break
    if recurrences < _LEAST_RECURRENCES:
        return dataclasses.replace(observed, seldom_varied=observed.seldom_varied | {aspect})
    return observed
