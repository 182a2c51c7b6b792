"""How a long command says what it is doing, and what it has found so far."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

_URGENT_SECONDS = 1.0
_LEAST_FOR_A_PACE = 5.0


def time_left(started: float, done: int, total: int) -> str:
    """As a clause, at the pace so far. Empty until that says something. `started` is by `time.monotonic`."""
    taken = time.monotonic() - started
    if taken < _LEAST_FOR_A_PACE or not total / 20 < done < total:
        return ""
    left = taken * (total - done) / done
    return (
        f", about {round(left / 60)} min left" if left > 90 else f", about {math.ceil(left / 10) * 10} s left"
    )


def _ignore(_: str) -> None:
    pass


@dataclass(frozen=True)
class Progress:
    show: Callable[[str], None] = _ignore
    """Takes the current step, as `stage: details`. Each replaces the one before."""
    found: Callable[[str], None] = _ignore
    """Takes news that stays on the screen."""

    def __call__(self, step: str) -> None:
        self.show(step)

    def within(self, whole: str) -> "Progress":
        """For one of several comparisons."""
        return Progress(
            lambda step: self.show(f"{whole}, {step}"), lambda news: self.found(f"{whole}: {news}")
        )

    def with_urgent(self) -> tuple["Progress", Callable[[str], None]]:
        """With a second way to show a step, for what the current one waits for. That hides it for a while."""
        hidden_until = 0.0

        def show(step: str) -> None:
            if time.monotonic() > hidden_until:
                self.show(step)

        def show_urgent(step: str) -> None:
            nonlocal hidden_until
            hidden_until = time.monotonic() + _URGENT_SECONDS
            self.show(step)

        return replace(self, show=show), show_urgent

    def without_news(self) -> "Progress":
        return Progress(self.show)

    def followed_by(self, stages: list[str]) -> "Progress":
        if not stages:
            return self
        return replace(self, show=lambda step: self.show(f"{step} (then {', '.join(stages)})"))
