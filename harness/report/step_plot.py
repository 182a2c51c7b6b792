"""Plots of an error at each step, of a stateful op or of a script, as coordinates in a box of 240 by 130."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from harness.model.finding import Finding, Step
from harness.model.report import ScriptRun
from harness.model.states import State

SCRIPT_LINES = {"new": "between the releases", "old": "the noise floor", "tolerance": "the limit"}
_LEAST = -12
_MOST = 2
"""Powers of ten. An exact result is drawn at the bottom, and one that is not finite at the top."""


@dataclass(frozen=True)
class StepPlot:
    lines: dict[str, list[tuple[float, float]]]
    ticks: list[tuple[float, str]]
    steps: list[tuple[float, int]]


def of(findings: Sequence[Finding]) -> StepPlot | None:
    """The longest program among these that goes wrong."""
    wrong = [f for f in findings if any(s and s.state is State.WRONG and s.steps for s in (f.old, f.new))]
    if not wrong:
        return None
    finding = max(wrong, key=lambda f: max(len(side.steps) for side in (f.old, f.new) if side))
    sides = {name: s.steps for name, s in (("old", finding.old), ("new", finding.new)) if s and s.steps}
    longest = max(sides.values(), key=len)
    values = {name: [_error(step) for step in steps] for name, steps in sides.items()}
    values["tolerance"] = [step.tolerance or 0.0 for step in longest]
    return _plotted(values, range(1, len(longest) + 1))


def of_script(run: ScriptRun) -> StepPlot | None:
    """None where the releases gave the same bits throughout."""
    points = run.differences
    if len(points) < 2 or not any(point.difference for point in points):
        return None
    values = {
        "new": [point.difference for point in points],
        "old": [point.noise for point in points],
        "tolerance": [point.allowed for point in points],
    }
    return _plotted(values, [point.step for point in points])


def _plotted(values: dict[str, list[float]], steps: Sequence[int]) -> StepPlot:
    xs = [round(36 + 200 * (index + 0.5) / len(steps), 1) for index in range(len(steps))]
    return StepPlot(
        {name: list(zip(xs, map(_height, each), strict=False)) for name, each in values.items()},
        [(_height(10.0**power), f"1e{power}" if power else "1") for power in range(_LEAST, _MOST, 3)],
        list(zip(xs, steps, strict=True))[:: -(-len(xs) // (12 if steps[-1] < 100 else 8))],
    )


def _error(step: Step) -> float:
    if step.error is not None:
        return step.error
    return math.inf if step.state is State.WRONG else 0.0


def _height(error: float) -> float:
    power = min(math.log10(max(error, 10.0**_LEAST)), _MOST)
    return round(114 - 108 * (power - _LEAST) / (_MOST - _LEAST), 1)
