"""What a reader sees of findings that say the same thing."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from harness.report.formatting import listed
from harness.report.model import Cause, Finding

Tone = Literal["bad", "warning", "good", "plain"]
Most = int | None
"""How many items of a list to show; None shows all."""


@dataclass(frozen=True)
class Entry:
    label: str
    tone: Tone
    title: str
    lines: list[str] = field(default_factory=list)
    findings: Sequence[Finding] = ()
    script: str = ""
    """A reproducer, by its path under the report's folder."""


def cut(lines: list[str], most: Most) -> list[str]:
    if most is None or len(lines) <= most:
        return lines
    return [*lines[:most], f"and {len(lines) - most} more"]


def cause_lines(findings: Sequence[Finding], most: Most) -> list[str]:
    causes: list[Cause] = [cause for finding in findings for cause in finding.cause]
    if not causes:
        return []
    proven = [cause for cause in causes if cause.proven]
    places = listed((f"{cause.file}, {cause.symbol}" for cause in proven or causes), most and 2, "; ")
    if proven:
        return [f"cause: {places}"]
    return [f"suspects (unproven): {places}"]
