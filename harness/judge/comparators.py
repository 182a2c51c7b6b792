"""Holds one output against what is expected of it, element by element."""

import dataclasses
import math
from collections.abc import Sequence
from typing import SupportsInt

import numpy as np
import torch

from harness.cases.tensors import TEXT, as_text
from harness.judge.arrays import Array, as_array, distances, largest
from harness.judge.judgement import Judgement, finite
from harness.judge.reference import Expected
from harness.model.finding import Element
from harness.model.states import State
from harness.suite.op import Comparator
from harness.worker.outcome import PassResult

_NEAR = 1 / 4
"""A result is near the truth within this share of the error that counts as far."""


def compare(name: str, actual: torch.Tensor | None, expected: Expected) -> Judgement:
    """Exact, rounded and quantised outputs differ only in the tolerance that each element gets."""
    if actual is None:
        return Judgement(State.WRONG, f"`{name}` is missing", name, math.inf)
    if expected.dtype == TEXT:
        wanted = as_text(torch.from_numpy(expected.truth))
        if as_text(actual) != wanted:
            return Judgement(
                State.WRONG, f"gives {as_text(actual)[:100]!r}, expected {wanted[:100]!r}", name, math.inf
            )
    values = as_array(actual)
    if actual.shape != expected.shape or values.shape != expected.truth.shape:
        message = f"`{name}` has shape {list(actual.shape)}, not {list(expected.shape)}"
        return Judgement(State.WRONG, message, name, math.inf)

    errors = errors_of(values, expected)
    if not errors.any():
        return Judgement(
            State.RIGHT,
            "",
            name,
            error=0.0,
            tolerance=_relative(largest(expected.allowed), expected),
            is_near=True,
        )
    judgement = _judged(name, values, errors, expected.allowed, expected)
    if judgement.state is State.WRONG:
        return judgement
    if (errors > expected.far).any():
        return dataclasses.replace(
            judgement, if_held_strictly=_judged(name, values, errors, expected.far, expected)
        )
    return dataclasses.replace(judgement, is_near=bool((errors <= _NEAR * expected.far).all()))


def errors_of(values: Array, expected: Expected) -> Array:
    errors = np.where(expected.specified, distances(values, expected.truth), 0)
    if expected.may_overflow:
        errors[np.isinf(values)] = 0
    return errors


@np.errstate(all="ignore")
def _judged(name: str, values: Array, errors: Array, allowed: Array, expected: Expected) -> Judgement:
    wrong = errors > allowed
    excesses = np.where(
        wrong | np.isfinite(errors), np.nan_to_num(errors / allowed, nan=0, posinf=math.inf), 0
    )
    # Of elements that must be exact, all are infinitely far out, and the largest error is the one to show.
    worst = np.argmax(np.where(excesses == excesses.max(), errors, -1))
    index = np.unravel_index(worst, errors.shape)
    error = _relative(float(errors.max()), expected)
    rounding = torch.finfo(expected.dtype).eps if expected.comparator is Comparator.ROUNDED else math.inf
    judgement = Judgement(
        State.RIGHT,
        output=name,
        excess=float(excesses[index]),
        roundings=error / rounding if math.isfinite(rounding) else 0.0,
        error=error,
        tolerance=_relative(float(allowed[index]), expected),
    )
    if not wrong.any():
        return judgement
    shown = [float(array[index]) for array in (values, expected.truth, allowed)]
    element = Element(_index_in_tensor(index, expected), *map(finite, shown))
    if math.isinf(float(errors[wrong].max())):
        message = (
            "finite where it must not be" if np.isfinite(values[wrong]).all() else "NaN or infinite values"
        )
    elif not (expected.dtype.is_floating_point or expected.dtype.is_complex) and values.size <= 8:
        message = f"gives {_as_list(values, expected)}, expected {_as_list(expected.truth, expected)}"
    elif errors[wrong].max() > allowed[expected.specified].max():
        message = f"relative error {error:.2g}"
    else:  # Beside the largest values, the error would look like rounding.
        message = f"{_beside_expected(shown[0], shown[1])}; {wrong.sum()} of {wrong.size} elements are wrong"
    return dataclasses.replace(
        judgement, state=State.WRONG, message=message, element=element, wrong_where=wrong
    )


def _index_in_tensor(index: Sequence[SupportsInt], expected: Expected) -> list[int]:
    """For a complex tensor it is an index into `torch.view_as_real` of it."""
    *rows, column = map(int, index)
    if expected.dtype.is_complex:
        return [*[*rows, column // 2][: len(expected.shape)], column % 2]
    return [*rows, column][: len(expected.shape)]


def _beside_expected(actual: float, wanted: float) -> str:
    """With three digits, or as many more as it takes to tell them apart."""
    digits = 3
    while digits < 17 and f"{actual:.{digits}g}" == f"{wanted:.{digits}g}":
        digits += 1
    return f"gives {actual:.{digits}g}, expected {wanted:.{digits}g}"


def _relative(error: float, expected: Expected) -> float:
    return error / (expected.scale or 1.0)


def _as_list(values: Array, expected: Expected) -> object:
    return torch.from_numpy(values).to(expected.dtype).reshape(expected.shape).tolist()


def beyond_rounding(first: PassResult, second: PassResult, expected: dict[str, Expected]) -> bool:
    """Whether two runs differ by more than a change in the order of additions explains."""
    if first.state != second.state:
        return True
    for name, wanted in expected.items():
        tensors = [run.tensors[name] for run in (first, second) if name in run.tensors]
        if len(tensors) < 2 or any(tensor.shape != wanted.shape for tensor in tensors):
            continue
        one, other = map(as_array, tensors)
        allowed = 2 * wanted.allowed
        if (errors_of(one, wanted) > wanted.allowed).any():
            # A wrong result may be far larger than the true one, and round accordingly.
            allowed = largest(allowed) * max(1.0, largest(one) / (wanted.scale or 1.0)) + allowed
        if (distances(one, other) > allowed)[wanted.specified].any():
            return True
    return False


def within_jitter(first: PassResult, second: PassResult, again: PassResult) -> bool:
    """Whether `second` is about as near to `first` as its exact repetition is.

    Jitter at the edge of a tolerance crosses it in some runs only, whereas poison is huge or NaN.
    """
    return first.state == second.state and _gap(first, second) < 100 * _gap(first, again)


def _gap(first: PassResult, second: PassResult) -> float:
    gap = 0.0
    for name, tensor in first.tensors.items():
        other = second.tensors.get(name)
        if other is None or other.shape != tensor.shape:
            return math.inf
        gap = max(gap, float(distances(as_array(tensor), as_array(other)).max(initial=0)))
    return gap
