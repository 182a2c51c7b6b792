"""Whether an op can be expected to work at a drawn scale or offset at all."""

import dataclasses

import numpy as np
import torch

from harness.cases import values
from harness.cases.case import Case
from harness.cases.magnitudes import SQUARE_LIMIT, WIDE_LIMIT
from harness.cases.parts import holds_floats
from harness.cases.tensors import input_values
from harness.judge.arrays import Array, as_array, distances, largest
from harness.judge.reference_source import Oracle, ReferenceSource

_SAFE_MAGNITUDE = 48


def in_range(case: Case, source: ReferenceSource) -> bool:
    """The inputs and the result must be representable, and the source itself must survive the scale."""
    if case.input_class.values not in values.DRAWN:
        return True
    if not all(np.isfinite(as_array(tensor)).all() for tensor in input_values(case).values()):
        return False
    results = _results(case, source)
    if results is None:
        return True  # That it fails is an outcome like any other.
    if not _is_representable(case, source, results) or not _survives(case, source, results):
        return False
    if case.input_class.values != values.OFFSET or not SQUARE_LIMIT < abs(case.magnitude) < WIDE_LIMIT:
        return True
    # An offset is larger than its spread. An op that squares the spread lasts a little longer than one that
    # squares the offset, and is no more right for it.
    return in_range(dataclasses.replace(case, magnitude=WIDE_LIMIT * int(np.sign(case.magnitude))), source)


def _results(case: Case, source: ReferenceSource) -> dict[str, Array] | None:
    """An oracle runs in float32, as a kernel's arithmetic does. What it loses in less says nothing here."""
    inputs = input_values(case)
    if isinstance(source, Oracle):
        inputs = {
            path: t.float() if t.is_floating_point() and t.itemsize < 4 else t for path, t in inputs.items()
        }
    evaluation = source.evaluate(case, inputs, {})
    if evaluation is None:
        return None
    return {name: as_array(t) for name, t in evaluation.tensors["forward"].items() if holds_floats(t)}


def _is_representable(case: Case, source: ReferenceSource, results: dict[str, Array]) -> bool:
    # Partial sums can be larger than the result. float16's range is too short to leave them much room.
    limit = torch.finfo(getattr(torch, case.dtype)).max / (2 if case.dtype == "float16" else 16)
    outside = {name: ~(np.abs(result) <= limit) for name, result in results.items()}
    if not any(each.any() for each in outside.values()):
        return True
    # Some results hold infinities or NaN by design, as a mask does.
    ordinary = dataclasses.replace(case, input_class=case.input_class.without("values"), magnitude=0)
    usual = _results(ordinary, source) or {}
    return all(
        name in usual and np.array_equal(outside[name], ~(np.abs(usual[name]) <= limit)) for name in outside
    )


def _survives(case: Case, source: ReferenceSource, results: dict[str, Array]) -> bool:
    """Where squares leave float32's range, most ops go wrong in any implementation, and often finitely so.

    One that works there has levelled off or grows in proportion, so a safe scale predicts its result.
    """
    steps = abs(case.magnitude) - _SAFE_MAGNITUDE
    if abs(case.magnitude) <= SQUARE_LIMIT:
        return True
    safe = _results(
        dataclasses.replace(case, magnitude=_SAFE_MAGNITUDE * int(np.sign(case.magnitude))), source
    )
    if safe is None or not any(result.any() for result in results.values()):  # Zeros show no survival.
        return False
    growth = 2.0**-steps if case.input_class.values == values.SMALLER_SCALE else 2.0**steps
    return all(
        name in safe and (_agree(result, safe[name]) or _agree(result, growth * safe[name]))
        for name, result in results.items()
    )


def _agree(result: Array, predicted: Array) -> bool:
    if result.shape != predicted.shape:
        return False
    return bool((distances(result, predicted) <= 2.0**-12 * largest(predicted)).all())
