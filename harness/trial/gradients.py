"""The law of gradients: each agrees with finite differences of the release's own forward pass.

Gradients are flat float64 tensors here, as `differences.flat` makes them.
"""

import re
from collections.abc import Sequence

import torch

from harness.cases.tensors import Tensors, seed_for
from harness.judge.reference import Reference
from harness.judge.reference_source import ReferenceSource
from harness.trial.differences import Difference, ForwardPass, flat
from harness.worker.outcome import Outcome

_BACKWARD = re.compile(r"::.*(backward|bwd|vjp)", re.IGNORECASE)
"""Matches the `file::function` of a gradient that is written by hand."""
_STILL_OFF = 0.03
"""The relative error from which a gradient that is better than before is still not a fixed one."""
_PLAINLY_OFF = 0.25


class Disagreement:
    """Two releases' gradients of one input, and their forward passes."""

    def __init__(
        self,
        releases: Sequence[ReferenceSource],
        reference: Reference,
        path: str,
        claims: Sequence[torch.Tensor],
    ) -> None:
        self._claims = claims
        self._gap = claims[1] - claims[0]
        self._passes = [ForwardPass(release, reference, path) for release in releases]
        # The step goes along the gap, which is the direction that tells them apart best.
        is_testable = bool(self._gap.isfinite().all() and self._gap.any())
        self._steps = [each.along(self._gap / self._gap.abs().max()) for each in self._passes if is_testable]

    def errors(self) -> list[list[float]]:
        """For each step that can be trusted, each release's error as a share of the gap between them."""
        return self._shares([_trusted(steps) for steps in self._steps])

    def errors_at_any_step(self) -> list[list[float]]:
        return self._shares(self._steps)

    def _shares(self, steps: Sequence[Sequence[Difference]]) -> list[list[float]]:
        def share(step: Difference, claim: torch.Tensor) -> float:
            whole = abs(float(self._gap @ step.moved))
            return abs(step.error_of(claim)) / whole if whole else float("nan")

        return [list(map(share, pair, self._claims)) for pair in zip(*steps, strict=False)]

    def new_is_still_off(self, where: torch.Tensor) -> bool:
        """A large fix must not excuse a smaller mistake, be it in the same elements or in others."""
        if _is_off(self._steps[1], self._claims[1], _STILL_OFF):
            return True
        lesser = where & (self._gap.abs() < self._gap.abs().max() / 4)
        if not lesser.any():
            return False
        return _is_off(self._passes[1].along(self._gap.sign() * lesser), self._claims[1], _STILL_OFF)


def _trusted(steps: Sequence[Difference]) -> list[Difference]:
    return [step for step in steps if step.is_straight] or [step for step in steps[:2] if step.is_local]


def _is_off(steps: Sequence[Difference], claim: torch.Tensor, least: float) -> bool:
    """Only a wrong gradient has the same error at two lengths of step. Curvature and rounding do not."""
    straight = [step for step in steps if step.is_straight]
    # A function that is flat here, as a quantiser is, says nothing of the gradient that it should have.
    if len(straight) < 2 or not all(step.change and step.size_of(claim) for step in straight):
        return False
    longer, shorter = (step.error_of(claim) / step.size_of(claim) for step in straight[:2])
    return abs(shorter) > least and abs(longer - shorter) < abs(shorter) / 5


def was_deliberate(
    reference: Reference, outcomes: Sequence[Outcome], path: str, claims: Sequence[torch.Tensor]
) -> bool:
    """Whether the old release's gradient looks meant to differ from the derivative.

    Finite differences then decide nothing. Such a gradient is stopped, reversed, clipped, passed straight
    through a flat function, or all that an identity function is there for.
    """
    old, new = claims
    if outcomes[0].gradient_stops > outcomes[1].gradient_stops or not old.any():
        return True
    # Autograd's own gradient misses the derivative only where the code leaves the graph, as `.data` does.
    if not any(map(_BACKWARD.search, outcomes[0].ran)):
        return True
    if (float(old @ new) < 0 and _is_multiple(old, new)) or _is_clipped(old, new):
        return True
    if not new.any() and _is_passed_on(old, reference):
        return True
    given = reference.inputs[path]
    outputs = outcomes[0].forward.tensors
    return all(
        outputs[name].shape == given.shape and torch.equal(flat(outputs[name]), flat(given))
        for name in reference.upstream
    )


def _is_clipped(old: torch.Tensor, new: torch.Tensor) -> bool:
    """Whether the first is the second within bounds, which more than one element reaches."""
    low, high = float(old.min()), float(old.max())
    is_cut = (new < low) | (new > high)
    # Bounds that meet would turn anything into the first.
    return (
        low < high and int(is_cut.sum()) > 1 and torch.allclose(old, new.clamp(low, high), rtol=0.01, atol=0)
    )


def _is_passed_on(claim: torch.Tensor, reference: Reference) -> bool:
    upstream = map(flat, reference.upstream.values())
    return any(len(each) == len(claim) and _is_multiple(claim, each) for each in upstream)


def plainly_wrong(release: ReferenceSource, reference: Reference, gradients: Tensors) -> list[str]:
    """For a release alone. A gradient that is wrong on purpose, as a straight-through one is, passes."""
    wrong = []
    for path, gradient in gradients.items():
        claim = flat(gradient)
        if _is_passed_on(claim, reference) or not claim.any():
            continue
        generator = torch.Generator().manual_seed(seed_for(reference.case.seed, f"direction of {path}"))
        directions = [
            claim / claim.abs().max(),
            torch.randn(claim.shape, generator=generator, dtype=torch.float64),
        ]
        forward = ForwardPass(release, reference, path)
        if any(_is_off(forward.along(direction), claim, _PLAINLY_OFF) for direction in directions):
            wrong.append(path)
    return wrong


def _is_multiple(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Wherever the first is not zero, since such a gradient is often clipped."""
    ratios = (one / other)[one != 0]
    return len(ratios) > 1 and bool(ratios.std() < 0.01 * ratios.abs().mean())
