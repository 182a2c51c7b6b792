"""Which of a large suite's tests to run without a GPU: the smallest that try every option."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

_MOST_UNSAMPLED = 200
_FOR_PAIRS = 3
"""Further tests of each function, for options that have not been tried together."""
_MOST_FOR_ONE = 40

_Feature = tuple[str, object]


def is_large(items: Sequence[Any]) -> bool:
    """A function with many parameter sets mostly sweeps over sizes, of which a CPU can afford few."""
    of_each = Counter(item.nodeid.partition("[")[0] for item in items)
    return len(items) > _MOST_UNSAMPLED or max(of_each.values(), default=0) > _MOST_FOR_ONE


def sample(items: Sequence[Any]) -> list[Any]:
    """Of pytest's items, in their order."""
    by_function = defaultdict(list)
    for item in items:
        by_function[item.nodeid.partition("[")[0]].append(item)
    chosen = {id(item) for alike in by_function.values() for item in _sample_function(alike)}
    return [item for item in items if id(item) in chosen]


def _sample_function(items: list[Any]) -> list[Any]:
    by_size = defaultdict(list)
    for item in items:
        size, features = _described(getattr(getattr(item, "callspec", None), "params", {}))
        by_size[size].append((item, features))
    chosen: list[tuple[Any, set[_Feature]]] = []
    tried: set[_Feature] = set()
    for size in sorted(by_size):
        while len(chosen) < _MOST_FOR_ONE:
            item, features = max(by_size[size], key=lambda each: len(each[1] - tried))
            if chosen and features <= tried:
                break
            chosen.append((item, features))
            tried |= features

    def pairs(features: set[_Feature]) -> set[frozenset[_Feature]]:
        return set(map(frozenset, itertools.combinations(features, 2)))

    # The second size has not been tried unless it brought an option, so the pairs go there.
    others = by_size[sorted(by_size)[:2][-1]]
    together = set().union(*(pairs(features) for _, features in chosen))
    for turn in range(_FOR_PAIRS):
        item, features = max(others, key=lambda each: len(pairs(each[1]) - together))
        if turn and pairs(features) <= together:
            break
        chosen.append((item, features))
        together |= pairs(features)
    return [item for item, _ in chosen]


def _described(parameters: dict[str, Any]) -> tuple[int, set[_Feature]]:
    """A guess at a test's size, which is the product of its whole numbers, and its options."""
    size = 1
    features: set[_Feature] = set()
    for name, value in parameters.items():
        numbers = value if isinstance(value, list | tuple) else [value]
        if numbers and all(type(number) is int for number in numbers):
            size *= math.prod(max(number, 1) for number in numbers)
            features.add((name, tuple(min(max(number, -2), 2) for number in numbers)))
        else:
            features.add(
                (name, repr(value) if isinstance(value, list | tuple | dict | float | str) else id(value))
            )
    return size, features
