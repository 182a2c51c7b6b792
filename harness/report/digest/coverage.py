"""Entries for what a run covered, and what it did not."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from harness.model.finding import REMOVED_TEST, TEST, Finding
from harness.model.report import Report, Unchecked
from harness.model.states import Kind, State, Status
from harness.report.digest.entry import Code, Entry, Line, Most, Tone, cut, joined
from harness.report.formatting import counted, line_ranges, listed, where
from harness.report.summary import is_alone, is_time

_FEW_OPS = 4
_TESTS: dict[Status, tuple[str, Tone, str]] = {
    Status.REGRESSED: ("REGRESSED", "bad", "failed"),
    Status.FIXED: ("FIXED", "good", "passed, and failed before"),
    # It may need a GPU's rounding, so it is not called an old bug.
    Status.PRE_EXISTING: ("TESTS", "warning", "failed with both releases"),
    Status.NOT_CHECKED: ("NOT CHECKED", "plain", "did not run"),
    Status.SAME: ("TESTS", "plain", "passed"),
}


def unchecked(report: Report, most: Most) -> list[Entry]:
    def place(entry: Unchecked) -> Line:
        if not entry.lines:
            return [Code(entry.file)]
        lines = line_ranges(entry.lines)
        if most and lines.count(",") > 2:
            lines = f"{entry.lines[0]}-{entry.lines[-1]}"
        return [Code(f"{entry.file}:{lines}"), f", {entry.symbol}"]

    by_advice: dict[str, list[Line]] = defaultdict(list)
    for entry in report.unchecked:
        by_advice[entry.advice].append(place(entry))
    return [
        Entry("UNCHECKED", "warning", joined(places, most and 2), advice.splitlines())
        for advice, places in by_advice.items()
    ]


def tests(report: Report, most: Most, statuses: Sequence[Status]) -> list[Entry]:
    """The package's own."""
    groups: dict[tuple[Status, str, bool], list[Finding]] = defaultdict(list)
    for status in statuses:
        for finding in report.findings:
            if finding.aspect == TEST and finding.status is status:
                groups[status, finding.waived, finding.input_class == REMOVED_TEST].append(finding)
    made = []
    for (status, waived, is_removed), group in groups.items():
        label, tone, words = _TESTS[status]
        if waived:
            label = "WAIVED"
            tone = "warning"
            words = f"failed: {waived}"
        elif status is Status.REGRESSED and is_alone(report):
            label = "WRONG"
        noun = "removed or disabled test" if is_removed else "test"
        if is_removed and status is Status.NOT_CHECKED:
            tone = "warning"
        made.append(
            Entry(label, tone, f"{counted(len(group), noun)} {words}", _test_lines(group, most), group)
        )
    return made


def _test_lines(group: list[Finding], most: Most) -> list[Line]:
    status = group[0].status
    if group[0].input_class == REMOVED_TEST:
        return cut([[Code(finding.op), f": {finding.summary}"] for finding in group], most)
    if status is Status.SAME:
        return []
    if most and status is Status.NOT_CHECKED:
        reasons = Counter(_with_its_file(finding) for finding in group).most_common()
        return cut([f"{reason} ({count})" for reason, count in reasons], most)
    lines = [[Code(finding.op), f": {finding.summary}"] for finding in group]
    return cut(lines, most if status is Status.REGRESSED else most and 1)


def _with_its_file(finding: Finding) -> str:
    """A file that was not collected stands for any number of tests, so it is named."""
    return finding.summary if "::" in finding.op else f"{finding.op} {finding.summary}"


def compiled(report: Report, most: Most) -> list[Entry]:
    built = [
        f
        for f in report.findings
        if f.aspect.startswith("compiled") and (f.measurement or f.status is Status.SAME)
    ]
    if not built:
        return []
    lines = list(dict.fromkeys(f"{f.input_class}: {f.summary}" for f in built if f.status is not Status.SAME))
    title = f"{counted(len({finding.input_class for finding in built}), 'kernel')} {built[0].aspect}"
    if built[0].measurement and not lines:
        title += ", with the same resources"
    elif lines and most:
        return [Entry("COMPILED", "plain", f"{title}, with {counted(len(lines), 'change')} in resources")]
    return [Entry("COMPILED", "plain", title, lines)]


def same(report: Report, most: Most) -> list[Entry]:
    judged = [
        f
        for f in report.findings
        if f.kind in (Kind.NUMERICS, Kind.MEMORY) and f.status is not Status.NOT_CHECKED
    ]
    said = []
    for aspect in ("forward", "backward"):
        said += _same_results(aspect, [finding for finding in judged if finding.aspect == aspect], most)
    figures = [f for f in report.findings if f.measurement and f.measurement.threshold is not None]
    steady = [finding for finding in figures if finding.status is Status.SAME]
    if steady:
        noises = sorted(
            f.measurement.noise for f in figures if f.measurement and f.measurement.noise is not None
        )
        said.append(f"{len(steady)} of {counted(len(figures), 'performance figure')}")
        alike = sum(bool(f.measurement and f.measurement.same_launches) for f in steady)
        if alike:
            said[-1] += f", {alike} of them by the same kernels with the same launches"
        if noises and most is None:
            said[-1] += f" (median noise floor of the timings {noises[len(noises) // 2]:.1%})"
    if not said:
        return []
    lines = [
        f"{f.op}, {f.aspect}, {f.input_class}: {f.summary}" for f in steady if most is None and is_time(f)
    ]
    return [Entry("RIGHT" if is_alone(report) else "SAME", "plain", "; ".join(said), lines)]


