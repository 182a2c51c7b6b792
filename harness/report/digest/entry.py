"""What a reader sees of findings that say the same thing."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from harness.model.finding import Cause, Finding

Tone = Literal["bad", "warning", "good", "plain"]
Most = int | None
"""How many items of a list to show; None shows all."""


class Code(str):
    """A case, a path or a command: what a reader may want to copy."""


Line = str | Sequence[str]
"""Words, or pieces of which some are `Code`."""


@dataclass(frozen=True)
class Entry:
    label: str
    tone: Tone
    title: Line
    lines: Sequence[Line] = ()
    findings: Sequence[Finding] = ()
    script: str = ""
    """A reproducer, by its path under the report's folder."""
    hunks: Sequence[Cause] = ()
    """To be shown with their diffs, above the lines."""


def pieces(line: Line) -> Sequence[str]:
    return [line] if isinstance(line, str) else line


def plain(line: Line) -> str:
    return "".join(pieces(line))


def cut(lines: Sequence[Line], most: Most) -> list[Line]:
    if most is None or len(lines) <= most:
        return list(lines)
    return [*lines[:most], f"and {len(lines) - most} more"]


def joined(items: Iterable[Line], most: Most) -> list[str]:
    """As one line, each item once."""
    unique = list({plain(item): item for item in items}.values())
    shown = unique if most is None or len(unique) <= most + 1 else unique[:most]
    line = [piece for item in shown for piece in ("; ", *pieces(item))][1:]
    if len(shown) < len(unique):
        line.append(f" and {len(unique) - len(shown)} more")
    return line


def place_of(cause: Cause) -> list[str]:
    return [Code(f"{cause.file}:{cause.line}" if cause.line else cause.file), f", {cause.symbol}"]


def cause_lines(findings: Sequence[Finding], most: Most) -> list[Line]:
    causes = [cause for finding in findings for cause in finding.cause]
    proven = [cause for cause in causes if cause.proven]
    if not causes:
        return []
    # A function is named once, at its first hunk.
    firsts = {(cause.file, cause.symbol): cause for cause in reversed(proven or causes)}
    places = joined(map(place_of, reversed(firsts.values())), most and 2)
    return [["cause: " if proven else "suspects (unproven): ", *places]]
