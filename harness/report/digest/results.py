"""Entries for wrong values and memory faults."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping

from harness.model.finding import PLAIN_ERROR, Evidence, Finding
from harness.model.states import Kind, State, Status
from harness.report.digest.entry import Code, Entry, Line, Most, Tone, cause_lines
from harness.report.formatting import listed, where

_LONGEST_CASE = 130


def entries(
    label: str,
    tone: Tone,
    findings: list[Finding],
    most: Most,
    in_detail: bool = False,
    places_of_calls: Mapping[str, str] | None = None,
) -> list[Entry]:
    made = []
    for group in sorted(_grouped(findings, most), key=lambda group: group[0].kind is Kind.MEMORY):
        first = _leading(group)
        when = where([finding.input_class for finding in group if finding.op == first.op], most)
        title = f"{listed((finding.op for finding in group), most and 8)}: {first.aspect}"
        if when:
            title += f", {when}"
        lines = _what_happened(first, group, most, in_detail) + cause_lines(group, most)
        if places_of_calls and first.op in places_of_calls:
            lines.append(["called at: ", Code(places_of_calls[first.op])])
        if most is None:
            lines += [["id: ", Code(finding.id)] for finding in group]
        made.append(Entry(label, tone, title, lines, group, first.reproducer if in_detail else ""))
    return made


def _grouped(findings: list[Finding], most: Most) -> list[list[Finding]]:
    """First an op's findings that go wrong in one way, and then the ops that do so in the same classes."""
    by_op: dict[tuple[object, ...], list[Finding]] = defaultdict(list)
    places = {(finding.op, finding.aspect, finding.input_class) for finding in findings}
    for each in findings:
        proven = frozenset((cause.file, cause.symbol) for cause in each.cause if cause.proven)
        by_op[each.op, each.kind, each.aspect, _manner(each), proven, _only_in_form(each, places)].append(
            each
        )
    alike: dict[tuple[object, ...], list[Finding]] = defaultdict(list)
    for (op, *rest), group in by_op.items():
        classes = where([finding.input_class for finding in group], most)
        apart = op if most is None else ""
        alike[(*rest, classes, _raised(_leading(group)), group[0].waived, apart)] += group
    return list(alike.values())


def _what_happened(first: Finding, group: list[Finding], most: Most, in_detail: bool) -> list[Line]:
    lines: list[Line] = [first.summary]
    if first.input_class != "ordinary" and any(finding.input_class == "ordinary" for finding in group):
        lines = [f"at worst, with {first.input_class}: {first.summary}"]
    if first.waived:
        lines.append(first.waived)
    has_steps = bool(first.new and first.new.steps)
    if (in_detail or has_steps) and first.case_text:
        case = first.case_text
        if most and len(case) >= _LONGEST_CASE:
            case = case[: _LONGEST_CASE - 3] + "..."
        lines.append(["smallest case: ", Code(f"{first.op}({case})")])
    return lines


def _culprit(finding: Finding) -> Evidence | None:
    return finding.old if finding.status is Status.FIXED else finding.new


def _manner(finding: Finding) -> str:
    """How it goes wrong: which memory fault, which type of error, or wrong values against a crash."""
    side = _culprit(finding)
    if side is None:
        return ""
    if finding.warning and side.error is None:
        return finding.summary  # Another default or another answer, each of which is news of its own.
    if finding.kind is Kind.MEMORY:
        return side.fault or ""
    if side.state is State.RAISED:
        return side.exception
    return side.state


def _raised(finding: Finding) -> str:
    """The error's message without its numbers. An entry shows one message, so its ops must share it."""
    side = _culprit(finding)
    if side is None or side.state is not State.RAISED:
        return ""
    return re.sub(r"\d+", "", side.message)


def _only_in_form(finding: Finding, places: set[tuple[str, str, str]]) -> bool:
    """A fault that only another code path has is not the fault of the usual path."""
    factors = (finding.case or {}).get("input_class")
    usual = finding.input_class.rpartition(", ")[0] or "ordinary"
    in_form = isinstance(factors, dict) and "form" in factors
    return in_form and not {(finding.op, finding.aspect, name) for name in (usual, "ordinary")} & places


def _error(finding: Finding) -> float:
    side = _culprit(finding)
    if side is None or side.error is None:
        return math.inf
    return side.error


def _leading(group: list[Finding]) -> Finding:
    """The finding with the worst evidence. Of several that show the fault as plainly, the most ordinary."""
    worst = max(map(_error, group))
    plain_enough = min(worst, worst / 4, PLAIN_ERROR)
    candidates = [finding for finding in group if _error(finding) >= plain_enough]
    return min(candidates, key=lambda finding: finding.input_class != "ordinary")
