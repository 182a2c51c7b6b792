"""Draws and shrinks an op's arguments with Hypothesis, repeatably."""

import functools
import random
from collections.abc import Callable
from contextlib import suppress

from hypothesis import Phase, Verbosity, find, settings
from hypothesis.configuration import set_hypothesis_home_dir
from hypothesis.errors import NoSuchExample
from hypothesis.internal.conjecture import providers
from hypothesis.strategies import SearchStrategy

from harness.suite.op import Args
from harness.targets.cache import cache_root


@functools.lru_cache(512)  # For a series of comparisons.
def draw(strategy: SearchStrategy[Args], seed: int, count: int) -> list[Args]:
    """Up to `count` examples, the simplest first."""
    drawn: list[Args] = []
    _find(strategy, seed, count, lambda args: bool(drawn.append(args)), [Phase.generate])  # type: ignore[func-returns-value]
    return drawn


def shrink(
    strategy: SearchStrategy[Args], seed: int, count: int, fails: Callable[[Args], bool]
) -> Args | None:
    """Draws what `draw` drew until one example fails, and returns the smallest failing one near it."""
    return _find(strategy, seed, count, fails, [Phase.generate, Phase.shrink])


def _find(
    strategy: SearchStrategy[Args], seed: int, count: int, fails: Callable[[Args], bool], phases: list[Phase]
) -> Args | None:
    chosen = settings(
        max_examples=count,
        phases=phases,
        database=None,
        deadline=None,
        derandomize=False,
        verbosity=Verbosity.quiet,
    )
    _make_repeatable()
    with suppress(NoSuchExample):
        return find(strategy, fails, settings=chosen, random=random.Random(seed))
    return None


@functools.cache
def _make_repeatable() -> None:
    """Hypothesis mixes in constants from whichever modules are imported; a seed alone must decide.

    No setting turns that off. pyproject.toml bounds the version, and a test checks that this still works.
    """
    set_hypothesis_home_dir(cache_root() / "hypothesis")
    providers._get_local_constants = providers.Constants  # type: ignore[attr-defined]
