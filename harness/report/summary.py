"""How a report opens, with one verdict and what that covers, and the line that closes it."""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from harness.model.finding import TEST, Finding, finding_id
from harness.model.report import Report
from harness.model.states import Kind, Status, Verdict
from harness.report import metrics, safety
from harness.report.formatting import counted, listed
from harness.report.short_names import shortener

_LABELS = {Verdict.REGRESSED: "FAILED", Verdict.INCOMPLETE: safety.INCOMPLETE, Verdict.CLEAN: "PASSED"}
_NOTHING_REACHED = "the change can reach no test and no op, so none was run"


def subject(report: Report) -> str:
    text = _releases(report)
    return f"{text} on {report.run.device_name}" if report.run.device_name else text


def _releases(report: Report) -> str:
    sides = [side for side in (report.old, report.new) if side]
    names = [
        side.label if side.package in (report.package, side.label) else f"{side.package} {side.label}"
        for side in sides
    ]
    return " -> ".join(names) if names[0] == report.package else f"{report.package} {' -> '.join(names)}"


def is_alone(report: Report) -> bool:
    return report.old is None or bool(report.old.broken)


def is_time(finding: Finding) -> bool:
    return finding.measurement is not None and metrics.metric(finding.measurement.metric).unit == "seconds"


def headline(report: Report) -> str:
    """One verdict: a label, two spaces, and its weightiest reason."""
    on_scripts = _answer_on_scripts(report)
    if on_scripts:
        return f"{on_scripts.label}  {_releases(report)} {shortener(report)(on_scripts.words)}"
    return f"{_LABELS[report.verdict]}  {_releases(report)}: {_news(report)[0]}"


def answer(report: Report) -> str:
    """The headline and the lines under it, for a format that has room for one paragraph."""
    return " ".join([f"{headline(report).replace('  ', ' ', 1)}.", *scope(report)])


def _answer_on_scripts(report: Report) -> safety.ScriptVerdict | None:
    """None if the report opens with something else, as a project's own gate does when a test fails."""
    if report.program is None or report.new.broken:
        return None
    found = safety.answer(report, report.program, is_alone(report))
    has_worse_news = report.verdict is Verdict.REGRESSED and found.label != safety.NOT_SAFE
    return None if has_worse_news and not report.program.is_the_question else found


def scope(report: Report) -> list[str]:
    """The lines under the verdict: how much it covers, and what else was found."""
    program = report.program
    on_scripts = _answer_on_scripts(report)
    if not (program and on_scripts):
        where = f"an emulated {report.run.card}" if report.run.card else report.run.device_name
        covered = [f"Checked on {where}."] if where and (report.run.ops or report.run.card) else []
        others = _news(report)[1:]
        also = [f"Also: {', '.join(others)}."] if others else []
        return list(filter(None, [" ".join([*covered, *_coverage(report), *also])]))
    lines = [*filter(None, [on_scripts.reason]), *safety.scope(report, program)]
    apart = [
        each
        for each in report.findings
        if each.kind is Kind.PERFORMANCE or not safety.concerns(each, program)
    ]
    if any(each.status is Status.REGRESSED and not each.waived for each in apart):
        lines.append(f"Apart from that: {', '.join(_news(replace(report, findings=apart, unfinished=[])))}.")
    if not program.is_the_question:
        lines += filter(None, [" ".join(_coverage(report))])
    return lines


def _coverage(report: Report) -> list[str]:
    sentences = []
    if report.changed_lines:
        ran = report.changed_lines - sum(len(each.lines) for each in report.unchecked)
        sentences.append(f"{ran} of {counted(report.changed_lines, 'changed line')} ran.")
    files = sum(not each.lines for each in report.unchecked)
    if files:
        sentences.append(f"{counted(files, 'changed file')} could not be checked.")
    return sentences


