"""The stage that compares the releases' public names."""

import time
from dataclasses import replace

from harness.changes.files import differing_files
from harness.checks.api.diff import changed_at_import, diff_api, no_longer_import
from harness.checks.api.observed import observe
from harness.checks.api.submodules import no_longer_bound
from harness.checks.api.surface import Surface, read_surface
from harness.common.errors import BrokenRelease
from harness.comparison.stage import Context, Results
from harness.report.formatting import counted
from harness.worker.process import Worker

_MOST_SECONDS = 120.0
_SHARE_OF_BUDGET = 0.2
_SECONDS_FOR_SUBMODULES = 30.0
"""Further time, so that a large package's many modules do not use up all of it."""


def compare_api(context: Context, results: Results) -> Results:
    if not results.share_source or "api" not in context.plan.checks:
        return results
    old, new = results.releases
    if old.dependencies == new.dependencies and not any(differing_files(old, new)):
        return results
    context.progress("api: reading the source")
    read = [read_surface(old), read_surface(new)]
    if any(target.broken for target in results.targets):
        return replace(results, findings=(*results.findings, *diff_api(*read)))
    # Workers of their own: what these import must not help, or harm, an op.
    workers = [context.pool.worker(release) for release in results.releases]
    try:
        return _compare(context, results, workers, read)
    finally:
        for worker in workers:
            worker.stop()


def _compare(context: Context, results: Results, workers: list[Worker], read: list[Surface]) -> Results:
    for worker in workers:
        worker.start()
    old_failure, new_failure = map(_import_failure, workers)
    if old_failure or new_failure:
        results = replace(results, findings=(*results.findings, *diff_api(*read)))
        if old_failure:  # It may need a GPU or a library that is not here, and so may the new one.
            reasons = "\n".join(filter(None, [old_failure, new_failure]))
            return replace(results, notices=(*results.notices, f"{reasons}\nThe API was read from source."))
        return replace(results, targets=(results.targets[0], replace(results.targets[1], broken=new_failure)))

    deadline = min(time.monotonic() + _MOST_SECONDS, context.share_of_budget(_SHARE_OF_BUDGET))
    observed = observe(workers, read, deadline, context.progress)
    findings = diff_api(observed.old, observed.new) + no_longer_import(observed.old, observed.broken)
    unbound, untried = no_longer_bound(workers, observed, findings, deadline + _SECONDS_FOR_SUBMODULES)
    findings += unbound
    if not results.workers:  # Else the stage that started those has seen to it.
        findings += changed_at_import(workers[1].release.module, *(each.facts.settings for each in workers))
    notices = list(results.notices)
    if observed.late:
        notices.append(
            f"There was no time to import {counted(observed.late, 'module')}. Their source was read."
        )
    if untried:
        notices.append(
            f"For {counted(untried, 'submodule')}, it is not known whether the package still imports it."
        )
    return replace(results, findings=(*results.findings, *findings), notices=tuple(notices))


def _import_failure(worker: Worker) -> str:
    try:
        worker.ready()
    except BrokenRelease as broken:
        return str(broken)
    return ""
