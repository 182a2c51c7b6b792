"""What the runs of one script came to, as findings and as a summary for the report."""

import functools
import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from harness.checks.scripts.procedure import ScriptOutcome, agrees_as_before, ends_as_before
from harness.judge.divergence import Divergence, EarlyDifference
from harness.judge.traces import Value
from harness.model.finding import COMPILING, ENDING, Evidence, Finding, finding_id
from harness.model.report import ScriptRun
from harness.model.states import Kind, State, Status
from harness.programs.script_runs import Script
from harness.report.formatting import counted
from harness.targets.release import Release
from harness.worker.script_messages import End
from harness.worker.trace_file import MAIN, THE_END, Event

_MOST_POINTS = 300
_SOURCES = {
    "read": "a value that the script reads",
    "saved": "`{}` in what the script saves",
    "differentiated": "a gradient from torch.autograd.grad",
}


@dataclass(frozen=True)
class ScriptFinding:
    finding: Finding
    is_gone_in: Callable[[Release], bool] | None = None
    """The experiment that finds its cause."""
    is_a_value: bool = False
    """Whether it is about what a call computes, on which the search of that call may have more to say."""
    is_first_call: bool = False
    """Whether no earlier call of that op can have left state behind."""


def findings_of(script: Script, outcome: ScriptOutcome, new: Release) -> list[ScriptFinding]:
    made = [*_kernels(script, outcome, new)]
    divergences = [] if outcome.is_out_of_time else outcome.comparison.divergences
    raising = [each for each in divergences if each.value is None]
    if outcome.now_fails and not made:
        made.append(_ending(script, outcome, raising[-1] if raising else None))
    made += [
        _divergence(script, outcome, each) for each in divergences if each.value or not outcome.now_fails
    ]
    if outcome.old.is_whole and outcome.new.is_whole:
        made += _faults(script, outcome)
    if outcome.old.ending.end is End.FAILED and outcome.new.is_whole and outcome.ends_repeatably:
        summary = f"it runs to its end now. On the old release {outcome.old.ending.failure}"
        made.append(
            ScriptFinding(
                _finding(script, script.name, ENDING, Status.FIXED, summary, outcome.old.ending.place)
            )
        )
    if not made and outcome.old.is_whole and outcome.new.is_whole and not outcome.is_out_of_time:
        same = _finding(script, script.name, ENDING, Status.SAME, "it ends alike, and no result differs", "")
        made.append(ScriptFinding(replace(same, cases=1)))
    return made


def _finding(script: Script, op: str, aspect: str, status: Status, summary: str, place: str) -> Finding:
    input_class = f"in {script.name}"
    name = finding_id(Kind.NUMERICS, op, aspect, input_class)
    shown = script.shown(place) or script.name
    return Finding(
        name, Kind.NUMERICS, op, aspect, input_class, status, script.shown(summary), cases=1, place=shown
    )


def _ending(script: Script, outcome: ScriptOutcome, raising: Divergence | None) -> ScriptFinding:
    ending = outcome.new.ending
    op = script.name
    summary = f"on the new release {ending.failure.replace(f' at {ending.place}', '', 1)}"
    leads = outcome.comparison.leads
    if raising and raising.origin and raising.pair.new and raising.pair.new.raised == ending.exception:
        op = raising.origin.event.op
    elif leads and leads[-1].words:
        summary += f". Before that, at {leads[-1].event.place}, {leads[-1].event.op}: {leads[-1].words}"
    if outcome.instructions.as_written and outcome.old.ending.end is not End.FAILED:
        summary += ". It does so only with torch.compile on"
    state = State.HUNG if ending.end is End.HUNG else State.RAISED if ending.exception else State.CRASHED
    finding = replace(
        _finding(script, op, ENDING, Status.REGRESSED, summary, ending.place),
        step=ending.steps + 1 if outcome.old.ending.steps and ending.exception else None,
        new=Evidence(state, script.shown(ending.failure), exception=ending.exception),
    )
    return ScriptFinding(
        finding, None if state is State.HUNG else functools.partial(ends_as_before, script, outcome)
    )


