"""Findings folded into the entries that a reader sees, whatever the format."""

import itertools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from harness.report import metrics
from harness.report.formatting import counted, line_ranges, listed, where
from harness.report.model import PLAIN_ERROR, TEST, USED, Cause, Finding, Kind, Program, Report, State, Status
from harness.report.summary import is_alone, is_time

Tone = Literal["bad", "warning", "good", "plain"]


@dataclass(frozen=True)
class Entry:
    """Findings that say the same thing."""

    label: str
    tone: Tone
    title: str
    lines: list[str] = field(default_factory=list)
    findings: Sequence[Finding] = ()
    script: str = ""
    """A reproducer, by its path under the report's folder."""


def entries(report: Report, everything: bool = False) -> list[Entry]:
    """Most urgent first. Without `everything`, long lists are cut and harmless changes are counted."""
    most = None if everything else 4

    def pick(kinds: Sequence[str], status: str, waived: bool = False) -> list[Finding]:
        return [
            f
            for f in report.findings
            if f.kind in kinds and f.status == status and bool(f.waived) == waived and f.aspect != TEST
        ]

    results, speed = (Kind.NUMERICS, Kind.MEMORY), (Kind.PERFORMANCE,)
    changed = pick(results, Status.CHANGED)
    unsure = [
        f for f in pick(speed, Status.INCONCLUSIVE) if f.measurement and f.measurement.threshold is not None
    ]
    found = [Entry("BROKEN", "bad", report.new.broken)] if report.new.broken else []
    found += [Entry("UNFINISHED", "warning", text) for text in report.unfinished]
    found += [Entry("NOTE", "warning", text) for text in report.notices]
    found += _results(
        "WRONG" if is_alone(report) else "REGRESSED",
        "bad",
        pick(results, Status.REGRESSED),
        most,
        detail=True,
        program=report.program,
    )
    found += _tests(report, most, (Status.REGRESSED,))
    breaks = sorted(pick((Kind.API,), Status.REGRESSED), key=lambda f: f.aspect != USED)  # The user's first.
    found += _api("API BREAK", "bad", breaks, most and 8)
    found += _speed(("SLOWER", "MORE WORK"), "bad", pick(speed, Status.REGRESSED), everything)
    found += _results("WAIVED", "warning", pick((*results, Kind.API), Status.REGRESSED, waived=True), most)
    found += _speed(("WAIVED", "WAIVED"), "warning", pick(speed, Status.REGRESSED, waived=True), everything)
    found += _never_ran(report, most)
    found += _results("WARNING", "warning", [f for f in changed if f.warning], most)
    found += _results("FIXED", "good", pick(results, Status.FIXED), most, detail=everything)
    found += _results("OLD BUG", "warning", pick(results, Status.PRE_EXISTING), most, detail=everything)
    found += _speed(("FASTER", "LESS WORK"), "good", pick(speed, Status.IMPROVED), everything)
    if everything:
        found += _results("CHANGED", "plain", [f for f in changed if not f.warning], most)
        found += _api("API", "plain", pick((Kind.API,), Status.CHANGED), None)
        found += _speed(
            ("FIRST CALL",) * 2,
            "plain",
            [f for f in report.findings if f.measurement and f.measurement.metric == "first_call"],
            True,
        )
        found += _speed(("UNCLEAR", "UNCLEAR"), "plain", unsure, everything)
    else:
        found += _brief(
            "CHANGED",
            "other bits, dtypes or errors, and nothing newly wrong",
            [f for f in changed if not f.warning],
        )
        found += _brief("API", "added, or changed without a break", pick((Kind.API,), Status.CHANGED))
        found += _brief("UNCLEAR", f"{counted(len(unsure), 'timing')} too noisy to call", unsure)
    return (
        found
        + _tests(report, most, (Status.FIXED, Status.PRE_EXISTING, Status.NOT_CHECKED, Status.SAME))
        + _compiled(report, most)
        + _same(report, most)
        + _unchanged(report, most)
        + _unchecked(report, most)
        + _source(report, most)
    )


def _manner(finding: Finding) -> str:
    """How it goes wrong: which memory fault, which type of error, or wrong values against a crash."""
    side = finding.old if finding.status is Status.FIXED else finding.new
    if finding.warning and side and side.error is None:
        return finding.summary  # Another default or another answer, each of which is news of its own.
    if side is None:
        return ""
    if finding.kind is Kind.MEMORY:
        return side.fault or ""
    if side.state is State.RAISED:
        return side.exception
    return side.state


def _raised(finding: Finding) -> str:
    """The error's message without its numbers. An entry shows one message, so its ops must share it."""
    side = finding.old if finding.status is Status.FIXED else finding.new
    return re.sub(r"\d+", "", side.message) if side and side.state is State.RAISED else ""


