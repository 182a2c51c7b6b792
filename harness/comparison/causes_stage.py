"""The stage that finds the hunks behind the findings."""

from collections.abc import Iterator
from dataclasses import replace

from harness.checks.performance import findings as performance
from harness.comparison.stage import Context, Interrupted, Results
from harness.explain.causes import Investigation
from harness.explain.experiments import Subject
from harness.report.model import Status

_SPEED_CHANGES = (Status.REGRESSED, Status.IMPROVED)


def find_causes(context: Context, results: Results) -> Results:
    if not (results.paired and results.share_source and context.plan.request.explain):
        return results
    subjects = list(_subjects(results))
    if not subjects:
        return results
    old, new = results.releases
    investigation = Investigation(context.plan.suites, context.pool, old, new, context.deadline)
    try:
        investigation.explain(subjects, context.progress)
    except KeyboardInterrupt:
        raise Interrupted(replace(results, causes=investigation.causes)) from None
    return replace(results, causes=investigation.causes)


def _subjects(results: Results) -> Iterator[Subject]:
    for search in results.searches:
        for finding in search.findings:
            if finding.status not in (Status.REGRESSED, Status.FIXED) or not finding.case:
                continue
            basis = search.bases[finding.id]
            if not basis.hung:  # Each experiment would wait for it again.
                yield Subject(finding, basis.ran, topic=basis.topic, flaky=search.flaky)
        for finding in results.compiled:
            if finding.op == search.op and finding.status in _SPEED_CHANGES and search.largest:
                yield Subject(finding, search.ran, compiled=search.largest.case())
    for benchmark in results.benchmarks:
        ran = frozenset(name for profile in benchmark.profiles for name in profile.ran)
        for finding in performance.findings(benchmark, {}, tf32=False):
            if finding.status in _SPEED_CHANGES and finding.measurement:
                yield Subject(finding, ran, benchmark=benchmark)