def _kernels(script: Script, outcome: ScriptOutcome, new: Release) -> Iterator[ScriptFinding]:
    experiment = functools.partial(ends_as_before, script, outcome)
    for kernel in outcome.broken_kernels:
        file = Path(kernel.file)
        roots = [
            new.root.resolve(),
            *(each for each in file.parents if str(each).endswith(f"/root{Path.cwd()}")),
        ]
        short = next((file.relative_to(root) for root in roots if file.is_relative_to(root)), file.name)
        summary = f"no longer compiles: {kernel.reason}"
        finding = _finding(
            script, kernel.name, COMPILING, Status.REGRESSED, summary, f"{short}:{kernel.line}"
        )
        evidence = Evidence(State.RAISED, kernel.reason, exception="CompilationError")
        name = finding_id(
            Kind.NUMERICS, f"{os.path.splitext(file.name)[0]}.{kernel.name}", COMPILING, finding.input_class
        )
        yield ScriptFinding(replace(finding, id=name, new=evidence), experiment)


def _faults(script: Script, outcome: ScriptOutcome) -> Iterator[ScriptFinding]:
    for fault, where in outcome.new.ending.faults.items():
        if fault not in outcome.old.ending.faults:
            finding = _finding(
                script, script.name, "memory", Status.REGRESSED, f"a kernel now {fault}: {where}", ""
            )
            name = finding_id(fault.kind, script.name, fault, finding.input_class)
            yield ScriptFinding(
                replace(finding, id=name, kind=fault.kind, new=Evidence(State.WRONG, where, fault=fault))
            )


def _divergence(script: Script, outcome: ScriptOutcome, found: Divergence) -> ScriptFinding:
    pair, value, origin = found.pair, found.value, found.origin
    event = origin.event if origin else pair.old
    if value is None:
        assert pair.new
        summary = f"now raises {pair.new.raised}, which the script catches"
    elif origin and origin.event is not pair.old:
        summary = (
            f"{_said(origin)}. Then, at {pair.old.place}, {_difference(pair.old, value, is_elsewhere=True)}"
        )
    else:
        summary = _difference(pair.old, value, is_elsewhere=origin is None)
    if pair.process != MAIN:
        summary += ", in another process of the script's"
    warning = ""
    if origin and origin.is_random:
        warning = "the new release draws other random numbers"
    elif found.is_doubtful:
        warning = "the script never reads it, so it may be memory that was never set"
    aspect = event.aspect.partition(" ")[0] if origin else "results"
    status = Status.CHANGED if warning else Status.REGRESSED
    finding = replace(
        _finding(script, event.op if origin else script.name, aspect, status, summary, event.place),
        step=event.step + 1 if outcome.old.ending.steps and event.op != THE_END else None,
        warning=warning,
        new=_evidence(value) if value else Evidence(State.RAISED, summary),
    )
    is_a_value = origin is not None and origin.value is not None and aspect != "constructor"
    return ScriptFinding(
        finding, functools.partial(agrees_as_before, script, outcome, found), is_a_value, event.number == 0
    )


def _evidence(value: Value) -> Evidence:
    error = value.gap.distance if math.isfinite(value.gap.distance) else None
    element = value.elements.worst if value.elements and value.elements.wrong else None
    return Evidence(
        State.WRONG, output=value.name, error=error, tolerance=value.allowance.distance, element=element
    )


def _said(lead: EarlyDifference) -> str:
    return _difference(lead.event, lead.value, is_elsewhere=False) if lead.value else lead.words


