"""Entries for times and counts."""

from collections import defaultdict

from harness.model.finding import Finding
from harness.report import metrics
from harness.report.digest.entry import Entry, Line, Most, Tone, cause_lines
from harness.report.summary import is_time


def entries(labels: tuple[str, str], tone: Tone, findings: list[Finding], most: Most) -> list[Entry]:
    """One for each op. The first label is for a time, and the second for a count."""
    by_op: dict[str, list[Finding]] = defaultdict(list)
    for finding in sorted(findings, key=rank):
        by_op[finding.op].append(finding)
    made = []
    for op, group in by_op.items():
        first = group[0]
        lines: list[Line] = []
        if most is None:
            title = op
            lines += [f"{each.aspect}, {each.input_class}: {each.summary}" for each in group]
        else:
            title = _title(first)
            if first.measurement and tone == "bad" and is_time(first):
                lines.append(metrics.certainty(first.measurement))
        label = labels[1] if first.measurement and not is_time(first) else labels[0]
        lines += cause_lines(group, most)
        made.append(Entry(label, "warning" if first.warning else tone, title + _caveat(first), lines, group))
    return made


def _title(finding: Finding) -> str:
    said = metrics.change(finding.measurement) if finding.measurement else finding.summary
    if finding.aspect == "forward":
        return f"{finding.op}: {said}"
    return f"{finding.op}, {finding.aspect}: {said}"


def _caveat(finding: Finding) -> str:
    if finding.warning:
        return f", but {finding.warning}"
    if finding.waived:
        return f": {finding.waived}"
    return ""


def rank(finding: Finding) -> tuple[int, bool, float]:
    """The most telling measurement first: by metric, then the forward pass, then the largest workload."""
    measured = finding.measurement
    order = list(metrics.METRICS)
    if measured is None or measured.metric not in order:
        return -1, False, 0.0
    return order.index(measured.metric), finding.aspect != "forward", -measured.old
