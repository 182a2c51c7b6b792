"""`harness bisect`."""

import argparse
import dataclasses
import tempfile
from pathlib import Path

from harness.cli.compare import request_from
from harness.cli.progress import progress
from harness.common.errors import UsageError
from harness.model.report import Report
from harness.model.states import Kind, Status
from harness.project.request import PinnedTarget, Request
from harness.report import store
from harness.report.formatting import printable


def bisect(options: argparse.Namespace) -> int:
    if options.good and not options.bad and not options.report and Path(options.good).exists():
        options.report = Path(options.good)
        options.good = None
    if bool(options.good) != bool(options.bad) or not (options.good or options.report):
        raise UsageError("Give GOOD and BAD, or a saved report with --report PATH.")
    saved = store.locate(options.report) if options.report else None

    with progress() as say, tempfile.TemporaryDirectory() as scratch:
        from harness.comparison import run
        from harness.comparison.plan import make_plan
        from harness.explain import bisection
        from harness.worker.process import Pool

        def compared(request: Request, title: str) -> Path:
            plan = make_plan(dataclasses.replace(request, out=Path(tempfile.mkdtemp(dir=scratch))))
            comparison = run.compare(plan, say.within(title).without_news(), pool)
            if comparison.interrupted:
                raise KeyboardInterrupt
            return comparison.save()

        report = store.load(saved) if saved else None
        good, bad = bisection.ends_of(report) if report and not options.good else (options.good, options.bad)
        request = request_from(options, [PinnedTarget(good), PinnedTarget(bad)])
        if report:
            request = _as_in(report, request)
        ends = make_plan(request)
        steps = bisection.between(ends.specs[0], ends.specs[1], request)
        with Pool(ends.suites.paths, ends.device, request.architecture) as pool:
            found = bisection.Bisection(request, options.finding, compared, _tell).first_bad(steps, saved)
    if len(found) > 1:
        print(f"The first bad one is one of {', '.join(found)}.")
        return 3
    print(f"The first bad one is {found[0]}.")
    return 0


def _as_in(report: Report, request: Request) -> Request:
    """With the report's package, and the checks that found its regressions."""
    kinds = {finding.kind for finding in report.findings if finding.status is Status.REGRESSED}
    checks = {*request.checks, *(str(kind) for kind in kinds & {Kind.API, Kind.PERFORMANCE})}
    return dataclasses.replace(request, package=request.package or report.package, checks=sorted(checks))


def _tell(text: str) -> None:
    print(printable(text), flush=True)
