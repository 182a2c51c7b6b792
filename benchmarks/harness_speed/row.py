"""One figure, and its goal."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Row:
    work: str
    figure: float
    most: float = math.inf
    least: float = 0.0
    details: str = ""

    @property
    def is_met(self) -> bool:
        return self.least <= self.figure <= self.most

    def __str__(self) -> str:
        goal = ""
        if self.least:
            goal = f"at least {self.least:g}"
        elif math.isfinite(self.most):
            goal = f"at most {self.most:g}"
        figure = f"{self.figure:.3g}" if self.is_met else f"**{self.figure:.3g}**"
        return f"| {self.work} | {figure} | {goal} | {self.details} |"
