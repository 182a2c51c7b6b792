"""Finds the arguments of a recorded call that seed its random numbers.

Such a call gives the same result each time, and is random all the same: another release may draw another
mask from the same seed. An integer counts as a seed if the results for its consecutive values look like
independent draws. Those of a position, an index, a count or a shift follow a trend, repeat, or fail.
"""

import dataclasses
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from harness.cases.case import CALL, Case, leaves
from harness.cases.tensors import Tensors
from harness.judge import distribution
from harness.judge.arrays import Array, as_array, distances
from harness.judge.reference import Reference
from harness.judge.reference_source import Evaluation, ReferenceSource
from harness.recording.model import DETAILS
from harness.suite.tensors import RecordedInts

_NAMED = re.compile(r"seed|rng|philox", re.IGNORECASE)
"""A name only settles what behaviour leaves open, as for a result so small that it seldom varies."""
_DRAWS = 2 * distribution.DRAWS
_FIRST_LOOK = 8
"""Most other integers give themselves away in this many calls."""
_ELEMENTS_TO_VARY = 256
"""If this many elements stay the same from one value to the next, the argument is taken to change nothing."""
_TREND = 0.88
_MOST_CORRELATION = 0.4
"""Between results that are up to `_LAGS` values apart. For independent draws that is 4.5 standard errors."""
_LAGS = 4
_LEAST_SEED_IN_A_TENSOR = 2**24
"""A tensor of many smaller integers is more likely to hold indices, which other values would send astray."""


@dataclasses.dataclass(frozen=True)
class Reseeded:
    """A source whose draws come from other values of the seeds at `paths`."""

    source: ReferenceSource
    paths: Sequence[str]

    def widened(self, dtype: torch.dtype) -> torch.dtype:
        return self.source.widened(dtype)

    def evaluate(
        self, case: Case, inputs: Tensors, upstream: Tensors | None, draw: int = 0
    ) -> Evaluation | None:
        if not self.paths:
            return self.source.evaluate(case, inputs, upstream, draw)
        inputs = {path: t + draw if path in self.paths else t for path, t in inputs.items()}
        case = dataclasses.replace(case, args=self._advanced(case.args, "", draw))
        return self.source.evaluate(case, inputs, upstream)

    def _advanced(self, value: Any, path: str, draw: int) -> Any:
        if isinstance(value, dict):
            return {key: self._advanced(item, f"{path}{key}.", draw) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(self._advanced(item, f"{path}{at}.", draw) for at, item in enumerate(value))
        return value + draw if type(value) is int and path[:-1] in self.paths else value


@dataclasses.dataclass(frozen=True)
class _Results:
    reference: Reference
    source: ReferenceSource
    evaluations: list[Evaluation] = dataclasses.field(default_factory=list)

    def at(self, draw: int) -> Array | None:
        """All outputs end to end. None if the call fails, or if an output has another shape or a new NaN."""
        reference = self.reference
        evaluation = self.source.evaluate(reference.case, reference.inputs, reference.upstream, draw)
        if evaluation is None:
            return None
        self.evaluations.append(evaluation)
        arrays = []
        for name, expected in reference.expected["forward"].items():
            tensor = evaluation.tensors["forward"].get(name)
            if tensor is None or tensor.shape != expected.shape:
                return None
            array = as_array(tensor)
            if np.isnan(array).any() and np.isfinite(expected.truth).all():
                return None
            arrays.append(np.nan_to_num(array, nan=1e100, posinf=1e100, neginf=-1e100).ravel())
        return np.concatenate(arrays) if arrays else None


def with_seeds(reference: Reference, release: ReferenceSource) -> Reference | None:
    """The reference as a random one, if any argument is a seed in the release whose results it holds."""
    tried = {path: _Results(reference, Reseeded(release, [path])) for path in _candidates(reference)}
    paths = tuple(path for path, results in tried.items() if _is_seed(results, path))
    if not paths:
        return None
    # The calls that showed a single seed are the draws that the comparator needs.
    draws = tried[paths[0]].evaluations[:_DRAWS] if len(paths) == 1 else []
    return dataclasses.replace(reference, is_random=True, seeds=paths, draws=tuple(draws))


def uses_each(paths: Sequence[str], reference: Reference, release: ReferenceSource) -> bool:
    """Whether each of several seeds still matters. Varied together, one would cover for another."""
    return len(paths) < 2 or all(
        _is_seed(_Results(reference, Reseeded(release, [path])), path) for path in paths
    )


def _candidates(reference: Reference) -> Iterator[str]:
    for path, value in leaves(reference.case.args) if CALL in reference.case.args else ():
        if type(value) is int and {CALL, DETAILS}.isdisjoint(path.split(".")):
            yield path
        elif isinstance(value, RecordedInts):
            tensor = reference.inputs[path]
            if tensor.dtype not in (torch.int32, torch.int64) or not tensor.numel():
                continue
            if tensor.numel() <= 2 or _NAMED.search(path) or int(tensor.max()) >= _LEAST_SEED_IN_A_TENSOR:
                yield path


def _is_seed(results: _Results, path: str) -> bool:
    is_named = bool(_NAMED.search(path))
    # Small steps come first, since a large value may be a loop's count or an address.
    near: list[Array] = []
    is_constant = True
    for draw in range(1, _DRAWS + 1):
        result = results.at(draw)
        if result is None:
            return False
        near.append(result)
        is_constant = is_constant and not distances(near[0], result).any()
        if is_constant and not is_named and (draw - 1) * len(result) >= _ELEMENTS_TO_VARY:
            return False
        if len(near) == _FIRST_LOOK and _correlation(np.stack(near), 1) > _TREND:
            return False
    if is_constant:
        return is_named
    draws = np.stack(near)
    if any(abs(_correlation(draws, lag)) > _MOST_CORRELATION for lag in range(1, _LAGS + 1)):
        return False
    changes = float(distances(draws[1:], draws[:-1]).any(axis=1).mean())
    if changes < 0.5:  # Equal results then prove nothing, and an `ignore_index` looks the same.
        return is_named
    if any(not distances(draws[lag:], draws[:-lag]).any() for lag in range(1, _DRAWS // 2)):
        return False
    return _varies_past_the_sizes(results, near, math.ceil(16 / changes))


def _varies_past_the_sizes(results: _Results, near: Sequence[Array], tries: int) -> bool:
    """An index into random data also gives independent results, but wraps around or stops at a size."""
    sizes = {size for tensor in results.reference.inputs.values() for size in (*tensor.shape, tensor.numel())}

    def differ(pairs: Iterator[tuple[Array | None, Array | None]]) -> bool:
        for one, other in pairs:
            if one is None or other is None:
                return False
            if distances(one, other).any():
                return True
        return False

    far = max(sizes, default=0) + _DRAWS
    return differ((results.at(far + step), results.at(far + step + 1)) for step in range(tries)) and all(
        differ((near[step], results.at(size + 1 + step)) for step in range(tries))
        for size in sizes
        if size >= _DRAWS // 2
    )


def _correlation(draws: Array, lag: int) -> float:
    """Of each element with itself `lag` draws later, averaged over the elements that vary."""
    varying = draws[:, (draws != draws[0]).any(axis=0)]
    if not varying.size:
        return 0.0
    steps = ((varying[lag:] - varying[:-lag]) ** 2).mean(axis=0)
    return 1 - float((steps / (2 * varying.var(axis=0, ddof=1))).mean())
