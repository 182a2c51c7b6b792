"""The sizes, targets and options that the losses share."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from hypothesis import strategies as st

from harness import Args, Data, Floats, Ints
from harness.strategies import sizes

from ..norms.inputs import Cases

IGNORED = -100
REDUCTIONS = ("mean", "sum", "none")
ROWS = st.sampled_from([3, 4, 7, 16])
CLASSES = st.sampled_from([5, 24, 32, 129]) | sizes(130, least=5)
ENTRY = st.sampled_from([{}, {"functional": True}])
"""Whether a package is called through its module or through its function."""


def few(build: Callable[[int, int], Args], reductions: Sequence[str] = ()) -> Cases:
    """Three cases, for a class that is about an option: each has its own size, reduction and entry.

    Their widths fit one tile, so an option costs few compilations. The ordinary class draws the others.
    """
    cases = [build(3, 24), {**build(7, 19), "functional": True}, build(4, 32)]
    for case, reduction in zip(cases, itertools.cycle(reductions), strict=False):
        case["reduction"] = reduction
    return st.sampled_from(cases)


def targets(rows: int, classes: int, ignore_index: int | None = IGNORED, least: int = 0) -> Data:
    """The last class first, and every third row from the second on is ignored."""
    values = [least + (-1 - 3 * row) % (classes - least) for row in range(rows)]
    if ignore_index is not None:
        values[1::3] = [ignore_index] * len(values[1::3])
    return Data(values, shape=(rows,))


def random_targets(rows: int, classes: int) -> Ints:
    """These can be strided and resized. Resizing cannot follow a list, so small cases ignore no row."""
    if classes < 24:
        return Ints((rows,), classes)
    spread = [0, 1, classes // 3, classes // 2, classes - 2, classes - 1]
    return Ints((rows,), [*spread, IGNORED, IGNORED])


def class_weights(classes: int) -> Floats:
    return Floats((classes,), grad=False, mean=1, std=0.4, positive=True, extremes=False)


def together(*parts: Cases) -> Cases:
    """The arguments of all parts. A later part's replace an earlier one's."""
    return st.tuples(*parts).map(lambda drawn: {name: each[name] for each in drawn for name in each})


def one_of(name: str, values: Sequence[Any]) -> Cases:
    return st.sampled_from([{name: value} for value in values])


def given(cases: Cases, **options: Any) -> Cases:
    return cases.map(lambda args: {**args, **options})


def derived(cases: Cases, name: str, make: Callable[[Args], Any]) -> Cases:
    """With one more argument, which depends on the others."""
    return cases.map(lambda args: {**args, name: make(args)})


def altered(cases: Cases, names: Sequence[str], **changes: Any) -> Cases:
    """With these fields changed in each of the named tensors that a case has."""
    return cases.map(
        lambda args: {
            name: replace(each, **changes) if name in names else each for name, each in args.items()
        }
    )
