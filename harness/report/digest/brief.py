"""What is no regression, in a line or two for each kind."""

from collections import defaultdict
from collections.abc import Sequence

from harness.model.finding import Cause, Finding
from harness.report import metrics
from harness.report.digest import speed
from harness.report.digest.entry import Entry, Line, Tone, joined, place_of
from harness.report.formatting import counted, listed
from harness.report.summary import is_time

_MOST_OPS = 2


def of_ops(
    label: str, tone: Tone, findings: Sequence[Finding], words: str = "", noun: str = "op"
) -> list[Entry]:
    ops = list(dict.fromkeys(finding.op for finding in findings))
    if not ops:
        return []
    title = f"{counted(len(ops), noun)}{words}: {listed(ops, _MOST_OPS)}"
    return [Entry(label, tone, title, findings=findings)]


def gains(findings: list[Finding], named: Sequence[Cause]) -> list[Entry]:
    """`named` are the causes that stand above, and are not given again."""
    leading: dict[str, Finding] = {}
    for finding in sorted(findings, key=speed.rank):
        leading.setdefault(finding.op, finding)
    above = {(cause.file, cause.symbol) for cause in named}
    groups: dict[tuple[str, tuple[Cause, ...]], list[Finding]] = defaultdict(list)
    for finding in leading.values():
        own = [cause for cause in finding.cause if cause.proven and (cause.file, cause.symbol) not in above]
        groups["FASTER" if is_time(finding) else "LESS WORK", tuple(own)].append(finding)

    made = []
    for (label, causes), group in groups.items():
        lines: list[Line] = [["cause: ", *joined(map(place_of, causes), 2)]] if causes else []
        by_metric = defaultdict(list)
        for finding in group:
            assert finding.measurement
            by_metric[metrics.metric(finding.measurement.metric).label].append(_gain(finding))
        title = "; ".join(f"{metric} of {listed(ops, 5)}" for metric, ops in by_metric.items())
        broken = [finding.op for finding in group if finding.warning]
        if broken:
            title += f", but the results of {listed(broken, _MOST_OPS)} regressed"
        ops = {finding.op for finding in group}
        made.append(
            Entry(label, "good", title, lines, [finding for finding in findings if finding.op in ops])
        )
    return made


def _gain(finding: Finding) -> str:
    assert finding.measurement
    name = finding.op if finding.aspect == "forward" else f"{finding.op} {finding.aspect}"
    ratio = finding.measurement.ratio
    return name if ratio is None else f"{name} ({metrics.percent(ratio)})"
