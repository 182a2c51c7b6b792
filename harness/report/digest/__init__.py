"""Findings folded into the entries that a reader sees, whatever the format."""

from collections.abc import Sequence

from harness.report.digest import coverage, results, speed
from harness.report.digest.entry import Entry, Most, Tone
from harness.report.formatting import counted, listed
from harness.report.model import TEST, USED, Finding, Kind, Report, Status
from harness.report.summary import is_alone

_RESULTS = (Kind.NUMERICS, Kind.MEMORY)
_SPEED = (Kind.PERFORMANCE,)
_API = (Kind.API,)


def entries(report: Report, everything: bool = False) -> list[Entry]:
    """Most urgent first. Without `everything`, long lists are cut and harmless changes are counted."""
    most = None if everything else 4
    found = []
    if report.new.broken:
        found.append(Entry("BROKEN", "bad", report.new.broken))
    found += [Entry("UNFINISHED", "warning", text) for text in report.unfinished]
    found += [Entry("NOTE", "warning", text) for text in report.notices]
    found += _regressions(report, most)
    found += coverage.never_ran(report, most)
    found += _other_news(report, most)
    found += _harmless_in_full(report) if everything else _harmless_in_brief(report)
    found += coverage.tests(
        report, most, (Status.FIXED, Status.PRE_EXISTING, Status.NOT_CHECKED, Status.SAME)
    )
    for section in (
        coverage.compiled,
        coverage.same,
        coverage.short_pass,
        coverage.not_checked,
        coverage.source,
        coverage.stages,
    ):
        found += section(report, most)
    return found


def _pick(report: Report, kinds: Sequence[Kind], status: Status, waived: bool = False) -> list[Finding]:
    return [
        finding
        for finding in report.findings
        if finding.kind in kinds and finding.status is status
        if bool(finding.waived) == waived and finding.aspect != TEST
    ]


def _regressions(report: Report, most: Most) -> list[Entry]:
    label = "WRONG" if is_alone(report) else "REGRESSED"
    places = report.program.calls if report.program else {}
    breaks = _pick(report, _API, Status.REGRESSED)
    breaks.sort(key=lambda finding: finding.aspect != USED)  # Those that hit the user come first.
    return [
        *results.entries(label, "bad", _pick(report, _RESULTS, Status.REGRESSED), most, True, places),
        *coverage.tests(report, most, (Status.REGRESSED,)),
        *_api("API BREAK", "bad", breaks, most and 8),
        *speed.entries(("SLOWER", "MORE WORK"), "bad", _pick(report, _SPEED, Status.REGRESSED), most),
        *results.entries("WAIVED", "warning", _pick(report, _RESULTS + _API, Status.REGRESSED, True), most),
        *speed.entries(("WAIVED", "WAIVED"), "warning", _pick(report, _SPEED, Status.REGRESSED, True), most),
    ]


def _other_news(report: Report, most: Most) -> list[Entry]:
    warnings = [finding for finding in _pick(report, _RESULTS, Status.CHANGED) if finding.warning]
    in_detail = most is None
    return [
        *results.entries("WARNING", "warning", warnings, most),
        *results.entries("FIXED", "good", _pick(report, _RESULTS, Status.FIXED), most, in_detail),
        *results.entries("OLD BUG", "warning", _pick(report, _RESULTS, Status.PRE_EXISTING), most, in_detail),
        *speed.entries(("FASTER", "LESS WORK"), "good", _pick(report, _SPEED, Status.IMPROVED), most),
    ]


def _other_bits(report: Report) -> list[Finding]:
    return [finding for finding in _pick(report, _RESULTS, Status.CHANGED) if not finding.warning]


def _too_noisy(report: Report) -> list[Finding]:
    timings = _pick(report, _SPEED, Status.INCONCLUSIVE)
    return [
        finding for finding in timings if finding.measurement and finding.measurement.threshold is not None
    ]


def _harmless_in_full(report: Report) -> list[Entry]:
    first_calls = [f for f in report.findings if f.measurement and f.measurement.metric == "first_call"]
    return [
        *results.entries("CHANGED", "plain", _other_bits(report), None),
        *_api("API", "plain", _pick(report, _API, Status.CHANGED), None),
        *speed.entries(("FIRST CALL", "FIRST CALL"), "plain", first_calls, None),
        *speed.entries(("UNCLEAR", "UNCLEAR"), "plain", _too_noisy(report), None),
    ]


def _harmless_in_brief(report: Report) -> list[Entry]:
    noisy = _too_noisy(report)
    groups = (
        ("CHANGED", "other bits, dtypes or errors, and nothing newly wrong", _other_bits(report)),
        ("API", "added, or changed without a break", _pick(report, _API, Status.CHANGED)),
        ("UNCLEAR", f"{counted(len(noisy), 'timing')} too noisy to call", noisy),
    )
    return [
        Entry(
            label, "plain", f"{listed((finding.op for finding in findings), 4)}: {words}", findings=findings
        )
        for label, words, findings in groups
        if findings
    ]


def _api(label: str, tone: Tone, findings: list[Finding], most: Most) -> list[Entry]:
    made = [Entry(label, tone, f"{each.op} {each.summary}", findings=[each]) for each in findings[:most]]
    rest = findings[len(made) :]
    if rest:
        made.append(Entry(label, tone, f"and {len(rest)} more", findings=rest))
    return made
