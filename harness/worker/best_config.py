"""Finds the autotune configurations that cost least, whatever order the release lists them in.

A GPU times them all and keeps the fastest, so a cost that some configuration avoids is not the op's.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from harness.worker.messages import KernelBuild
from harness.worker.work import Work

_MOST_BUILDS = 8
"""Each takes seconds. Those that are least likely to spill come first."""


@dataclass
class ConfigChoice:
    """Which configuration each autotuner is to run, by its place in an order of increasing tile size."""

    default: int = 0
    by_tuner: dict[Any, int] = field(default_factory=dict)
    separates_warps: bool = False
    """Whether configurations that differ only in warps and stages each have a place of their own."""
    choices: dict[Any, int] = field(default_factory=dict)
    """Filled in as the call runs: how many places each autotuner has."""


_selections: list[ConfigChoice] = []


def current() -> ConfigChoice | None:
    return _selections[-1] if _selections else None


@contextlib.contextmanager
def selecting(selection: ConfigChoice) -> Iterator[ConfigChoice]:
    _selections.append(selection)
    try:
        yield selection
    finally:
        _selections.pop()


def least_work(count: Callable[[], Work]) -> Work:
    """`count` makes the call. It is repeated until each autotuner has run each of its configurations."""
    tried: list[tuple[Work, ConfigChoice]] = []
    errors: list[Exception] = []
    choices: dict[Any, int] = {}

    def attempt(selection: ConfigChoice) -> None:
        try:
            with selecting(selection):
                tried.append((count(), selection))
        except Exception as error:  # A broken configuration is a finding of the numerics check.
            errors.append(error)
        choices.update(selection.choices)

    def best() -> tuple[Work, ConfigChoice]:
        return min(tried, key=lambda each: each[0].rank())

    # All autotuners move together at first. Mostly no count depends on them, and that is the end of it.
    place = 0
    while place < max(choices.values(), default=1):
        attempt(ConfigChoice(place))
        place += 1
    if not tried:
        raise errors[0]
    if len(choices) > 1 and any(work != tried[0][0] for work, _ in tried):
        for tuner, places in list(choices.items()):
            start = best()[1]
            for place in range(places):
                if place != start.default % places:
                    attempt(ConfigChoice(start.default, start.by_tuner | {tuner: place}))
    return best()[0]


def least_spills(build: Callable[[], dict[str, KernelBuild]]) -> dict[str, KernelBuild]:
    """`build` makes the call and compiles its kernels. It is repeated while an autotuned one spills."""

    def flaws(kernel: KernelBuild) -> tuple[bool, int]:
        return bool(kernel.problem), kernel.resources.get("spills", 0)

    best: dict[str, KernelBuild] = {}
    for place in range(_MOST_BUILDS):
        with selecting(ConfigChoice(place, separates_warps=True)) as selection:
            for name, kernel in build().items():
                best[name] = min(best.get(name, kernel), kernel, key=flaws)
        untried = [
            tuner.base_fn.__name__ for tuner, places in selection.choices.items() if places > place + 1
        ]
        if not any(name in best and any(flaws(best[name])) for name in untried):
            break
    return best
