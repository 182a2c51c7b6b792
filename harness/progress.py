"""How a long command says what it is doing, and what it has found so far."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace

_URGENT_SECONDS = 1.0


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
