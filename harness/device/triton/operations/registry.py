"""A builder looks at an operation once, and returns the function that executes it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from harness.device.faults import Site
from harness.device.triton.ir import Operation

Function = Callable[..., Any]


@dataclass(frozen=True)
class BuildContext:
    combine: Callable[[int, Sequence[Any]], list[Any]] | None
    """Runs the operation's region on this many rows of arguments, followed by the values that it captures."""
    is_used: bool
    """Whether anything reads the operation's result."""


Builder = Callable[[Operation, BuildContext], Function]
BUILDERS: dict[str, Builder] = {}
NEEDS_LAUNCH: set[str] = set()
"""These operations' functions first get the launch and the group's programs."""


def builds(*names: str, needs_launch: bool = False) -> Callable[[Builder], Builder]:
    def register(builder: Builder) -> Builder:
        BUILDERS.update(dict.fromkeys(names, builder))
        if needs_launch:
            NEEDS_LAUNCH.update(names)
        return builder

    return register


def site_of(operation: Operation) -> Site | None:
    return operation.sites[0] if operation.sites else None