def _only_in_form(finding: Finding, places: set[tuple[str, str, str]]) -> bool:
    """A fault that only another code path has is not the fault of the usual path."""
    factors = (finding.case or {}).get("input_class")
    usual = finding.input_class.rpartition(", ")[0] or "ordinary"
    in_form = isinstance(factors, dict) and "form" in factors
    return in_form and not {(finding.op, finding.aspect, name) for name in (usual, "ordinary")} & places


def _error(finding: Finding) -> float:
    side = finding.old if finding.status is Status.FIXED else finding.new
    return math.inf if side is None or side.error is None else side.error


def _leading(group: list[Finding]) -> Finding:
    """The finding with the worst evidence. Of several that show the fault as plainly, the most ordinary."""
    plain_enough = min(max(map(_error, group)) / 4, PLAIN_ERROR)
    candidates = [finding for finding in group if _error(finding) >= plain_enough]
    return min(candidates, key=lambda finding: finding.input_class != "ordinary")


def _results(
    label: str,
    tone: Tone,
    findings: list[Finding],
    most: int | None,
    detail: bool = False,
    program: Program | None = None,
) -> list[Entry]:
    by_op: dict[tuple[object, ...], list[Finding]] = defaultdict(list)
    places = {(f.op, f.aspect, f.input_class) for f in findings}
    for f in findings:
        proven = frozenset((cause.file, cause.symbol) for cause in f.cause if cause.proven)
        by_op[f.op, f.kind, f.aspect, _manner(f), proven, _only_in_form(f, places)].append(f)
    alike: dict[tuple[object, ...], list[Finding]] = defaultdict(list)
    for (op, *rest), group in by_op.items():
        classes = where([f.input_class for f in group], most)
        alike[(*rest, classes, _raised(_leading(group)), group[0].waived, op if most is None else "")] += (
            group
        )
    places_of_calls = program.calls if program else {}
    made = []
    for group in sorted(alike.values(), key=lambda group: group[0].kind is Kind.MEMORY):
        first = _leading(group)
        when = where([f.input_class for f in group if f.op == first.op], most)
        title = f"{listed((f.op for f in group), most and 8)}: {first.aspect}{', ' if when else ''}{when}"
        script = ""
        # Old bugs are no news, and must not crowd the first screen. Without a word, they are wrong values.
        lines = (
            []
            if most and first.status is Status.PRE_EXISTING and first.kind is not Kind.MEMORY
            else [first.summary, *filter(None, [first.waived])]
        )
        if lines and first.input_class != "ordinary" and any(f.input_class == "ordinary" for f in group):
            lines[0] = f"at worst, with {first.input_class}: {first.summary}"
        is_program = bool(lines and first.new and first.new.steps)
        if (detail or is_program) and first.case_text:
            shown = (
                first.case_text
                if most is None or len(first.case_text) < 130
                else first.case_text[:127] + "..."
            )
            lines.append(f"smallest case: {first.op}({shown})")
        lines += _cause_lines([c for f in group for c in f.cause], most)
        if detail and first.reproducer:
            script = first.reproducer
        if detail and first.op in places_of_calls:
            lines.append(f"called at: {places_of_calls[first.op]}")
        if most is None:
            lines += [f"id: {f.id}" for f in group]
        made.append(Entry(label, tone, title, lines, group, script))
    return made


def _cause_lines(causes: list[Cause], most: int | None) -> list[str]:
    proven = [cause for cause in causes if cause.proven]
    places = listed((f"{c.file}, {c.symbol}" for c in proven or causes), most and 2, "; ")
    return [f"{'cause' if proven else 'suspects (unproven)'}: {places}"] if causes else []


def _never_ran(report: Report, most: int | None) -> list[Entry]:
    by_advice: dict[str, list[str]] = defaultdict(list)
    for each in report.unchecked:
        by_advice[each.advice].append(f"{each.file}:{line_ranges(each.lines)}, {each.symbol}")
    return [
        Entry("NEVER RAN", "warning", listed(places, most, "; "), [advice] if advice else [])
        for advice, places in by_advice.items()
    ]


