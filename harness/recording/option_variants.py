"""A recorded call with one of its options set otherwise."""

import copy
import inspect
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from harness.cases import option_values, samples
from harness.cases.case import CALL, specs
from harness.recording import sizes
from harness.recording.model import CONSTRUCTOR, DETAILS, Option, Sizes, with_invocation
from harness.suite.op import Args
from harness.suite.tensors import RecordedInts

_MARKERS = range(-(2**31), -8)
"""Integers like the -100 of a label that is to be ignored. One nearer to 0 is more likely a dimension."""


def left_out(function: Callable[..., Any], given: Collection[str]) -> dict[str, Option]:
    """The defaults that a call leaves in effect, as far as they can be varied."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return {}
    by_keyword = (
        each for each in parameters if each.kind is not each.POSITIONAL_ONLY and each.name not in given
    )
    return {each.name: each.default for each in by_keyword if _can_be_varied(each)}


def _can_be_varied(parameter: inspect.Parameter) -> bool:
    default = parameter.default
    if default is None:
        annotation = str(parameter.annotation).removeprefix("typing.")
        return annotation in ("float | None", "Optional[float]", "float", str(float))
    return (type(default) is int and abs(default) < 2**63) or option_values.can_be_varied(
        parameter.name, default
    )


def varied(args: Args, words: Sequence[str]) -> Iterator[tuple[str, Args]]:
    """Each with the option's name: those that it passes, and those that it leaves at their defaults."""
    return (
        _with_each(args, lambda name, value: _others(name, value, args, words)) if CALL in args else iter(())
    )


def invalid(args: Args) -> Iterator[tuple[str, Args]]:
    return _with_each(args, option_values.invalid_values) if CALL in args else iter(())


def with_compared_numbers(
    args: Args, limits_of: Callable[[int | float], Sequence[int | float]]
) -> Iterator[Args]:
    """Each number among its options at, and on both sides of, the limits that it is compared with."""

    def others(_: str, value: object) -> list[Option]:
        if type(value) is float:
            return [
                float(limit) * factor
                for limit in limits_of(value)
                if limit
                for factor in (1, 15 / 16, 17 / 16)
            ]
        if type(value) is int and value not in sizes.movable(args):
            return [
                int(limit) + step
                for limit in limits_of(value)
                for step in (0, -1, 1)
                if int(limit) + step != value
            ]
        return []

    return (changed for _, changed in _with_each(args, others))


def _with_each(args: Args, others: Callable[[str, object], Sequence[Option]]) -> Iterator[tuple[str, Args]]:
    made = args.get("self")
    has_constructor = isinstance(made, dict) and CONSTRUCTOR in made
    settings = []
    for in_constructor in (False, True) if has_constructor else (False,):
        given = args["self"][CONSTRUCTOR] if in_constructor else args
        details = args["self"][DETAILS] if in_constructor else args.get(CALL, {})
        # Only the signature tells a number that is None from a tensor that is.
        passed = {name: value for name, value in given.items() if value is not None}
        for name, value in (details.get("defaults", {}) | passed).items():
            settings += [(in_constructor, name, other) for other in others(name, value)]
    # Named modes come last, since most words are none of theirs.
    for in_constructor, name, other in sorted(settings, key=lambda each: isinstance(each[2], str)):
        changed = copy.deepcopy(args)
        (changed["self"][CONSTRUCTOR] if in_constructor else changed)[name] = other
        yield name, with_invocation(changed, sizes=Sizes.GUESSED) if CALL in args else changed


def _others(name: str, value: object, args: Args, words: Sequence[str]) -> Sequence[Option]:
    if value is None:
        return [0.5]
    if type(value) is int and value in _MARKERS:
        labels = (spec for spec in specs(args).values() if isinstance(spec, RecordedInts))
        return [int(first) for spec in labels for first in samples.values_of(spec.sample).flatten()[:1]][:1]
    return option_values.other_values(name, value, words)
