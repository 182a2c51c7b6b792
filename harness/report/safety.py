"""The first lines of a report about a user's script: whether the upgrade is safe for it, and on what
evidence.
"""

from typing import NamedTuple

from harness.model.finding import COMPILING, ENDING, USED, Finding, finding_id
from harness.model.report import Program, Report, ScriptRun
from harness.model.states import Kind, Status, Verdict
from harness.report import metrics
from harness.report.formatting import counted, listed

SAFE = "SAFE"
NOT_SAFE = "NOT SAFE"
INCOMPLETE = "INCOMPLETE"
UNCERTAIN = "UNCERTAIN"
"""All that can be compared was, and showed no regression. A gate passes."""


class ScriptVerdict(NamedTuple):
    label: str
    words: str
    """What follows the names of the releases."""
    reason: str = ""


def concerns(finding: Finding, program: Program) -> bool:
    return bool(finding.place) or finding.op in program.calls or finding.aspect == USED


def answer(report: Report, program: Program, is_alone: bool) -> ScriptVerdict:
    """Safe means that each script ran on both releases with the same results, and that its calls held up."""
    scripts = listed(program.names, 2)
    own = [finding for finding in report.findings if concerns(finding, program)]
    regressed = [
        each for each in own if each.status is Status.REGRESSED and each.kind is not Kind.PERFORMANCE
    ]
    in_runs = [each for each in regressed if each.place]
    kernels = [each for each in in_runs if each.aspect == COMPILING]
    if kernels:
        return ScriptVerdict(NOT_SAFE, f"no longer compiles {counted(len(kernels), 'kernel')} of {scripts}")
    if any(each.aspect in (ENDING, USED) for each in regressed):
        return ScriptVerdict(NOT_SAFE, f"makes {scripts} fail")
    changed = [each for each in own if each.place and each.status is Status.CHANGED]
    has_run = len(program.runs) == len(program.names) and not any(run.limit for run in program.runs)
    if changed or (program.changed and not has_run) or any(each.kind is Kind.NUMERICS for each in in_runs):
        return ScriptVerdict(NOT_SAFE, f"changes the results of {scripts}")
    if regressed:
        ops = listed((each.op for each in regressed), 1)
        if is_alone:
            return ScriptVerdict(NOT_SAFE, f"has a bug in {ops}, which {scripts} calls")
        if in_runs:
            return ScriptVerdict(NOT_SAFE, f"has a memory fault in {scripts}")
        return ScriptVerdict(NOT_SAFE, f"breaks {ops}, which {scripts} calls", _on_other_inputs(program))
    doubt = _doubt(report, program, is_alone)
    if doubt:
        label = INCOMPLETE if report.verdict is Verdict.INCOMPLETE else UNCERTAIN
        return ScriptVerdict(
            label, f"is not known to be safe for {scripts}", f"{doubt[0].upper()}{doubt[1:]}."
        )
    return ScriptVerdict(SAFE, f"is safe for {scripts}")


def _on_other_inputs(program: Program) -> str:
    if not program.runs or any(run.limit for run in program.runs):
        return ""
    return "This run's results are the same. The regression shows on other inputs."


def _doubt(report: Report, program: Program, is_alone: bool) -> str:
    if is_alone:
        return "there is no old release to compare it with"
    for run in program.runs:
        if run.limit:
            return f"{run.name}: {run.limit}" if len(program.names) > 1 else run.limit
    if len(program.runs) < len(program.names):
        return "it was not run on both releases, which --script does"
    if program.unchecked:
        return f"it reads {listed(program.unchecked, 2)}, which changed"
    imported = {".".join(op.split(".")[:end]) for op in program.calls for end in range(1, op.count(".") + 1)}
    if any(f.kind is Kind.API and f.aspect == "import" and f.op in imported for f in report.findings):
        return "importing the package has other effects"
    if report.unfinished or report.verdict is Verdict.INCOMPLETE:
        return "some of the checks did not finish"
    return ""


def scope(report: Report, program: Program) -> list[str]:
    """A sentence on what was compared, and others on what that leaves out or costs."""
    runs = program.runs
    if not runs:
        return []
    steps = sum(run.steps for run in runs)
    is_toolchain = report.package in ("torch", "triton")
    variations = sum(
        each.cases
        for each in report.findings
        if each.op in program.calls and not each.place
        if each.id == finding_id(Kind.NUMERICS, each.op, "forward", each.input_class)
    )
    parts = []
    if steps:
        parts.append(
            f"{'the first ' if any(run.was_stopped for run in runs) else ''}{counted(steps, 'step')}"
        )
    if is_toolchain:
        parts.append(counted(sum(run.launches for run in runs), "kernel launch", "kernel launches"))
        parts.append(counted(sum(run.values for run in runs), "value"))
    else:
        parts.append(counted(sum(run.calls for run in runs), "call"))
    if variations:
        parts.append(f"{counted(variations, 'variation')} of them")
    where = f"an emulated {report.run.card}" if report.run.card else report.run.device_name
    last = f"{',' if len(parts) > 2 else ''} and {parts.pop()}" if len(parts) > 1 else ""
    lines = [f"Checked on {where}: {', '.join(parts)}{last}."]
    if any(run.was_stopped for run in runs):
        lines[0] += " --steps sets how many."
    if report.package == "triton" and report.run.device != "cuda":
        lines.append(
            "Without a GPU this covers Triton's front end and its errors, not the code that it generates."
        )
    if report.package == "torch" and report.run.device != "cuda":
        lines.append("Without a GPU this covers torch's CPU kernels, not its CUDA kernels.")
    if any(run.ran_eagerly for run in runs):
        lines.append("torch.compile was off. For a script on the host, Inductor's code is not checked.")
    return lines + list(filter(None, map(_costs, runs)))


def _costs(run: ScriptRun) -> str:
    parts = []
    for name, metric, values in (
        ("a step takes", "wall_time", run.step_seconds),
        ("peak memory is", "peak_memory", run.peak_bytes),
    ):
        if len(values) == 2:
            old, new = (metrics.amount(each, metrics.metric(metric).unit) for each in values)
            parts.append(f"{name} {new} (before: {old})")
    return f"In {run.name} {', and '.join(parts)}." if parts else ""
