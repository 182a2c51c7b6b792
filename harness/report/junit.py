"""The report as JUnit XML: a test case for each finding, failing where a gate would."""

from xml.etree import ElementTree

from harness.model.finding import Finding
from harness.model.report import Report
from harness.model.states import Status, Verdict
from harness.report import formatting, summary


def _result(finding: Finding) -> str | None:
    if finding.status is Status.REGRESSED:
        return "skipped" if finding.waived else "failure"
    if finding.status is Status.NOT_CHECKED:
        return "skipped" if finding.expected_gap else "error"
    return "skipped" if finding.status in (Status.PRE_EXISTING, Status.INCONCLUSIVE) else None


def render(report: Report, everything: bool = False) -> str:
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(
        root, "testsuite", name=formatting.printable(summary.subject(report)), time=str(report.run.seconds)
    )

    # Dashboards follow a suite by its name, so the answer cannot go there.
    properties = ElementTree.SubElement(suite, "properties")
    ElementTree.SubElement(
        properties, "property", name="answer", value=formatting.printable(summary.answer(report))
    )

    def case(group: str, name: str, result: str | None, message: str, details: str = "") -> None:
        made = ElementTree.SubElement(
            suite, "testcase", classname=formatting.printable(group), name=formatting.printable(name)
        )
        if result:
            ElementTree.SubElement(
                made, result, message=formatting.printable(message)
            ).text = formatting.printable(details)

    # So that a run in which nothing was checked, or nothing builds, cannot look green.
    result = None
    if report.new.broken:
        result = "failure"
    elif report.verdict is Verdict.INCOMPLETE:
        result = "error"
    details = "\n".join(filter(None, [report.new.broken, *report.unfinished, *report.notices]))
    case(report.package, "the run is complete", result, summary.answer(report), details)
    for finding in report.findings:
        causes = [f"{cause.file}, {cause.symbol}\n{cause.diff}" for cause in finding.cause]
        details = "\n".join(filter(None, [finding.waived, finding.case_text, *causes]))
        case(
            f"{report.package}.{finding.op}",
            finding.id,
            _result(finding),
            f"{finding.status}: {finding.summary}",
            details,
        )
    for attribute, tag in (
        ("tests", "testcase"),
        ("failures", "failure"),
        ("errors", "error"),
        ("skipped", "skipped"),
    ):
        suite.set(attribute, str(len(list(suite.iter(tag)))))
    ElementTree.indent(root)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + ElementTree.tostring(root, encoding="unicode") + "\n"
