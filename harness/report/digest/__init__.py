"""Findings folded into the entries that a reader sees, whatever the format."""

import dataclasses
from collections.abc import Callable, Sequence

from harness.model.finding import TEST, USED, Cause, Finding
from harness.model.report import Report
from harness.model.states import Kind, Status
from harness.report.digest import brief, causes, coverage, results, scripts, speed
from harness.report.digest.entry import Code, Entry, Line, Most, Tone, pieces
from harness.report.formatting import counted, listed
from harness.report.short_names import shortener
from harness.report.summary import is_alone

_RESULTS = (Kind.NUMERICS, Kind.MEMORY)
_SPEED = (Kind.PERFORMANCE,)
_API = (Kind.API,)
_MOST_REGRESSIONS = 8


def entries(report: Report, everything: bool = False) -> list[Entry]:
    """Most urgent first. Without `everything`, long lists are cut and harmless changes are counted."""
    most = None if everything else 4
    shorten = shortener(report)
    found = []
    if report.new.broken:
        found.append(Entry("BROKEN", "bad", report.new.broken))
    found += scripts.entries(report, most)
    given = {hunk for entry in found for finding in entry.findings for hunk in causes.hunks_of(finding)}
    report = dataclasses.replace(report, findings=[each for each in report.findings if not each.place])
    found += [Entry("UNFINISHED", "warning", text) for text in report.unfinished]
    found += [Entry("NOTE", "warning", text) for text in report.notices]
    regressions = _regressions(report, most)
    found += [
        dataclasses.replace(entry, hunks=[])
        if most and given.issuperset(causes.hunks_of_all(entry.findings))
        else entry
        for entry in regressions
    ]
    if everything or not (report.program and report.program.is_the_question):
        found += coverage.unchecked(report, most)
    if everything:
        found += _others_in_full(report)
    else:
        found += _others_in_brief(report, [hunk for entry in regressions for hunk in entry.hunks])
    found += coverage.tests(
        report, most, (Status.FIXED, Status.PRE_EXISTING, Status.NOT_CHECKED, Status.SAME)
    )
    for section in (
        coverage.compiled,
        coverage.same,
        coverage.short_pass,
        coverage.unreached_tests,
        coverage.not_checked,
        coverage.source,
        coverage.stages,
    ):
        found += section(report, most)
    return found if everything else [_with_short_names(entry, shorten) for entry in found]


def _with_short_names(entry: Entry, shorten: Callable[[str], str]) -> Entry:
    """An API finding is about the path itself."""

    def shortened(line: Line) -> Line:
        made = [type(piece)(shorten(piece)) for piece in pieces(line)]
        return made[0] if isinstance(line, str) else made

    if any(finding.kind is Kind.API for finding in entry.findings):
        return entry
    return dataclasses.replace(entry, title=shortened(entry.title), lines=list(map(shortened, entry.lines)))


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
    wrong = _pick(report, _RESULTS, Status.REGRESSED)
    slower = _pick(report, _SPEED, Status.REGRESSED)
    explained = [
        entry for group in causes.by_cause(wrong + slower) for entry in causes.entries(group, most, places)
    ]
    wrong, slower = ([each for each in found if not causes.hunks_of(each)] for found in (wrong, slower))
    return [
        *_first(
            explained + results.entries(label, "bad", wrong, most, True, places), most and _MOST_REGRESSIONS
        ),
        *coverage.tests(report, most, (Status.REGRESSED,)),
        *_api("API BREAK", "bad", breaks, most and 8),
        *speed.entries(("SLOWER", "MORE WORK"), "bad", slower, most),
        *results.entries("WAIVED", "warning", _pick(report, _RESULTS + _API, Status.REGRESSED, True), most),
        *speed.entries(("WAIVED", "WAIVED"), "warning", _pick(report, _SPEED, Status.REGRESSED, True), most),
    ]


def _first(made: list[Entry], most: Most) -> list[Entry]:
    if most is None or len(made) <= most + 1:
        return made
    rest = [finding for entry in made[most:] for finding in entry.findings]
    title = f"and {len(made) - most} more, in {listed(finding.op for finding in rest)}"
    return [*made[:most], Entry(made[most].label, made[most].tone, title, findings=rest)]


def _warnings(report: Report) -> list[Finding]:
    return [finding for finding in _pick(report, _RESULTS, Status.CHANGED) if finding.warning]


def _other_bits(report: Report) -> list[Finding]:
    return [finding for finding in _pick(report, _RESULTS, Status.CHANGED) if not finding.warning]


def _too_noisy(report: Report) -> list[Finding]:
    timings = _pick(report, _SPEED, Status.INCONCLUSIVE)
    return [
        finding for finding in timings if finding.measurement and finding.measurement.threshold is not None
    ]


def _others_in_full(report: Report) -> list[Entry]:
    first_calls = [f for f in report.findings if f.measurement and f.measurement.metric == "first_call"]
    return [
        *results.entries("WARNING", "warning", _warnings(report), None),
        *results.entries("FIXED", "good", _pick(report, _RESULTS, Status.FIXED), None, True),
        *results.entries("OLD BUG", "warning", _pick(report, _RESULTS, Status.PRE_EXISTING), None, True),
        *speed.entries(("FASTER", "LESS WORK"), "good", _pick(report, _SPEED, Status.IMPROVED), None),
        *results.entries("CHANGED", "plain", _other_bits(report), None),
        *_api("API", "plain", _pick(report, _API, Status.CHANGED), None),
        *speed.entries(("FIRST CALL", "FIRST CALL"), "plain", first_calls, None),
        *speed.entries(("UNCLEAR", "UNCLEAR"), "plain", _too_noisy(report), None),
    ]


def _others_in_brief(report: Report, named: list[Cause]) -> list[Entry]:
    gains = [finding for finding in _pick(report, _SPEED, Status.IMPROVED) if finding.measurement]
    made = [
        *_first(results.entries("WARNING", "warning", _warnings(report), 4), 3),
        *_first(results.entries("FIXED", "good", _pick(report, _RESULTS, Status.FIXED), 4), 3),
        *_first(brief.gains(gains, named), 3),
        *brief.of_ops("OLD BUG", "warning", _pick(report, _RESULTS, Status.PRE_EXISTING)),
        *brief.of_ops("CHANGED", "plain", _other_bits(report), " with other bits, dtypes or errors"),
        *brief.of_ops(
            "API", "plain", _pick(report, _API, Status.CHANGED), " added or harmlessly changed", "name"
        ),
    ]
    noisy = _too_noisy(report)
    if noisy:
        title = f"{counted(len(noisy), 'performance figure')} that this run cannot decide"
        made.append(Entry("UNCLEAR", "plain", title, findings=noisy))
    return made


def _api(label: str, tone: Tone, findings: list[Finding], most: Most) -> list[Entry]:
    made = [
        Entry(label, tone, [Code(each.op), f" {each.summary}"], findings=[each]) for each in findings[:most]
    ]
    rest = findings[len(made) :]
    if rest:
        made.append(Entry(label, tone, f"and {len(rest)} more", findings=rest))
    return made
