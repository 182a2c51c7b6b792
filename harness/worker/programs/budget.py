"""Shares out processor time between tests that were written for a GPU, and run on the CPU device.

Each test function has a share. Its parameter sets run from the smallest up: first those that try each of its
options, and then the others for as long as their measured cost allows. The first kind start even after the
share is spent, unless the function's tests keep being stopped as too large.
"""

import inspect
import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

_SECONDS_IN_ALL = 120.0
_LEAST_SHARE = 2.0
_CHEAP_SECONDS = 0.1
_SECONDS_FOR_CHEAP_TESTS = 120.0
"""A function whose tests are cheap goes on past its share, on this reserve."""
_LEAST_RESERVE = 30.0
_MOST_IN_OWN_ORDER = 8
"""So few parameter sets may be the steps of one story, so they keep their order."""
_FOR_PAIRS = 3
"""Further tests of each function, for options that have not been tried together."""
_MOST_FOR_ONE = 40
_MOST_IN_VAIN = 50
"""Tests of one function in a row that cannot run here, as when an extension did not build."""
_MOST_WASTED_SECONDS = 20.0
"""On tests of one function that were stopped as too large. Its later tests are no smaller."""

_Feature = tuple[str, object]


class Budget:
    """It works on pytest's items."""

    def __init__(self, items: Sequence[Any], unreached: int = 0) -> None:
        """`unreached` is the number of test functions that were not collected. Their shares are saved."""
        by_function = defaultdict(list)
        for item in items:
            by_function[_function_of(item)].append(item)
        self._essential = {id(item) for alike in by_function.values() for item in _essential_among(alike)}
        self._functions = len(by_function)
        self._shares: dict[str, float] = {}
        self._spent: dict[str, float] = defaultdict(float)
        self._wasted: dict[str, float] = defaultdict(float)
        self._in_vain: dict[str, int] = defaultdict(int)
        self._latest: dict[str, float] = {}
        part = self._functions / max(self._functions + unreached, 1)
        self._left = part * _SECONDS_IN_ALL
        self._reserve = max(part * _SECONDS_FOR_CHEAP_TESTS, _LEAST_RESERVE)

    def ordered(self, items: Sequence[Any]) -> list[Any]:
        """The functions stay in pytest's order, which their fixtures rely on."""
        found = []
        for _, group in itertools.groupby(items, _function_of):
            alike = list(group)
            if len(alike) > _MOST_IN_OWN_ORDER:
                alike.sort(key=lambda item: (id(item) not in self._essential, _described(item)[0]))
            found += alike
        return found

    def seconds_for(self, item: Any) -> float | None:
        """What is left of its function's share. None if it is to be left out."""
        function = _function_of(item)
        if function not in self._shares:  # What the earlier functions did not use goes to the later ones.
            self._shares[function] = max(self._left / (self._functions - len(self._shares)), _LEAST_SHARE)
        if self._in_vain[function] >= _MOST_IN_VAIN and id(item) not in self._essential:
            return None
        left = self._shares[function] - self._spent[function]
        is_cheap = self._latest.get(function, 0.0) < _CHEAP_SECONDS and self._reserve > 0
        is_essential = id(item) in self._essential and self._wasted[function] < _MOST_WASTED_SECONDS
        return max(left, 0.0) if left > 0 or is_cheap or is_essential else None

    def charge(self, item: Any, seconds: float, could_run: bool = True, was_too_large: bool = False) -> None:
        function = _function_of(item)
        self._in_vain[function] = 0 if could_run else self._in_vain[function] + 1
        self._wasted[function] += seconds * was_too_large
        if self._spent[function] < self._shares[function] or id(item) in self._essential:
            self._left -= seconds
        else:
            self._reserve -= seconds
        self._spent[function] += seconds
        self._latest[function] = seconds


def _function_of(item: Any) -> str:
    original = _generated_from(item)
    return f"{item.parent.nodeid}::{original.__name__}" if original else str(item.nodeid).partition("[")[0]


def _generated_from(item: Any) -> Any:
    """The function behind a test that absl, `parameterized` or torch made for one parameter set, or None."""
    function = getattr(item, "function", None)
    original = inspect.unwrap(function) if function else None
    name = getattr(original, "__name__", item.name)
    return original if item.name.partition("[")[0] != name and item.name.startswith(name) else None


def _parameters(item: Any) -> dict[str, Any]:
    """A generated test holds its own in the defaults or the closure of a wrapper."""
    if not _generated_from(item):
        return getattr(getattr(item, "callspec", None), "params", {})
    found: dict[str, Any] = {}
    wrapper = item.function
    while inspect.isfunction(wrapper) and hasattr(wrapper, "__wrapped__"):
        for held in (*(wrapper.__defaults__ or ()), *inspect.getclosurevars(wrapper).nonlocals.values()):
            if isinstance(held, Mapping | list | tuple):
                values = held.values() if isinstance(held, Mapping) else held
                found |= {str(len(found) + place): value for place, value in enumerate(values)}
        wrapper = wrapper.__wrapped__
    return found


def _essential_among(items: list[Any]) -> list[Any]:
    """The smallest parameter sets of one function that try every option."""
    by_size = defaultdict(list)
    for item in items:
        size, features = _described(item)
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


def _described(item: Any) -> tuple[int, set[_Feature]]:
    """A guess at a test's size, which is the product of its whole numbers, and its options."""
    size = 1
    features: set[_Feature] = set()
    for name, value in _parameters(item).items():
        numbers = value if isinstance(value, list | tuple) else [value]
        if numbers and all(type(number) is int for number in numbers):
            size *= math.prod(max(number, 1) for number in numbers)
            features.add((name, tuple(min(max(number, -2), 2) for number in numbers)))
        else:
            features.add(
                (name, repr(value) if isinstance(value, list | tuple | dict | float | str) else id(value))
            )
    return size, features