def _tests(report: Report, most: int | None, statuses: Sequence[Status]) -> list[Entry]:
    """The package's own. One that fails with both releases may need a GPU's rounding, so it is no old bug."""
    headings: dict[Status, tuple[str, Tone, str]] = {
        Status.REGRESSED: ("WRONG" if is_alone(report) else "REGRESSED", "bad", "failed"),
        Status.FIXED: ("FIXED", "good", "passed, and failed before"),
        Status.PRE_EXISTING: ("TESTS", "warning", "failed with both releases"),
        Status.NOT_CHECKED: ("NOT CHECKED", "plain", "did not run"),
        Status.SAME: ("TESTS", "plain", "passed"),
    }
    groups: dict[tuple[Status, str], list[Finding]] = defaultdict(list)
    for status in statuses:
        for finding in report.findings:
            if finding.aspect == TEST and finding.status is status:
                groups[status, finding.waived].append(finding)
    made = []
    for (status, waived), group in groups.items():
        label, tone, words = headings[status]
        if waived:
            label, tone, words = "WAIVED", "warning", f"failed: {waived}"
        lines = [f"{f.op}: {f.summary}" for f in group if status is not Status.SAME]
        if most and status is Status.NOT_CHECKED:
            reasons = Counter(f.summary for f in group).most_common()
            lines = [f"{reason} ({count})" for reason, count in reasons]
        shown = lines[: most and (most if tone == "bad" or status is Status.NOT_CHECKED else 1)]
        if len(shown) < len(lines):
            shown.append(f"and {len(lines) - len(shown)} more")
        made.append(Entry(label, tone, f"{counted(len(group), 'test')} {words}", shown, group))
    return made


def _api(label: str, tone: Tone, findings: list[Finding], most: int | None) -> list[Entry]:
    made = [Entry(label, tone, f"{f.op} {f.summary}", findings=[f]) for f in findings[:most]]
    rest = findings[len(made) :]
    return made + ([Entry(label, tone, f"and {len(rest)} more", findings=rest)] if rest else [])


def _rank(finding: Finding) -> tuple[int, bool, float]:
    """The most telling measurement first: by metric, then the forward pass, then the largest workload."""
    measured, order = finding.measurement, list(metrics.METRICS)
    if measured is None or measured.metric not in order:
        return -1, False, 0.0
    return order.index(measured.metric), finding.aspect != "forward", -measured.old


def _speed(labels: tuple[str, str], tone: Tone, findings: list[Finding], everything: bool) -> list[Entry]:
    by_op: dict[str, list[Finding]] = defaultdict(list)
    for finding in sorted(findings, key=_rank):
        by_op[finding.op].append(finding)
    made = []
    for op, group in by_op.items():
        first = group[0]
        caveat = f", but {first.warning}" if first.warning else f": {first.waived}" if first.waived else ""
        if everything:
            title, lines = op + caveat, [f"{f.aspect}, {f.input_class}: {f.summary}" for f in group]
        else:
            said = metrics.change(first.measurement) if first.measurement else first.summary
            title = f"{op}{'' if first.aspect == 'forward' else ', ' + first.aspect}: {said}{caveat}"
            lines = (
                [metrics.certainty(first.measurement)]
                if first.measurement and tone == "bad" and is_time(first)
                else []
            )
        lines += _cause_lines([c for f in group for c in f.cause], None if everything else 4)
        label = labels[0] if is_time(first) or not first.measurement else labels[1]
        made.append(Entry(label, "warning" if first.warning else tone, title, lines, group))
    # Neighbours with one cause name it once, after the last of them.
    for entry, following in itertools.pairwise(made):
        if not everything and entry.lines and entry.lines[-1:] == following.lines[-1:]:
            entry.lines.pop()
    return made


def _brief(label: str, words: str, findings: list[Finding]) -> list[Entry]:
    return (
        [Entry(label, "plain", f"{listed((f.op for f in findings), 4)}: {words}", findings=findings)]
        if findings
        else []
    )


def _compiled(report: Report, most: int | None) -> list[Entry]:
    built = [
        f
        for f in report.findings
        if f.aspect.startswith("compiled") and (f.measurement or f.status is Status.SAME)
    ]
    kernels = {f.input_class for f in built}
    lines = list(dict.fromkeys(f"{f.input_class}: {f.summary}" for f in built if f.status is not Status.SAME))
    lines = lines if most is None or len(lines) <= most else [*lines[:most], f"and {len(lines) - most} more"]
    title = f"{counted(len(kernels), 'kernel')} {built[0].aspect}" if built else ""
    return (
        [
            Entry(
                "COMPILED",
                "plain",
                title + (", with the same resources" if built[0].measurement and not lines else ""),
                lines,
            )
        ]
        if built
        else []
    )


