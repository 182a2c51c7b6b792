"""Delta debugging: a smallest subset that still has an effect."""

import itertools
from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")


def minimise(items: Sequence[T], suffices: Callable[[Sequence[T]], bool]) -> list[T]:
    """`items` must suffice. No single item of the result can be left out."""
    kept = list(items)
    parts = 2
    while len(kept) > 1:
        cuts = [len(kept) * index // parts for index in range(parts + 1)]
        spans = list(itertools.pairwise(cuts))
        alone = next(filter(suffices, (kept[start:end] for start, end in spans)), None)
        rest = None
        if not alone and parts > 2:  # Of two parts, each is the rest of the other.
            rest = next(filter(suffices, (kept[:start] + kept[end:] for start, end in spans)), None)
        if alone:
            kept = alone
            parts = 2
        elif rest:
            kept = rest
            parts -= 1
        elif parts < len(kept):
            parts = min(2 * parts, len(kept))
        else:
            break
    return kept
