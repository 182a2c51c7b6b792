"""Entries for what running a user's script on both releases showed."""

import dataclasses

from harness.model.finding import COMPILING, ENDING, Finding
from harness.model.report import Report
from harness.model.states import Status
from harness.report.digest.causes import hunks_of, shortened
from harness.report.digest.entry import Code, Entry, Line, Most, Tone, cause_lines, joined, place_of

_LABELS: dict[Status, tuple[str, Tone]] = {
    Status.REGRESSED: ("REGRESSED", "bad"),
    Status.CHANGED: ("CHANGED", "warning"),
    Status.FIXED: ("FIXED", "good"),
}
_WAIVED: tuple[str, Tone] = ("WAIVED", "warning")
_MOST_HUNKS = 3


def entries(report: Report, most: Most) -> list[Entry]:
    """In the order in which the script met them. None is cut, since a migration needs the whole list."""
    shown: set[object] = set()
    made = []
    for finding in report.findings:
        if finding.place and finding.status in _LABELS:
            made.append(_entry(report, finding, most, is_cause_new=tuple(finding.cause) not in shown))
            shown.add(tuple(finding.cause))
    return made


def _entry(report: Report, finding: Finding, most: Most, is_cause_new: bool) -> Entry:
    label, tone = _WAIVED if finding.waived else _LABELS[finding.status]
    is_of_a_call = finding.input_class != f"in {finding.op}"
    parts = [finding.op] if is_of_a_call else []
    if is_of_a_call and finding.aspect not in (ENDING, COMPILING, "forward"):
        parts.append(finding.aspect)
    if finding.step:
        parts.append(f"step {finding.step}")
    title = [Code(finding.place), f"  {', '.join(parts)}: " if parts else "  ", finding.summary]
    hunks = hunks_of(finding)
    lines: list[Line] = [f"This fails no gate: {finding.warning}."] if finding.warning else []
    lines += [finding.waived] if finding.waived else []
    lines += [["cause: ", *joined(map(place_of, hunks), most)]] if hunks else cause_lines([finding], most)
    if most is None:
        lines.append(["id: ", Code(finding.id)])
    else:
        hunks = [dataclasses.replace(hunk, diff=shortened(hunk.diff)) for hunk in hunks[:_MOST_HUNKS]]
    alike = (each for each in report.findings if each.op == finding.op and each.status is finding.status)
    script = next((each.reproducer for each in alike if each.reproducer), "")
    return Entry(label, tone, title, lines, [finding], script, hunks if is_cause_new else [])
