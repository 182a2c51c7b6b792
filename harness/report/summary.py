"""A report in one sentence, and the line that says how it was made."""

from collections.abc import Sequence

from harness.report import metrics, safety
from harness.report.formatting import counted, listed
from harness.report.model import TEST, Finding, Kind, Report, Status, Verdict, finding_id


def subject(report: Report) -> str:
    sides = [side for side in (report.old, report.new) if side]
    names = [
        side.label if side.package in (report.package, side.label) else f"{side.package} {side.label}"
        for side in sides
    ]
    text = " -> ".join(names) if names[0] == report.package else f"{report.package} {' -> '.join(names)}"
    return f"{text} on {report.run.device_name}" if report.run.device_name else text


def is_alone(report: Report) -> bool:
    return report.old is None or bool(report.old.broken)


def is_time(finding: Finding) -> bool:
    return finding.measurement is not None and metrics.metric(finding.measurement.metric).unit == "seconds"


def answer(report: Report) -> str:
    if report.new.broken:
        return "it does not build or import"
    text = _in_all(report)
    if report.program:
        text = f"{safety.answer(report, report.program, is_alone(report))}. In all: {text}"
    if report.changed_lines:
        ran = report.changed_lines - sum(len(each.lines) for each in report.unchecked)
        text += f". {ran} of {counted(report.changed_lines, 'changed line')} ran."
    return text


def _in_all(report: Report) -> str:
    def ops(kinds: Sequence[str], status: str, timed: bool | None = None) -> set[str]:
        return {
            f.op
            for f in report.findings
            if f.kind in kinds
            and f.status == status
            and not f.waived
            and timed in (None, is_time(f))
            and f.aspect != TEST
        }

    results, speed = (Kind.NUMERICS, Kind.MEMORY), (Kind.PERFORMANCE,)
    slower, faster = ops(speed, Status.REGRESSED, True), ops(speed, Status.IMPROVED, True)
    parts = [
        (
            ops(results, Status.REGRESSED),
            *(("is wrong", "are wrong") if is_alone(report) else ("regressed", "regressed")),
        ),
        (slower, "got slower", "got slower"),
        (ops(speed, Status.REGRESSED) - slower, "does more work", "do more work"),
        (ops(results, Status.FIXED), "was fixed", "were fixed"),
        (ops(results, Status.PRE_EXISTING), "has old bugs", "have old bugs"),
        (faster, "got faster", "got faster"),
        (ops(speed, Status.IMPROVED) - faster, "does less work", "do less work"),
    ]
    said = [
        f"{counted(len(names), 'op')} {one if len(names) == 1 else many}"
        for names, one, many in parts
        if names
    ]
    breaks = ops((Kind.API,), Status.REGRESSED)
    if breaks:
        said.insert(bool(parts[0][0]), counted(len(breaks), "API break"))
    failing = sum(f.aspect == TEST and f.status is Status.REGRESSED and not f.waived for f in report.findings)
    if failing:
        said.insert(
            bool(parts[0][0]),
            f"{counted(failing, 'test')} {'failed' if is_alone(report) else 'stopped passing'}",
        )
    if waived := sum(bool(f.waived) for f in report.findings):
        said.append(f"{counted(waived, 'regression')} waived")
    if report.verdict is Verdict.INCOMPLETE:
        checked = any(f.cases or f.measurement for f in report.findings)
        said.insert(0, "incomplete" if checked else "nothing could be checked")
    elif report.unfinished:
        said.append("and the run is incomplete")
    elif report.verdict is Verdict.CLEAN:
        unchecked = report.run.checks and not any(f.kind is not Kind.API for f in report.findings)
        said.insert(
            0,
            "nothing is wrong"
            if is_alone(report)
            else "no API break; no op was run"
            if unchecked
            else "no regression",
        )
    return ", ".join(said)


def headline(report: Report) -> str:
    return f"{subject(report)}: {answer(report)}"


def runner(report: Report) -> str:
    """What runs a reproducer on the machine that made the report."""
    return "harness run" if report.run.card else "python"


def footer(report: Report) -> str:
    run = report.run
    cases = sum(
        f.cases for f in report.findings if f.id == finding_id(Kind.NUMERICS, f.op, f.aspect, f.input_class)
    )
    libraries = [
        f"{name} {version}"
        for side in (report.old, report.new)
        if side
        for name, version in side.libraries.items()
    ]
    parts = (
        [
            f"{f'{cases} checks of ' if cases else ''}{counted(len(run.ops), 'op')} in {run.seconds:.0f} "
            f"s, seed {run.seed}"
        ]
        if run.ops
        else []
    )
    parts += [listed(name for name in libraries if not name.startswith("numpy"))]
    if run.card:
        parts.append(f"kernels ran as on {run.card}")
    if run.reused:
        parts.append(f"{counted(run.reused, 'earlier outcome')} reused")
    if shims := {shim for side in (report.old, report.new) if side for shim in side.shims}:
        parts.append(counted(len(shims), "shim"))
    return "; ".join(filter(None, parts))