def _same_results(aspect: str, findings: list[Finding], most: Most) -> list[str]:
    ops = {finding.op for finding in findings if finding.cases}
    differing = sorted({finding.op for finding in findings if finding.status is not Status.SAME})
    alike = ops - set(differing)
    said = []
    if alike and alike == ops:
        which = f"all {len(ops)} ops" if len(ops) > 2 else " and ".join(sorted(ops))
        said.append(f"{aspect} results of {which}")
    elif alike:
        said.append(f"{aspect} results of {len(alike)} of {counted(len(ops), 'op')}")
        if len(differing) == 1:
            said[-1] += f" (not {differing[0]})"
    # With few ops there is room to say where one that differs does not.
    for op in differing if len(ops) <= _FEW_OPS and most is None else ():
        own = [finding for finding in findings if finding.op == op]
        others = {finding.input_class for finding in own if finding.status is not Status.SAME}
        classes = [finding.input_class for finding in own if finding.input_class not in others]
        if "ordinary" in classes:
            said.append(f"{op} {aspect}, {where(classes, 1)}")
    return said


def _named_or_counted(ops: Sequence[str], most: Most) -> str:
    if most is None or len(ops) <= most:
        return listed(ops)
    return counted(len(ops), "op")


def short_pass(report: Report, most: Most) -> list[Entry]:
    if not report.unchanged:
        return []
    said = "the change cannot reach this, so it got only a few inputs and no timing"
    return [Entry("UNAFFECTED", "plain", f"{_named_or_counted(report.unchanged, most)}: {said}")]


def unreached_tests(report: Report, most: Most) -> list[Entry]:
    if not report.unreached_tests:
        return []
    said = "not run, since they use no code that the change affects. --full runs them"
    return [Entry("LEFT OUT", "plain", f"{counted(report.unreached_tests, 'test function')}: {said}")]


def not_checked(report: Report, most: Most) -> list[Entry]:
    by_reason: dict[tuple[bool, str], list[Finding]] = defaultdict(list)
    for finding in report.findings:
        # Such as the backward pass of an op that has none.
        has_nothing_to_time = (
            finding.kind is Kind.PERFORMANCE and finding.new and finding.new.state is State.UNSUPPORTED
        )
        if (
            finding.status is Status.NOT_CHECKED
            and finding.aspect != TEST
            and not (most and has_nothing_to_time)
        ):
            by_reason[finding.expected_gap, finding.summary].append(finding)
    # Surprises first, then whole ops, then the reasons that cover the most.
    ranked = sorted(by_reason.items(), key=lambda item: (item[0][0], not _whole_ops(item[1]), -len(item[1])))
    surprises = sum(not is_expected for is_expected, _ in by_reason)
    made: list[Entry] = []
    rest = []
    for (is_expected, reason), group in ranked:
        is_whole = _whole_ops(group)
        # That a release lacks an op, or an option, is no news. That one could not run here is.
        is_absent = any(f.new and f.new.state in (State.UNSUPPORTED, State.REFUSED) for f in group)
        is_minor = is_absent and (not is_whole or len(report.run.ops) > _FEW_OPS)
        if most and is_expected and (is_minor or len(made) >= max(2, surprises)):
            rest += group
            continue
        title = f"{_what_was_left_out(group, most)}: {reason}"
        made.append(Entry("NOT CHECKED", "plain" if is_expected else "warning", title, findings=group))

    counts = []
    if rest:
        ops = _named_or_counted(list(dict.fromkeys(finding.op for finding in rest)), 2)
        counts.append(
            f"{counted(len(rest), 'other kind of input', 'other kinds of input')} to {ops} (--all says why)"
        )
    if report.uncovered and not (most and report.program and report.program.is_the_question):
        counts.append(f"{counted(len(report.uncovered), 'public function')} that no op runs")
        if most is None:
            counts[-1] += f": {listed(report.uncovered)}"
    if counts:
        made.append(Entry("NOT CHECKED", "plain", "; ".join(counts), findings=rest))
    return made


def _what_was_left_out(findings: list[Finding], most: Most) -> str:
    ops = _named_or_counted(list(dict.fromkeys(finding.op for finding in findings)), most)
    if _whole_ops(findings):
        return ops
    classes = list(dict.fromkeys(finding.input_class for finding in findings))
    if all(finding.kind is Kind.PERFORMANCE for finding in findings):
        if most and len(classes) > 1:
            return f"performance of {ops}, on some workloads"
        return (
            f"performance of {ops}, on the workload{'s' * (len(classes) > 1)} {listed(classes, joint='; ')}"
        )
    if all(finding.aspect == "backward" for finding in findings):
        ops = f"backward of {ops}"
    return ", ".join(filter(None, [ops, where(classes, most and 2)]))


def _whole_ops(findings: list[Finding]) -> bool:
    whole = {
        finding.op for finding in findings if (finding.aspect, finding.input_class) == ("forward", "ordinary")
    }
    return whole == {finding.op for finding in findings}


def stages(report: Report, most: Most) -> list[Entry]:
    if most or not report.run.stages:
        return []
    return [
        Entry("TIME", "plain", ", ".join(f"{name} {took:.1f} s" for name, took in report.run.stages.items()))
    ]


def source(report: Report, most: Most) -> list[Entry]:
    if report.source is None:
        return []
    real = [file for file in report.source.files if not file.noise]
    noise = [file.noise for file in report.source.files if file.noise]
    title = f"{counted(len(real), 'file')} changed" if real else "no code changed"
    if noise and most is None:
        title += f" (not counting {listed(noise)})"
    if report.source.elsewhere:
        title += f", and {report.source.elsewhere} outside the modules that the suite follows"
    lines: list[Line] = []
    if most is None:
        lines += [[Code(file.path), f": {listed(file.symbols) or file.change}"] for file in real]
    if report.source.requirements:
        lines.append(listed(report.source.requirements, most, "; "))
    return [Entry("SOURCE", "plain", title, lines)]
