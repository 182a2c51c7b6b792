"""Regressions by the change that caused them."""

import dataclasses
import textwrap
from collections.abc import Mapping, Sequence

from harness.model.finding import Cause, Finding
from harness.model.states import Kind
from harness.report.digest import results, speed
from harness.report.digest.entry import Entry, Line, Most, joined, pieces, place_of
from harness.report.formatting import listed

_MOST_HUNKS = 3
_MOST_LINES = 12
_MOST_LINES_OF_A_SIGN = 4


def hunks_of(finding: Finding) -> list[Cause]:
    return [cause for cause in finding.cause if cause.proven and cause.diff]


def hunks_of_all(findings: Sequence[Finding]) -> list[Cause]:
    return list(dict.fromkeys(hunk for finding in findings for hunk in hunks_of(finding)))


def by_cause(findings: Sequence[Finding]) -> list[list[Finding]]:
    """Findings that share a hunk are one group, directly or through others. Those with none are left out."""
    groups: list[tuple[set[Cause], list[int]]] = []
    for index, finding in enumerate(findings):
        hunks = set(hunks_of(finding))
        members = [index]
        for other in [group for group in groups if group[0] & hunks]:
            groups.remove(other)
            hunks |= other[0]
            members += other[1]
        if hunks:
            groups.append((hunks, members))
    return [[findings[index] for index in members] for members in sorted(sorted(each) for _, each in groups)]


def entries(group: list[Finding], most: Most, places_of_calls: Mapping[str, str]) -> list[Entry]:
    """The cause with all that it broke; without `most`, followed by an entry for each of those."""
    hunks = hunks_of_all(group)
    bare = [dataclasses.replace(finding, cause=[]) for finding in group]
    wrong = [finding for finding in bare if finding.kind is not Kind.PERFORMANCE]
    slower = [finding for finding in bare if finding.kind is Kind.PERFORMANCE]
    parts = [
        *results.entries("REGRESSED", "bad", wrong, most, True, places_of_calls),
        *speed.entries(("SLOWER", "MORE WORK"), "bad", slower, most),
    ]
    title = joined(map(place_of, hunks), most and _MOST_HUNKS - 1)
    if most is None:
        return [Entry("CAUSE", "bad", title, hunks=hunks), *parts]

    lines: list[Line] = []
    for part in parts[:most]:
        outcome = [": ", *pieces(part.lines[0])] if part.lines else []
        lines.append([*pieces(part.title), *outcome])
    rest = [finding.op for part in parts[most:] for finding in part.findings]
    if rest:
        lines.append(f"and more in {listed(rest)}")
    lines += parts[0].lines[1:]
    shown = [dataclasses.replace(hunk, diff=shortened(hunk.diff)) for hunk in hunks[:_MOST_HUNKS]]
    while len(shown) > 1 and sum(len(hunk.diff.splitlines()) for hunk in shown) > _MOST_LINES:
        shown.pop()
    script = next((part.script for part in parts if part.script), "")
    return [Entry(parts[0].label, "bad", title, lines, group, script, shown)]


def shortened(diff: str) -> str:
    """The first lines of each side, without the indentation that they share."""
    lines = [line for line in diff.split("\n") if line[:1] in ("-", "+") and line[1:].strip()]
    kept = []
    for sign in "-+":
        own = [line for line in lines if line[0] == sign]
        is_long = len(own) > _MOST_LINES_OF_A_SIGN
        kept += [*own[: _MOST_LINES_OF_A_SIGN - 1], sign] if is_long else own
    code = textwrap.dedent("\n".join(line[1:] for line in kept)).split("\n")
    return "\n".join(f"{line[0]} {text or '...'}" for line, text in zip(kept, code, strict=False))