def _same(report: Report, most: int | None) -> list[Entry]:
    results = [
        f
        for f in report.findings
        if f.kind in (Kind.NUMERICS, Kind.MEMORY) and f.status is not Status.NOT_CHECKED
    ]
    said = []
    for aspect in ("forward", "backward"):
        ops = {f.op for f in results if f.aspect == aspect and f.cases}
        differing = sorted({f.op for f in results if f.aspect == aspect and f.status is not Status.SAME})
        if same := ops - set(differing):
            which = (
                (f"all {len(ops)} ops" if len(ops) > 2 else " and ".join(sorted(ops)))
                if same == ops
                else f"{len(same)} of {counted(len(ops), 'op')}"
            )
            said.append(
                f"{aspect} results of {which}"
                + (f" (not {differing[0]})" if len(differing) == 1 and same != ops else "")
            )
        for op in differing if len(ops) <= 4 else ():
            own = [f for f in results if (f.op, f.aspect) == (op, aspect)]
            others = {f.input_class for f in own if f.status is not Status.SAME}
            if "ordinary" in (classes := [f.input_class for f in own if f.input_class not in others]):
                said.append(f"{op} {aspect}, {where(classes, 1)}")
    timings = [f for f in report.findings if f.measurement and f.measurement.threshold is not None]
    if steady := [f for f in timings if f.status is Status.SAME]:
        noises = sorted(
            f.measurement.noise for f in timings if f.measurement and f.measurement.noise is not None
        )
        floor = f" (median noise floor of the timings {noises[len(noises) // 2]:.1%})" if noises else ""
        said.append(f"{len(steady)} of {counted(len(timings), 'performance figure')}{floor}")
    lines = (
        [] if most else [f"{f.op}, {f.aspect}, {f.input_class}: {f.summary}" for f in steady if is_time(f)]
    )
    return [Entry("RIGHT" if is_alone(report) else "SAME", "plain", "; ".join(said), lines)] if said else []


def _unchanged(report: Report, most: int | None) -> list[Entry]:
    ops = report.unchanged
    which = listed(ops) if most is None or len(ops) <= most else counted(len(ops), "op")
    said = "no changed code can run, so one case for each class and no timing; --full checks more"
    return [Entry("SHORT PASS", "plain", f"{which}: {said}")] if ops else []


def _unchecked(report: Report, most: int | None) -> list[Entry]:
    by_reason: dict[tuple[bool, str], list[Finding]] = defaultdict(list)
    for finding in report.findings:
        if finding.status is Status.NOT_CHECKED and finding.aspect != TEST:
            by_reason[finding.expected_gap, finding.summary].append(finding)
    # Whole ops first, then the reasons that cover the most.
    ranked = sorted(by_reason.items(), key=lambda item: (item[0][0], not _whole_ops(item[1]), -len(item[1])))
    made = []
    for (expected, reason), group in ranked[: most and max(2, sum(not key[0] for key in by_reason))]:
        ops = list(dict.fromkeys(f.op for f in group))
        which = listed(ops, most) if most is None or len(ops) <= most else counted(len(ops), "op")
        classes = (
            "" if _whole_ops(group) else f" ({listed((f.input_class for f in group), most and 2, '; ')})"
        )
        made.append(
            Entry(
                "NOT CHECKED",
                "plain" if expected else "warning",
                f"{which}{classes}: {reason}",
                findings=group,
            )
        )
    if rest := [finding for _, group in ranked[len(made) :] for finding in group]:
        which = listed((f.op for f in rest), 3)
        made.append(
            Entry(
                "NOT CHECKED",
                "plain",
                f"{counted(len(rest), 'more class', 'more classes')} or workloads of {which}",
                findings=rest,
            )
        )
    if report.uncovered:
        names = f": {listed(report.uncovered)}" if most is None else ""
        made.append(
            Entry(
                "NOT CHECKED",
                "plain",
                f"{counted(len(report.uncovered), 'public function')} that no op runs{names}",
            )
        )
    return made


def _whole_ops(findings: list[Finding]) -> bool:
    return {f.op for f in findings} == {
        f.op for f in findings if (f.aspect, f.input_class) == ("forward", "ordinary")
    }


def _source(report: Report, most: int | None) -> list[Entry]:
    if report.source is None:
        return []
    real = [file for file in report.source.files if not file.noise]
    noise = [file for file in report.source.files if file.noise]
    lines = [f"{file.path}: {listed(file.symbols, most) or file.change}" for file in real[:most]]
    lines += [f"and {counted(len(real) - len(lines), 'more file')}"] if len(real) > len(lines) else []
    aside = f" (set apart: {listed(file.noise for file in noise)})" if noise else ""
    title = f"{counted(len(real), 'file')} changed{aside}" if real else f"no code changed{aside}"
    if report.source.elsewhere:
        title += f", and {report.source.elsewhere} outside the modules that the suite follows"
    return [
        Entry(
            "SOURCE",
            "plain",
            title,
            lines + [listed(report.source.requirements, most, "; ")] * bool(report.source.requirements),
        )
    ]
