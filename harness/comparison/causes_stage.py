"""The stage that finds the hunks behind the findings."""

import itertools
import time
from collections.abc import Iterator
from dataclasses import replace

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from harness.checks.performance import findings as performance
from harness.common.errors import HarnessError, without_credentials
from harness.comparison.stage import Context, Interrupted, Results
from harness.explain.causes import Investigation
from harness.explain.experiments import Subject, is_testable, undone_in
from harness.model.finding import Cause
from harness.model.states import Status
from harness.targets.install import install_target

_SPEED_CHANGES = (Status.REGRESSED, Status.IMPROVED)


def find_causes(context: Context, results: Results) -> Results:
    subjects = list(_subjects(results)) if results.paired and context.plan.request.explain else []
    if not subjects:
        return results
    results = replace(results, causes=_among_pins(context, results, subjects))
    subjects = [each for each in subjects if each.finding.id not in results.causes]
    if not (subjects and results.share_source):
        return results
    old, new = results.releases
    investigation = Investigation(context.plan.suites, context.pool, old, new, context.deadline)
    try:
        investigation.explain(subjects, context.progress)
    except KeyboardInterrupt:
        raise Interrupted(replace(results, causes=results.causes | investigation.causes)) from None
    return replace(results, causes=results.causes | investigation.causes)


def _among_pins(context: Context, results: Results, subjects: list[Subject]) -> dict[str, list[Cause]]:
    """Where the sides pin other packages differently, each is put back in turn."""
    plan = context.plan
    before, after = (
        {canonicalize_name(Requirement(pin).name): pin for pin in side.pins} for side in plan.request.sides
    )
    old, new = results.releases
    trials = [
        (name, plan.specs[1], {**after, name: before.get(name, "")}, before.get(name), after.get(name))
        for name in sorted(before.keys() | after.keys())
        if before.get(name) != after.get(name)
    ]
    if trials and new.is_toolchain:  # It has no hunks to name it by.
        trials.append((canonicalize_name(new.package), plan.specs[0], after, old.version, new.version))
    causes: dict[str, list[Cause]] = {}
    for name, spec, pins, was, now in trials:
        open_subjects = [
            each for each in subjects if each.finding.id not in causes and is_testable(each.finding)
        ]
        if not open_subjects or time.monotonic() > context.deadline:
            break
        context.progress(f"causes: with {name} as it was")
        try:
            kept = list(filter(None, pins.values()))
            release = install_target(
                spec, plan.suites, plan.request.index, kept, plan.request.config.requires
            )
        except HarnessError:
            continue  # These versions do not go together.
        release = replace(release, wants_cuda=new.wants_cuda)
        change = without_credentials(f"{was or 'unpinned'} -> {now or 'unpinned'}")
        for is_speed in (False, True):
            group = [each for each in open_subjects if bool(each.benchmark) == is_speed]
            undone = undone_in(plan.suites, results.workers[0], release, group) if group else []
            causes |= {
                each.finding.id: [Cause(name, change, proven=True)]
                for each in itertools.compress(group, undone)
            }
    return causes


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
    # After the calls, whose experiments are quicker and often have the same answer.
    calls = results.recording.calls_of_scripts() if results.recording else []
    for found in results.from_scripts:
        if found.finding.status is Status.REGRESSED and found.is_gone_in:
            own = [call for call in calls if call.op == found.finding.op] or calls
            ran = frozenset(name for call in own for name in call.ran)
            yield Subject(found.finding, ran, in_script=found.is_gone_in)
    for benchmark in results.benchmarks:
        ran = frozenset(name for profile in benchmark.profiles for name in profile.ran)
        for finding in performance.findings(benchmark, {}, tf32=False):
            if finding.status in _SPEED_CHANGES and finding.measurement:
                yield Subject(finding, ran, benchmark=benchmark)
