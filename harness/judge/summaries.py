"""The sentence that goes with a status. Nothing is decided by reading one."""

import math

from harness.judge.judgement import Judgement
from harness.judge.status import UNJUDGED, less_accurate
from harness.model.states import State, Status

_MUCH_WORSE = 16.0
_VERBS = {
    State.REFUSED: "refuses: ",
    State.RAISED: "raises ",
    State.CRASHED: "crashes: ",
    State.HUNG: "hangs: ",
}


def describe(judgement: Judgement) -> str:
    """What one release did."""
    if judgement.state is not State.RIGHT:
        message = judgement.message or "its forward pass did not return a usable result"
        return _VERBS.get(judgement.state, "") + message
    if judgement.error:
        return f"relative error {judgement.error:.2g}"
    return judgement.message or "exact"


def summary(status: Status, old: Judgement | None, new: Judgement) -> str:
    if status is Status.NOT_CHECKED:
        only_old = old is not None and old.state in UNJUDGED and new.state not in UNJUDGED
        return describe(old if old and only_old else new)
    if old is None:
        return "right" if status is Status.SAME else describe(new)
    if status is Status.SAME:
        return "the same values"
    if status is Status.PRE_EXISTING:
        return _old_bug(old, new)
    if old.state is new.state is State.RIGHT:
        return f"other bits, {_accuracy(old, new)}: {describe(new)} (before: {describe(old)})"
    if new.state is State.RIGHT:
        return f"{new.message or 'right'} (before: {describe(old)})"
    was_exact = old.state is State.RIGHT and not (old.error or old.message)
    return f"{describe(new)} (before: {'correct' if was_exact else describe(old)})"


def _old_bug(old: Judgement, new: Judgement) -> str:
    if old.error and new.error and _MUCH_WORSE * old.error < new.error < math.inf:
        return f"{describe(new)}, much worse than before ({old.error:.2g})"
    if describe(old) == describe(new):
        return f"{describe(new)} in both"
    return f"{describe(new)} (before: {describe(old)})"


def _accuracy(old: Judgement, new: Judgement) -> str:
    if new.roundings == old.roundings:
        return "equally accurate"
    if less_accurate(old, new):
        return "markedly less accurate"
    return "nearer the reference" if new.roundings < old.roundings else "further from the reference"
