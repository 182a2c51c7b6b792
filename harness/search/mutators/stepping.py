"""Sizes that turn a comparison the other way, where its operands are some function of the sizes.

A probe with one size raised shows how the gap between the operands follows that size, and so where it closes.
That solves `width % 48 == 47` and `rows * width > LIMIT` alike. Where the step falls short, another follows.
"""

import math
from collections import defaultdict
from collections.abc import Iterator

from harness.cases.case import Case, Validity
from harness.cases.input_class import THRESHOLD, InputClass
from harness.recording import sizes
from harness.recording.model import Sizes
from harness.search.affordable import is_affordable
from harness.search.mutators.base import COST_OF_RESIZING, Hints, Mutator, resizable_seeds
from harness.search.operands import ComparisonKey

_MOST_SITES = 8
_MOST_DIMENSIONS = 4
_MOST_STEPS = 3
NewSizes = dict[int, int]


def _toward_comparisons(case: Case, hints: Hints) -> Iterator[Case]:
    gaps = hints.operands.gaps(case)
    tried: list[NewSizes] = []
    together: dict[object, NewSizes] = defaultdict(dict)
    for site in list(gaps)[:_MOST_SITES]:
        for size in sizes.movable(case.args)[-_MOST_DIMENSIONS:]:
            target = _closing(case, hints, site, size)
            if target is None:
                continue
            targets = [target] if site.is_equality and gaps[site] else [target - 1, target, target + 1]
            tried += [{size: each} for each in targets]
            turning = target if site.is_equality else target + (1 if target >= size else -1)
            for group in (site.function, (site.function, site.line)):
                together[group].setdefault(size, turning)
    # A branch may need several conditions at once.
    for new in (*tried, *together.values()):
        resized = _resized(case, hints, new)
        if resized:
            yield resized
            if new in together.values() and hints.is_taken(resized):
                hints.corpus.note_closer(resized)


def _closing(case: Case, hints: Hints, site: ComparisonKey, size: int) -> int | None:
    """What this size must become for the two operands to meet. None if they do not follow it."""

    def gap_at(target: int) -> int | None:
        resized = _resized(case, hints, {size: target}) if target != size else case
        return hints.operands.gaps(resized).get(site) if resized else None

    gap = gap_at(size)
    # The second probe is for an operand that moves in steps, and for an op that refuses an odd size.
    probes = ((other, gap_at(other)) for other in (size + 1, 2 * size))
    other, other_gap = next(
        ((other, found) for other, found in probes if found not in (None, gap)), (size, None)
    )
    if gap is None or other_gap is None:
        return None
    target = size
    for _ in range(_MOST_STEPS):
        step = -gap * (other - target) / (other_gap - gap)
        other, other_gap = target, gap
        target = math.floor(target + step)
        found = gap_at(target) if target != other else None
        if not found or found == other_gap or (found > 0) != (other_gap > 0):
            break
        gap = found
    return target if target > 0 else None


def _resized(case: Case, hints: Hints, new: NewSizes) -> Case | None:
    if min(new.values()) < 1 or all(size == target for size, target in new.items()):
        return None
    args = sizes.resized(case.args, new, Sizes.VARIED)
    if len(new) == 1 and sizes.largest(args) > sizes.AFFORDABLE:  # The other sizes make room.
        args = sizes.with_size(case.args, *next(iter(new.items())))
    resized = hints.seeds.varied(case, args)
    return resized if is_affordable(hints.op, resized) else None


TOWARD_COMPARISONS = Mutator(
    lambda hints: (
        [InputClass(THRESHOLD)]
        if hints.change.leads_to_change(hints.corpus.ran) and not hints.op.program
        else []
    ),
    _toward_comparisons,
    resizable_seeds,
    Validity.IF_OLD_IS_SOUND,
    COST_OF_RESIZING,
    share=None,
)
