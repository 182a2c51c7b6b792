"""The stage that runs the user's programs, and records their calls into the old release."""

from dataclasses import replace

from harness.checks.used_names import check_uses
from harness.common.errors import UsageError
from harness.comparison.scripts_stage import run_script
from harness.comparison.stage import Context, Results, must_stop
from harness.comparison.tests_stage import run_tests
from harness.model.finding import NOT_REPLAYED, Finding, finding_id
from harness.model.states import Kind, Status
from harness.recording import merging
from harness.recording.model import Recording
from harness.targets.release import mentions_cuda
from harness.worker.messages import WorkerOptions
from harness.worker.process import Worker


def run_programs(context: Context, results: Results) -> Results:
    plan = context.plan
    if not plan.programs or not results.workers:
        return results
    release = results.workers[0].release
    if release.is_toolchain:
        for command in plan.programs.scripts:
            results = run_script(context, results, command, _wants_cuda(context, results), None)
        return results
    recording = Recording(plan.package, release.module)
    for saved in plan.recordings:
        if saved.module.partition(".")[0] != release.module.partition(".")[0]:
            raise UsageError(
                f"The recording holds calls into {saved.module}, and the target is {release.title}. "
                "Name that package in the targets, or with --package."
            )
        merging.add(recording, saved)

    workers = program_workers(context, results)
    for command in plan.programs.scripts:
        results = run_script(context, results, command, _wants_cuda(context, results), recording)
    if plan.programs.pytest and not must_stop(plan, results):
        results = run_tests(context, results, workers, recording)

    breaks, usable = check_uses(workers, recording, is_old_side_s=not plan.recordings)
    unfinished = [
        f"{program.name} stopped early: {program.failure}. The calls that it made until then were checked."
        for saved in plan.recordings
        for program in saved.programs
        if program.failure
    ]
    if results.targets[0].broken and any(program.is_script for program in recording.programs):
        unfinished.append(
            "The old release does not import, so there is nothing to compare the script's calls with."
        )
    # A package may also act through torch, or through a dependency that the sides pin differently.
    has_effect = any(each.calls or each.launches for each in results.script_runs) or any(
        each.finding.status is not Status.SAME for each in results.from_scripts
    )
    if not (recording.calls or plan.programs.pytest or has_effect):
        unfinished.append(f"No call into {release.module} was recorded. Does the program use that package?")
    return replace(
        results,
        recording=usable,
        findings=(*results.findings, *breaks, *_unrecorded(usable)),
        unfinished=(*results.unfinished, *unfinished),
    )


def program_workers(context: Context, results: Results) -> list[Worker]:
    wants_cuda = _wants_cuda(context, results)
    releases = (
        replace(each.release, wants_cuda=each.release.wants_cuda or wants_cuda) for each in results.workers
    )
    return [context.pool.worker(release, WorkerOptions(runs_programs=True)) for release in releases]


def _wants_cuda(context: Context, results: Results) -> bool:
    """A program may ask for a GPU where the package itself never does."""
    release = results.workers[0].release
    is_on_host = context.plan.suites.package(release.package).on_host and not release.is_toolchain
    return not is_on_host and mentions_cuda(context.plan.programs.sources())


def _unrecorded(recording: Recording) -> list[Finding]:
    findings = {}
    for each in recording.unrecorded:
        where = (each.op, NOT_REPLAYED, f"at {each.place}")
        name = finding_id(Kind.NUMERICS, each.op, NOT_REPLAYED, "not recorded")
        findings[name] = Finding(
            name, Kind.NUMERICS, *where, Status.NOT_CHECKED, f"not recorded: {each.reason}", expected_gap=True
        )
    return list(findings.values())