def _news(report: Report) -> list[str]:
    """A phrase for each kind of finding. The first is the reason for the verdict."""
    if report.new.broken and report.old and report.old.broken:
        return ["neither release builds or imports"]
    if report.new.broken:
        return ["the new release does not build or import" if report.old else "it does not build or import"]
    judged = [finding for finding in report.findings if not finding.waived]

    def count(
        kinds: Sequence[Kind], status: Status, one: str, many: str, timed: bool | None = None
    ) -> list[str]:
        own = [f for f in judged if f.kind in kinds and f.status is status and f.aspect != TEST]
        ops = {finding.op for finding in own}
        if timed is not None:  # An op whose time changed is not also counted for its counts.
            with_times = {finding.op for finding in own if is_time(finding)}
            ops = with_times if timed else ops - with_times
        if not ops:
            return []
        return [f"{counted(len(ops), 'op')} {one if len(ops) == 1 else many}"]

    results = (Kind.NUMERICS, Kind.MEMORY)
    speed = (Kind.PERFORMANCE,)
    if is_alone(report):
        said = count(results, Status.REGRESSED, "is wrong", "are wrong")
    else:
        said = count(results, Status.REGRESSED, "regressed", "regressed")
    failing = [f for f in judged if f.aspect == TEST and f.status is Status.REGRESSED]
    if failing:
        said.append(f"{counted(len(failing), 'test')} {'failed' if is_alone(report) else 'stopped passing'}")
    breaks = {f.op for f in judged if f.kind is Kind.API and f.status is Status.REGRESSED}
    if breaks:
        said.append(counted(len(breaks), "API break"))
    said += count(speed, Status.REGRESSED, "got slower", "got slower", timed=True)
    said += count(speed, Status.REGRESSED, "does more work", "do more work", timed=False)
    said += count(results, Status.FIXED, "was fixed", "were fixed")
    said += count(results, Status.PRE_EXISTING, "has old bugs", "have old bugs")
    said += count(speed, Status.IMPROVED, "got faster", "got faster", timed=True)
    said += count(speed, Status.IMPROVED, "does less work", "do less work", timed=False)
    waived = len(report.findings) - len(judged)
    if waived:
        said.append(f"{counted(waived, 'regression')} waived")
    if report.unfinished and report.verdict is not Verdict.INCOMPLETE:
        said.append("some checks did not run")
    elif report.verdict is not Verdict.REGRESSED:
        said.insert(0, _without_a_regression(report))
    return said or ["something regressed"]


def _without_a_regression(report: Report) -> str:
    if report.verdict is Verdict.INCOMPLETE:
        if report.run.interrupted:
            return "the run was interrupted"
        if report.reaches_nothing:
            return _NOTHING_REACHED
        if any(finding.cases or finding.measurement for finding in report.findings):
            is_whole = report.unchecked and not report.unfinished
            return "part of the change was not checked" if is_whole else "some checks did not run"
        return "nothing could be checked"
    if is_alone(report):
        return "nothing is wrong"
    if report.reaches_nothing:
        return _NOTHING_REACHED
    if report.run.checks and all(finding.kind is Kind.API for finding in report.findings):
        return "no API break; no op was run"
    return "no regression"


def tone(report: Report) -> Verdict:
    """The colour of the headline. A fix that changes a script's results passes a gate, and is not safe."""
    on_scripts = _answer_on_scripts(report)
    is_in_doubt = on_scripts and on_scripts.label != safety.SAFE and report.verdict is Verdict.CLEAN
    return Verdict.INCOMPLETE if is_in_doubt else report.verdict


def reproduce(report: Report, script: Path | str) -> str:
    """The command that runs a reproducer on the machine that made the report."""
    return f"{'harness run' if report.run.card else 'python'} {shlex.quote(str(script))}"


def footer(report: Report) -> str:
    run = report.run
    cases = sum(
        f.cases
        for f in report.findings
        if not f.place and f.id == finding_id(Kind.NUMERICS, f.op, f.aspect, f.input_class)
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
    if run.reused:
        parts.append(f"{counted(run.reused, 'earlier outcome')} reused")
    return "; ".join(filter(None, parts))
