"""How a long command says what it is doing, and what it has found so far."""

from collections.abc import Callable
from dataclasses import dataclass, replace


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

    def without_news(self) -> "Progress":
        return Progress(self.show)

    def followed_by(self, stages: list[str]) -> "Progress":
        if not stages:
            return self
        return replace(self, show=lambda step: self.show(f"{step} (then {', '.join(stages)})"))
