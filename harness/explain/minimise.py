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
        alone = next((kept[a:b] for a, b in spans if suffices(kept[a:b])), None)
        if alone:
            kept = alone
            parts = 2
        elif parts > 2 and (rest := next((r for a, b in spans if suffices(r := kept[:a] + kept[b:])), None)):
            kept = rest
            parts = parts - 1
        elif parts < len(kept):
            parts = min(2 * parts, len(kept))
        else:
            break
    return kept
