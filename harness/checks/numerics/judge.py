"""Whether one release's result is right."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from harness.cases.case import encode
from harness.cases.tensors import TEXT, Tensors, as_text
from harness.checks.numerics.reference import Expected
from harness.report.model import Evidence, Step
from harness.suite.op import Args
from harness.worker.outcome import Pass

_MAP_CELLS = 32


@dataclass(frozen=True)
class Judgement:
    state: str
    """`right` or `wrong` if the release returned, and otherwise how it did not."""
    message: str = ""
    output: str = ""
    excess: float = 0.0
    """The error over the tolerance: wrong above 1."""
    roundings: float = 0.0
    """The largest error of any output, in roundings of that output."""
    error: float | None = None
    tolerance: float | None = None
    wrong_where: torch.Tensor | None = None
    steps: Sequence["Judgement"] = ()
    defaults: Args = field(default_factory=dict)

    def evidence(self) -> Evidence:
        return Evidence(
            self.state,
            self.message,
            self.output,
            _finite(self.error),
            _finite(self.tolerance),
            _coarse(self.wrong_where),
            [Step(step.state, _finite(step.error), _finite(step.tolerance)) for step in self.steps],
            encode(self.defaults),
        )


def _finite(number: float | None) -> float | None:
    return number if number is not None and math.isfinite(number) else None


def distances(actual: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
    """Element by element; 0 where both are the same infinity or both NaN, infinite where only one is."""
    actual, wanted = actual.double(), wanted.double()
    alike = (actual == wanted) | (actual.isnan() & wanted.isnan())
    return (actual - wanted).abs().nan_to_num(math.inf, math.inf).masked_fill(alike, 0)


def judge_outputs(half: Pass, expected: dict[str, Expected]) -> list[Judgement]:
    if half.state != "returned":
        return [Judgement(half.state, half.message)]
    each = [_judge_output(name, half.tensors.get(name), wanted) for name, wanted in expected.items()]
    return each or [Judgement("right")]


def worst(each: list[Judgement]) -> Judgement:
    """The first that is wrong, or else the least accurate."""
    wrong = (judgement for judgement in each if judgement.state == "wrong")
    return next(wrong, None) or max(each, key=lambda judgement: judgement.roundings)


def _judge_output(name: str, actual: torch.Tensor | None, wanted: Expected) -> Judgement:
    if actual is None:
        return Judgement("wrong", f"`{name}` is missing", name, math.inf)
    if wanted.dtype == TEXT and not same_values({name: actual}, {name: wanted.truth}):
        said = f"{as_text(actual)[:100]!r} instead of {as_text(wanted.truth)[:100]!r}"
        return Judgement("wrong", said, name, math.inf)
    if actual.shape != wanted.truth.shape:
        shapes = f"`{name}` has shape {list(actual.shape)}, not {list(wanted.truth.shape)}"
        return Judgement("wrong", shapes, name, math.inf)
    off = distances(actual, wanted.truth).masked_fill(~wanted.specified, 0)
    error, scale = float(off.max()) if off.numel() else 0.0, wanted.scale or 1.0
    roundings = error / wanted.rounding if wanted.rounding else 0.0
    measured = (roundings, error / scale, wanted.tolerance / scale)
    if error <= wanted.tolerance:
        return Judgement(
            "right", "", name, error / wanted.tolerance if 0 < error < math.inf else 0.0, *measured
        )
    message = f"relative error {error / scale:.2g}"
    if math.isinf(error):
        message = (
            "NaN or infinite values" if not bool(actual.isfinite().all()) else "finite where it must not be"
        )
    elif not wanted.dtype.is_floating_point and 0 < actual.numel() <= 8:
        message = f"{actual.tolist()} instead of {wanted.truth.to(wanted.dtype).tolist()}"
    excess = error / wanted.tolerance if wanted.tolerance else math.inf
    return Judgement("wrong", message, name, excess, *measured, off > wanted.tolerance)


def same_values(first: Tensors, second: Tensors) -> bool:
    return first.keys() == second.keys() and all(
        t.shape == second[name].shape and not bool(distances(t, second[name]).any())
        for name, t in first.items()
    )


def beyond_rounding(first: Pass, second: Pass, expected: dict[str, Expected]) -> bool:
    """Whether two runs differ by more than a change in the order of additions explains."""
    if first.state != second.state:
        return True
    for name, wanted in expected.items():
        one, other = first.tensors.get(name), second.tensors.get(name)
        if one is not None and other is not None and one.shape == other.shape == wanted.truth.shape:
            # A wrong result may be far larger than the true one, and round accordingly.
            size = one.double().nan_to_num(0, 0, 0).abs().max() if one.numel() else 0.0
            allowed = 2 * wanted.tolerance * max(1.0, float(size) / (wanted.scale or 1.0))
            if bool((distances(one, other)[wanted.specified] > allowed).any()):
                return True
    return False


def within_jitter(first: Pass, second: Pass, again: Pass) -> bool:
    """Whether `second` is about as near to `first` as its exact repetition is.

    Jitter at the edge of a tolerance crosses it in some runs only, whereas poison is huge or NaN.
    """

    def apart(other: Pass) -> float:
        pairs = [
            (tensor, other.tensors.get(name)) for name, tensor in first.tensors.items() if tensor.numel()
        ]
        gaps = [
            math.inf if b is None or a.shape != b.shape else float(distances(a, b).max()) for a, b in pairs
        ]
        return max(gaps, default=0.0)

    return first.state == second.state and apart(second) < 100 * apart(again)


def _coarse(wrong: torch.Tensor | None) -> list[list[float]]:
    if wrong is None:
        return []
    rows = wrong.reshape(1, -1, wrong.shape[-1] if wrong.dim() else 1).float()
    cells = torch.nn.functional.adaptive_avg_pool2d(
        rows, (min(rows.shape[1], _MAP_CELLS), min(rows.shape[2], _MAP_CELLS))
    )
    return [[math.ceil(share * 100) / 100 for share in row] for row in cells[0].tolist()]
