"""The status table: from what each release did on one case to a status."""

from collections.abc import Sequence

from harness.judge.judgement import Judgement
from harness.model.states import State, Status

MARGIN = 4.0
"""A search finds the edge of any tolerance, so crossing it only counts with errors this far apart."""

DECLINES = (State.REFUSED, State.UNSUPPORTED)
UNJUDGED = (State.GAP, State.SKIPPED)


def status(old: Judgement | None, new: Judgement, same_values: bool) -> Status:
    """`old` is None when one release is checked alone: then anything wrong is `regressed`."""
    if new.state in UNJUDGED:
        return Status.NOT_CHECKED
    if old is None:
        return _alone(new)
    if old.state in UNJUDGED:
        # If only the old side's forward pass stood in the way, the new backward pass stands alone.
        if old.state is State.SKIPPED and new.state is State.WRONG:
            return Status.REGRESSED
        return Status.NOT_CHECKED
    if old.state is State.RIGHT:
        return _was_right(old, new, same_values)
    if new.state is State.RIGHT:
        return _now_right(old, new)
    return _neither_right(old, new)


def _alone(new: Judgement) -> Status:
    if new.state is State.RIGHT:
        return Status.SAME
    if new.state in DECLINES:
        return Status.NOT_CHECKED
    return Status.REGRESSED


def _was_right(old: Judgement, new: Judgement, same_values: bool) -> Status:
    if new.state is State.RIGHT:
        return Status.SAME if same_values else Status.CHANGED
    if new.state is State.WRONG and new.excess < MARGIN * old.excess:
        return Status.CHANGED
    return Status.REGRESSED


def _now_right(old: Judgement, new: Judgement) -> Status:
    if old.state is State.UNSUPPORTED:
        return Status.CHANGED
    if old.state is State.WRONG and old.excess < MARGIN * new.excess:
        return Status.CHANGED
    return Status.FIXED


def _neither_right(old: Judgement, new: Judgement) -> Status:
    if old.state in DECLINES:
        if new.state in DECLINES:
            return Status.NOT_CHECKED
        return Status.CHANGED if new.state is State.RAISED else Status.REGRESSED
    if new.state in DECLINES:
        return Status.CHANGED
    if old.state is State.RAISED and new.state is State.WRONG:
        return Status.REGRESSED  # An error at least told its caller.
    return Status.PRE_EXISTING


def less_accurate(old: Judgement | None, new: Judgement) -> bool:
    """Right in both, with an error that grew far more than another order of additions makes it."""
    if old is None or not old.state is new.state is State.RIGHT:
        return False
    return new.roundings > 8 * max(old.roundings, 0.5) and new.excess > 1 / 16


def worst(outputs: Sequence[Judgement]) -> Judgement:
    """The first that is wrong, or else the least accurate."""
    for judgement in outputs:
        if judgement.state is State.WRONG:
            return judgement
    return max(outputs, key=lambda judgement: judgement.roundings)


def most_telling(sides: Sequence[Sequence[Judgement]]) -> list[Judgement]:
    """One judgement for each side. A newly wrong output must not hide behind one that was wrong before."""
    if len(sides) == 2 and len(sides[0]) == len(sides[1]):
        pairs = list(zip(*sides, strict=True))
        for old, new in pairs:
            if status(old, new, same_values=False) is Status.REGRESSED:
                return [old, new]
        if all(old.state is new.state is State.RIGHT for old, new in pairs):
            for old, new in pairs:
                if less_accurate(old, new):
                    return [old, new]
    return [worst(side) for side in sides]
