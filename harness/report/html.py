"""The report as one page that needs nothing but a browser."""

import math
from dataclasses import dataclass
from typing import Any

import jinja2

from harness.model.finding import Finding
from harness.model.report import Report
from harness.model.states import Kind, Status
from harness.report import digest, formatting, metrics, step_plot, summary
from harness.report.digest.entry import Code, pieces

_SIGNS = {
    Status.REGRESSED: "✕",
    Status.PRE_EXISTING: "!",
    Status.FIXED: "✓",
    Status.CHANGED: "≈",
    Status.NOT_CHECKED: "?",
    Status.SAME: "·",
}
_PLOT_RATIO = 2.0
"""The timing plot runs from half as long to twice as long."""


@dataclass(frozen=True)
class _Bar:
    finding: Finding
    centre: float
    low: float
    high: float
    band: float


def _position(ratio: float) -> float:
    return round(50 + 48 * max(-1.0, min(1.0, math.log(max(ratio, 1e-9), _PLOT_RATIO))), 2)


def _bars(report: Report) -> list[_Bar]:
    bars = []
    for finding in report.findings:
        measured = finding.measurement
        if measured and measured.ratio and len(measured.interval) == 2:
            low, high = map(_position, measured.interval)
            margin = _position(1 + (measured.threshold or 0)) - 50
            bars.append(_Bar(finding, _position(measured.ratio), low, high, margin))
    return sorted(bars, key=lambda bar: bar.finding.status not in (Status.REGRESSED, Status.IMPROVED))


def _matrix(report: Report) -> tuple[list[str], dict[tuple[str, str], dict[str, list[Finding]]]]:
    """The columns, and for each op and aspect its findings by column. The weightiest ops come first."""
    results = [
        f
        for f in report.findings
        if f.kind in (Kind.NUMERICS, Kind.MEMORY) and f.status in _SIGNS and not f.place
    ]
    users: dict[str, set[str]] = {}
    for finding in results:
        users.setdefault(finding.input_class, set()).add(finding.op)
    # A class of one or two ops would be a column of blanks, so those share one unless they show something.
    ops = {f.op for f in results}
    telling = {f.input_class for f in results if f.status in (Status.REGRESSED, Status.FIXED)}
    own = [name for name, using in users.items() if name in telling or 3 * len(using) > len(ops)]
    rows: dict[tuple[str, str], dict[str, list[Finding]]] = {}
    weights = list(_SIGNS)
    worst = {f.op: weights.index(f.status) for f in sorted(results, key=lambda f: -weights.index(f.status))}
    for f in sorted(
        results, key=lambda f: (worst[f.op], f.op, f.aspect != "forward", weights.index(f.status))
    ):
        column = f.input_class if f.input_class in own else "other inputs"
        rows.setdefault((f.op, f.aspect), {}).setdefault(column, []).append(f)
    if len(own) < len(users):
        return [*own, "other inputs"], rows
    return own, rows


def _as_text(value: Any) -> Any:
    return formatting.printable(value) if type(value) in (str, Code) else value


def template(name: str) -> jinja2.Template:
    return jinja2.Environment(
        loader=jinja2.PackageLoader("harness.report", "page"),
        autoescape=True,
        finalize=_as_text,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    ).get_template(name)


def render(report: Report, everything: bool = False) -> str:
    columns, rows = _matrix(report)
    return template("report.jinja").render(
        report=report,
        summary=summary,
        step_plot=step_plot,
        formatting=formatting,
        metrics=metrics,
        entries=digest.entries(report, everything),
        all_entries=[] if everything else digest.entries(report, everything=True),
        pieces=pieces,
        is_code=lambda piece: isinstance(piece, Code),
        columns=columns,
        rows=rows,
        signs=_SIGNS,
        bars=_bars(report),
    )
