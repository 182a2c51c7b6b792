"""Runs a saved finding's case again, on any target."""

from typing import Any

from harness.cases.case import Case, describe
from harness.cases.layouts import GRADIENT_LAYOUTS, INPUT_LAYOUTS
from harness.cases.tensors import input_values
from harness.checks.numerics.trial import Trials
from harness.errors import UsageError, suggestion
from harness.report import codec
from harness.report.model import Report, Status
from harness.request import Request, resolve_device, resolve_targets
from harness.suite.loading import load_suites
from harness.suite.op import DTYPES
from harness.targets.install import install_target
from harness.worker.process import Pool


def _case_from(saved: dict[str, Any]) -> Case:
    """Whatever is wrong with it shows here, and not later as a suite's mistake or a release's."""
    codec.read(Case, saved, "case")
    case = Case.from_json(saved)
    layouts = {case.input_class.inputs, case.input_class.gradient}
    if case.dtype not in DTYPES or not layouts <= {"", *INPUT_LAYOUTS, *GRADIENT_LAYOUTS}:
        raise ValueError(case)
    input_values(case)
    return case


def replay_finding(report: Report, name: str, request: Request) -> tuple[Status, str]:
    replayable = {finding.id: finding for finding in report.findings if finding.case}
    if not (finding := replayable.get(name)) or not finding.case:
        raise UsageError(
            f"The report has no finding {name!r} with a case.{suggestion(name, replayable)} "
            "`harness report --all` lists the ids."
        )
    try:
        case = _case_from(finding.case)
    except (codec.Mismatch, AttributeError, KeyError, TypeError, ValueError, RuntimeError):
        raise UsageError(
            f"The case of {name} is damaged, or is from a later version. Produce the report again."
        ) from None
    suites = load_suites([*request.config.suites, *request.suites])
    (spec,) = resolve_targets(request, suites)
    suites.select([spec.package or ""], [case.op])
    release = install_target(spec, suites, request.index)
    with Pool(suites.paths, resolve_device(request.device)) as pool:
        trial = Trials(suites, [pool.worker(release)]).run(case, repeat=True)
    results = [result for (_, aspect, _), result in trial.results.items() if aspect == finding.aspect]
    wrong = [result for result in results if result.status == "regressed"]
    status: Status = "regressed" if wrong else results[0].status if results else "not-checked"
    word = {"regressed": "wrong: ", "not-checked": "not checked: "}.get(status, "")
    said = "; ".join(result.summary for result in wrong or results[:1])
    return (
        status,
        f"{case.op}({describe(case)}), {finding.aspect}, {finding.input_class}\n{release.title}: "
        f"{word}{said}",
    )
