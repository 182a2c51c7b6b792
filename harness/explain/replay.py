"""Runs a saved finding's case again, on any target."""

from harness.cases.case import Case, describe
from harness.checks.numerics.trial import Trials
from harness.errors import UsageError, suggestion
from harness.report.model import Report, Status
from harness.request import Request, resolve_device, resolve_targets
from harness.suite.loading import load_suites
from harness.targets.install import install_target
from harness.worker.process import Pool


def replay_finding(report: Report, name: str, request: Request) -> tuple[Status, str]:
    replayable = {finding.id: finding for finding in report.findings if finding.case}
    if not (finding := replayable.get(name)) or not finding.case:
        raise UsageError(
            f"The report has no finding {name!r} with a case.{suggestion(name, replayable)} "
            "`harness report --all` lists the ids."
        )
    try:
        case = Case.from_json(finding.case)
    except (KeyError, TypeError, ValueError):
        raise UsageError(f"The case of {name} is damaged. Produce the report again.") from None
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
