"""From findings and the project's policy to a verdict and an exit status."""

import dataclasses
import fnmatch

from packaging.version import InvalidVersion, Version

from harness.model.finding import Finding
from harness.model.report import Report
from harness.model.states import Kind, Status, Verdict
from harness.project.config import Acceptance, Config


def concluded(report: Report, config: Config) -> Report:
    """The report with the policy applied and its verdict set."""
    notices = list(report.notices)
    findings = report.findings
    for acceptance in config.accept:
        matched = {
            f.id
            for f in findings
            if f.status is Status.REGRESSED and fnmatch.fnmatchcase(f.id, acceptance.finding)
        }
        if matched and _lapsed(acceptance, report.new.version):
            notices.append(f"The acceptance of {acceptance.finding} lapsed at version {acceptance.until}.")
        elif matched:
            findings = [
                _waived(f, f"accepted: {acceptance.reason}") if f.id in matched else f for f in findings
            ]
        elif not report.run.shard and not report.unfinished:
            notices.append(f"The accepted finding {acceptance.finding} matches no regression in this run.")
    findings = [
        _waived(f, f"fail_on leaves out {f.kind}")
        if f.status is Status.REGRESSED and f.kind not in config.fail_on
        else f
        for f in findings
    ]
    report = dataclasses.replace(report, findings=findings, notices=list(dict.fromkeys(notices)))
    verdict = verdict_of(report)
    # One shard runs only its share of the change.
    if verdict is Verdict.CLEAN and config.fails_unchecked and report.unchecked and not report.run.shard:
        verdict = Verdict.INCOMPLETE
    return dataclasses.replace(report, verdict=verdict)


def fails(finding: Finding, config: Config, new_version: str) -> bool:
    """Whether `concluded` will let this finding fail a gate."""
    is_accepted = any(
        fnmatch.fnmatchcase(finding.id, each.finding) and not _lapsed(each, new_version)
        for each in config.accept
    )
    return (
        finding.status is Status.REGRESSED
        and finding.kind in config.fail_on
        and not (is_accepted or finding.waived)
    )


def _waived(finding: Finding, reason: str) -> Finding:
    return dataclasses.replace(finding, waived=finding.waived or reason)


def _lapsed(acceptance: Acceptance, version: str) -> bool:
    try:
        return acceptance.until is not None and Version(version) >= acceptance.until
    except InvalidVersion:
        return False


def verdict_of(report: Report) -> Verdict:
    if report.new.broken and report.old and report.old.broken:
        return Verdict.INCOMPLETE  # The change is not what broke it.
    if report.new.broken or any(f.status is Status.REGRESSED and not f.waived for f in report.findings):
        return Verdict.REGRESSED
    missed = any(f.status is Status.NOT_CHECKED and not f.expected_gap for f in report.findings)
    if missed or report.unfinished or not answered(report):
        return Verdict.INCOMPLETE
    return Verdict.CLEAN


def answered(report: Report) -> bool:
    """Whether anything that was asked for was really checked. A source diff is no stand-in for ops."""
    if report.reaches_nothing:
        return not report.unfinished
    if report.run.ops or not {"source", "api"} & set(report.run.checks):
        return any(
            f.status is not Status.NOT_CHECKED
            and (f.cases or f.kind is Kind.PERFORMANCE or f.status is Status.REGRESSED)
            for f in report.findings
            if f.kind is not Kind.API
        ) or bool(report.run.shard and not report.run.ops)
    return not report.unfinished


def exit_status(report: Report, gate: bool) -> int:
    if gate:
        return {Verdict.CLEAN: 0, Verdict.REGRESSED: 1, Verdict.INCOMPLETE: 3}[report.verdict]
    broken = any(side and side.broken for side in (report.old, report.new))
    return 0 if answered(report) and not broken else 3
