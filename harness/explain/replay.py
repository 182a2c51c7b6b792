"""Runs a saved finding's case again, on any target."""

import dataclasses
from pathlib import Path
from typing import Any

import msgspec

from harness.cases import modes
from harness.cases.case import CALL, Case
from harness.cases.layouts import GRADIENT_LAYOUTS, INPUT_LAYOUTS
from harness.cases.parts import as_real
from harness.cases.tensors import input_values
from harness.common.errors import UsageError, suggestion
from harness.model.finding import Finding
from harness.model.report import Report
from harness.model.states import State, Status
from harness.project.request import Request, resolve_device, resolve_targets
from harness.recording import file
from harness.recording.call_source import describe
from harness.recording.model import Recording
from harness.recording.ops import with_recording
from harness.report import store
from harness.suite.loading import load_suites
from harness.suite.op import DTYPES
from harness.targets.install import install_target
from harness.trial.execute import WorkerGroup
from harness.trial.run import run_trial
from harness.worker.messages import RunRequest
from harness.worker.outcome import Outcome
from harness.worker.process import Pool
from harness.worker.wire import Packed

_PREFIXES = {Status.REGRESSED: "wrong: ", Status.NOT_CHECKED: "not checked: "}


def _case_from(saved: dict[str, Any], recording: Recording | None) -> Case:
    """Whatever is wrong with it shows here, and not later as a suite's mistake or a release's."""
    case = Case.from_json(saved)
    layouts = {case.input_class.inputs, case.input_class.gradient_layout}
    if case.dtype not in DTYPES or not layouts <= {"", *INPUT_LAYOUTS, *GRADIENT_LAYOUTS}:
        raise ValueError(case)
    if recording:
        file.check_arguments(case.args, {sample.digest: sample for sample in recording.samples})
    if case.input_class.mode != modes.PRODUCTION:
        input_values(case)
    return case


def is_of_a_recording(finding: Finding) -> bool:
    return CALL in str((finding.case or {}).get("args"))


def saved_case(finding: Finding, recording: Recording | None) -> Case:
    try:
        return _case_from(finding.case or {}, recording)
    except (
        msgspec.ValidationError,
        ArithmeticError,
        AttributeError,
        KeyError,
        SyntaxError,
        TypeError,
        ValueError,
        RuntimeError,
    ):
        raise UsageError(
            f"The case of {finding.id} is damaged, or is from a later version. Produce the report again."
        ) from None


def _by_saved_element(finding: Finding, outcome: Outcome) -> tuple[Status, str] | None:
    """A recorded call has no oracle, so wrong values are judged by the element that the report kept."""
    wrong = finding.old if finding.status is Status.FIXED else finding.new
    if wrong is None or wrong.state is not State.WRONG or wrong.fault:
        return None
    element = wrong.element
    tensor = outcome.of(finding.aspect).tensors.get(wrong.output)
    if element is None or element.expected is None or tensor is None:
        return (
            Status.NOT_CHECKED,
            "not checked: only another release can judge this. Use compare with --calls.",
        )
    tensor = as_real(tensor)
    if len(element.index) != tensor.dim() or not all(
        0 <= at < size for at, size in zip(element.index, tensor.shape, strict=True)
    ):
        return Status.REGRESSED, f"wrong: `{wrong.output}` has the shape {list(tensor.shape)}"
    actual = float(tensor[tuple(element.index)])
    if abs(actual - element.expected) <= (element.tolerance or 0):
        return Status.SAME, "right, in the element that was furthest off"
    return Status.REGRESSED, f"wrong: {actual:.6g} instead of {element.expected:.6g} at {element.index}"


def replay_finding(report: Report, name: str, request: Request, folder: Path) -> tuple[Status, str]:
    replayable = {finding.id: finding for finding in report.findings if finding.case}
    if name not in replayable:
        raise UsageError(
            f"The report has no finding {name!r} with a case.{suggestion(name, replayable)} "
            "`harness report --all` lists the ids."
        )
    finding = replayable[name]
    suites = load_suites([*request.config.suites, *request.suites])
    (spec,) = resolve_targets(request, suites)
    recording = None
    if is_of_a_recording(finding):
        recording = file.load(folder / store.CALLS)
        suites = with_recording(suites, recording, [spec.package or ""])
    case = saved_case(finding, recording)
    if case.op not in suites.labels([spec.package or ""]):
        raise UsageError(f"No suite binds {spec.package} to the op {case.op!r}. Add one with --suite.")
    release = dataclasses.replace(
        install_target(spec, suites, request.index, requires=request.config.requires),
        build_limit=request.build_limit,
    )
    with Pool(suites.paths, resolve_device(request.device), request.architecture) as pool:
        pool.share_recording(recording)
        group = WorkerGroup([pool.worker(release)])
        trial = run_trial(suites, group, case, repeat=True)
        (outcome,) = (
            group.run([0], RunRequest(Packed(case), input_values(case), None)) if recording else [None]
        )

    results = [result for topic, result in trial.results.items() if topic.aspect == finding.aspect]
    shown = [result for result in results if result.status is Status.REGRESSED] or results[:1]
    status = shown[0].status if shown else Status.NOT_CHECKED
    summary = _PREFIXES.get(status, "") + "; ".join(result.summary for result in shown)
    if outcome and status is Status.SAME and not case.input_class.is_strided:
        status, summary = _by_saved_element(finding, outcome) or (status, summary)
    heading = f"{finding.op}({describe(case)}), {finding.aspect}, {finding.input_class}"
    return status, f"{heading}\n{release.title}: {summary}"
