"""From a comparison's results to its report, and the files that go beside it."""

import datetime
import platform
from dataclasses import replace
from pathlib import Path

import torch

import harness
from harness.checks.performance import findings as performance
from harness.comparison.plan import Plan
from harness.comparison.stage import Results
from harness.device.cards import CARDS
from harness.model.finding import Finding
from harness.model.report import SCHEMA, Program, Report, Run
from harness.model.states import Status, Verdict
from harness.project.verdict import concluded
from harness.recording import file
from harness.report import pytest_benchmark, store


def describe_run(plan: Plan) -> Run:
    """As it is about to start."""
    request = plan.request
    return Run(
        harness=harness.__version__,
        started=datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        python=platform.python_version(),
        platform=f"{platform.system()} {platform.machine()}",
        device=plan.device,
        device_name=torch.cuda.get_device_name() if plan.device == "cuda" else "the CPU",
        seed=request.seed,
        cases=request.cases,
        budget=request.budget,
        checks=list(plan.checks),
        ops=[plan.labels[op.name] for op in plan.ops],
        shard=list(request.shard or ()),
    )


def build_report(plan: Plan, results: Results, run: Run) -> tuple[Report, dict[str, str | bytes]]:
    """The report, and the texts of the files beside it by their paths."""
    files: dict[str, str | bytes] = {}
    if results.recording and results.recording.calls:
        files[store.CALLS] = file.to_bytes(results.recording)
    findings = []
    for found in _all_findings(plan, results):
        finding = plan.labelled(replace(found, cause=results.causes.get(found.id, found.cause)))
        script = results.scripts.get(found.id)
        if script:
            name = finding.id.replace(".", "_").replace("-", "_")[:200]
            finding = replace(finding, reproducer=f"{store.REPRODUCERS}/{name}.py")
            files[finding.reproducer] = script
        findings.append(finding)

    targets = results.targets
    if _was_emulated(results) or (
        plan.device == "cpu" and any(each.launches for each in results.script_runs)
    ):
        architecture = plan.request.architecture
        run = replace(run, card=f"{CARDS[architecture].name} ({architecture})")
    report = Report(
        SCHEMA,
        plan.package,
        Verdict.INCOMPLETE,
        findings,
        new=targets[-1],
        old=targets[0] if len(targets) == 2 else None,
        run=replace(run, ceilings=results.ceilings, reused=results.reused + results.cached_tests),
        source=results.source,
        # The tests that were left out would have made ops of more functions.
        uncovered=[] if results.unreached_tests else list(results.uncovered),
        notices=[*plan.notices, *results.notices],
        unfinished=list(results.unfinished),
        unchanged=[plan.labels[op] for op in results.unchanged],
        program=_program(plan, results),
        changed_lines=len(results.changed.changes)
        if results.changed and results.unchecked is not None
        else None,
        unchecked=list(results.unchecked or ()),
        unreached_tests=results.unreached_tests,
        reaches_nothing=results.reaches_no_test and not run.ops and not _program(plan, results),
    )
    report = concluded(report, plan.request.config)
    if any(finding.measurement and finding.measurement.samples for finding in findings):
        files |= {f"benchmark-{side}.json": pytest_benchmark.render(report, side) for side in ("old", "new")}
    return report, files


def _program(plan: Plan, results: Results) -> Program | None:
    """The user's scripts, and where they first make each call."""
    is_the_question = bool(plan.request.programs.scripts) and not plan.request.config.fails_unchecked
    runs = list(results.script_runs)
    recording = results.recording
    if recording is None or not any(each.is_script for each in recording.programs):
        return Program([each.name for each in runs], {}, runs=runs, is_the_question=True) if runs else None
    scripts = [each for each in recording.programs if each.is_script]
    has_tests = len(scripts) < len(recording.programs)
    places: dict[str, str] = {}
    for call in recording.calls_of_scripts():
        places.setdefault(call.op, call.place)
    # A constant that the script reads itself may only ever meet Python's numbers, which no trace holds.
    names = tuple(f"{each.name}{mark}" for each in scripts for mark in ":,")
    called = {use.path for use in recording.uses if use.arguments is not None}
    constants: dict[str, str] = {}
    for use in recording.uses:
        is_read = use.path not in called and (not has_tests or Path(use.place).name.startswith(names))
        if is_read and results.changed and results.changed.may_have_another_value(use.path):
            constants.setdefault(use.path, use.place)
    return Program(
        [each.name for each in scripts],
        constants | places,
        is_whole=not any(each.failure for each in scripts),
        unchecked=list(constants),
        changed=[each.op for each in results.searches if each.changed_script_calls],
        runs=runs,
        is_the_question=is_the_question,
    )


def _all_findings(plan: Plan, results: Results) -> list[Finding]:
    findings = [finding for search in results.searches for finding in search.findings]
    from_scripts: dict[str, Finding] = {}
    for each in results.from_scripts:  # One script may be given twice, with other arguments.
        earlier = from_scripts.get(each.finding.id)
        if earlier is None or (
            each.finding.status is Status.REGRESSED and earlier.status is not Status.REGRESSED
        ):
            from_scripts[each.finding.id] = each.finding
    findings += from_scripts.values()
    for benchmark in results.benchmarks:
        findings += performance.findings(benchmark, results.ceilings, plan.suites.ops[benchmark.case.op].tf32)
    return performance.in_light_of_results([*findings, *results.findings, *results.compiled])


def _was_emulated(results: Results) -> bool:
    profiles = [profile for benchmark in results.benchmarks for profile in benchmark.profiles]
    return any(search.emulated for search in results.searches) or any(each.emulated for each in profiles)
