"""From what each release did on one case to a status, and the sentence that says so."""

import math

from harness.checks.numerics.judge import Judgement, worst
from harness.report.model import Status

MARGIN = 4.0
"""A search finds the edge of any tolerance, so crossing it only counts with errors this far apart."""
MUCH_WORSE = 16.0

_DECLINES = ("refused", "unsupported")
_FAILS = ("raised", "crashed", "hung")
_UNJUDGED = ("gap", "skipped")


def status(old: Judgement | None, new: Judgement, same_values: bool) -> Status:
    """`old` is None when one release is checked alone: then anything wrong is `regressed`."""
    if old is None:
        return (
            "same"
            if new.state == "right"
            else "not-checked"
            if new.state in _DECLINES + _UNJUDGED
            else "regressed"
        )
    if new.state in _UNJUDGED:
        return "not-checked"
    if old.state in _UNJUDGED:
        # Only the old side's forward pass stood in the way, so the new backward pass stands alone.
        return "regressed" if old.state == "skipped" and new.state == "wrong" else "not-checked"
    if old.state == "right":
        if new.state == "right":
            return "same" if same_values else "changed"
        return "changed" if new.state == "wrong" and new.excess < MARGIN * old.excess else "regressed"
    if new.state == "right":
        if old.state == "unsupported" or (old.state == "wrong" and old.excess < MARGIN * new.excess):
            return "changed"
        return "fixed"
    if old.state in _DECLINES:
        if new.state in _DECLINES:
            return "not-checked"
        return "changed" if new.state == "raised" else "regressed"
    if new.state in _DECLINES:
        return "changed"
    return "regressed" if old.state == "raised" and new.state == "wrong" else "pre-existing"


def less_accurate(old: Judgement | None, new: Judgement) -> bool:
    """Right in both, with an error that grew far more than another order of additions makes it."""
    return (
        old is not None and old.state == new.state == "right" and new.roundings > 8 * max(old.roundings, 0.5)
    )


def most_telling(sides: list[list[Judgement]]) -> list[Judgement]:
    """One judgement for each side. A newly wrong output must not hide behind one that was wrong before."""
    if len(sides) == 2 and len(sides[0]) == len(sides[1]) > 1:
        pairs = list(zip(*sides, strict=True))
        broke = [pair for pair in pairs if status(pair[0], pair[1], False) == "regressed"]
        if not broke and all(side.state == "right" for pair in pairs for side in pair):
            broke = [pair for pair in pairs if less_accurate(*pair)]
        if broke:
            return list(broke[0])
    return [worst(side) for side in sides]


def _did(judgement: Judgement) -> str:
    if judgement.state == "right":
        return f"relative error {judgement.error:.2g}" if judgement.error else judgement.message or "exact"
    verbs = {"refused": "refuses: ", "raised": "raises ", "crashed": "crashes: ", "hung": "hangs: "}
    return verbs.get(judgement.state, "") + (
        judgement.message or "its forward pass did not return a usable result"
    )


def summary(found: Status, old: Judgement | None, new: Judgement) -> str:
    if found == "not-checked":
        unjudged = old if old is not None and old.state in _UNJUDGED and new.state not in _UNJUDGED else new
        return _did(unjudged)
    if old is None:
        return "right" if found == "same" else _did(new)
    if found == "same":
        return "right, with the same values"
    if found == "pre-existing":
        if old.error and new.error and MUCH_WORSE * old.error < new.error < math.inf:
            return f"{_did(new)}, much worse than before ({old.error:.2g})"
        return f"{_did(new)} in both" if _did(old) == _did(new) else f"{_did(new)} (before: {_did(old)})"
    if old.state == new.state == "right":
        nearer = "nearer the oracle" if new.roundings < old.roundings else "further from the oracle"
        change = "markedly less accurate" if less_accurate(old, new) else nearer
        change = "equally accurate" if new.roundings == old.roundings else change
        return f"other bits, {change}: {_did(new)} (before: {_did(old)})"
    now = (new.message or "right") if new.state == "right" else _did(new)
    return f"{now} (before: {_did(old)})"