def _difference(event: Event, value: Value, is_elsewhere: bool) -> str:
    what = _SOURCES.get(event.aspect, "`{}`").format(value.name).replace("`gradient of ", "the gradient of `")
    what = what.replace("`initial ", "the initial `").replace(" after the call`", "` after the call")
    what = what.replace("`result`", "the result")
    if is_elsewhere and event.aspect not in _SOURCES:
        what += " as the script ends" if event.op == THE_END else f" of {event.op}"
    old, new = value.old, value.new
    if old.shape != new.shape:
        return f"{what} has the shape {list(new.shape)}, and had {list(old.shape)}"
    if old.non_finite != new.non_finite:
        return f"{what} has {counted(new.non_finite, 'NaN or infinite value')}, and had {old.non_finite}"
    if len(old.projections) == 1:
        return f"{what} is {new.projections[0]:.7g}, and was {old.projections[0]:.7g}"
    scale = max(old.norm, new.norm) / (old.norm or new.norm)
    worst = value.elements.worst if value.elements and value.elements.wrong else None
    example = ""
    if worst and worst.actual is not None and worst.expected is not None:
        example = f"element {worst.index} is {worst.actual:.6g}, and was {worst.expected:.6g}"
    if value.gap.distance > value.allowance.distance:
        floor = _percent(value.allowance.floor)
        text = f"{what} is off by {_percent(value.gap.distance * scale)} (rounding explains {floor})"
        return f"{text}: {example}" if example else text
    if value.gap.norm > value.allowance.norm:
        direction = "larger" if new.norm > old.norm else "smaller"
        limit = _percent(value.allowance.norm)
        return f"{what} is {_percent(value.gap.norm * scale)} {direction} (rounding explains up to {limit})"
    if value.elements and value.elements.wrong:
        return f"{what} is off in {value.elements.wrong} of its elements: {example}"
    return f"{what} moves by {_percent(value.gap.distance * scale)}"


def _percent(share: float) -> str:
    return (
        f"{100 * share:.0f}%"
        if share >= 0.1
        else f"{100 * share:.2g}%"
        if share >= 1e-6
        else "less than 0.0001%"
    )


def summary_of(script: Script, outcome: ScriptOutcome, as_written: ScriptOutcome | None) -> ScriptRun:
    old, new = outcome.old.ending, outcome.new.ending
    comparison = outcome.comparison
    limits = [_limit(each) for each in (outcome, as_written) if each]
    points = list(comparison.steps.values())[: old.steps]
    stride = -(-len(points) // _MOST_POINTS) or 1
    groups = (points[start : start + stride] for start in range(0, len(points), stride))
    measured = [each.ending for each in (as_written.old, as_written.new)] if as_written else []
    return ScriptRun(
        script.name,
        script.runs,
        steps=min(old.steps, new.steps),
        was_stopped=old.end is End.STOPPED,
        calls=comparison.calls,
        launches=old.launches,
        values=comparison.values,
        limit=script.shown(next(filter(None, limits), "")),
        ran_eagerly=old.compiles and not old.depends_on_compiling and as_written is None,
        differences=[
            max(group, key=lambda point: point.difference / (point.allowed or 1)) for group in groups
        ],
        step_seconds=[each.step_seconds for each in measured if each.step_seconds],
        peak_bytes=[each.peak_bytes for each in measured if each.peak_bytes],
    )


def _limit(outcome: ScriptOutcome) -> str:
    """Why the runs cannot show that the script is safe, if so."""
    comparison = outcome.comparison
    compiled = " with torch.compile on" if outcome.instructions.as_written else ""
    if outcome.is_out_of_time:
        return "the budget ran out before its runs were compared"
    if not outcome.old.is_whole:
        return f"on the old release{compiled} {outcome.old.ending.failure}"
    if not outcome.ends_repeatably:
        return "it ends differently from one run to the next, on the same release"
    if outcome.new.ending.end is End.GAP:
        return f"on the new release{compiled} {outcome.new.ending.failure}"
    if comparison.unrepeatable:
        place = comparison.unrepeatable.place
        return f"it does not repeat itself from {place} on, even with its random number generators seeded"
    if comparison.unjudged and outcome.new.is_whole:
        return f"what it computes at {comparison.unjudged.place} could not be compared"
    return ""
