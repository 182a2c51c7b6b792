"""The part of the programs' stage that runs a project's own tests."""

import os
import tempfile
from dataclasses import replace
from pathlib import Path

import msgspec

from harness.changes.impact import Impact, analyse_impact, names_by_distance
from harness.checks.used_names import check_uses
from harness.common.errors import UsageError
from harness.comparison.plan import Plan
from harness.comparison.stage import Context, Interrupted, Results
from harness.model.states import Status
from harness.programs import base_tests
from harness.programs.base_cache import cache_for
from harness.programs.checkout_code import CheckoutCode
from harness.programs.edits import Checkouts, checkouts
from harness.programs.nearest import nearest_tests
from harness.programs.pytest_run import TestRun, run_together
from harness.programs.reach import reach_of_tests
from harness.programs.selection import Selection, StaleCache, without_unreached_calls
from harness.programs.tests import TestComparison
from harness.recording import merging
from harness.recording.model import Program, Recording
from harness.report.formatting import counted, listed
from harness.worker.messages import RunTests
from harness.worker.process import Worker

_SHARE_FOR_FIRST_RUN = 0.4
_SHARE_IN_ALL = 0.6
"""Of what is left of a budget. The difference is for confirming failures, and the ops get the rest."""


def run_tests(context: Context, results: Results, workers: list[Worker], recording: Recording) -> Results:
    """Their calls into the old release are added to `recording`."""
    plan = context.plan
    context.progress("tests: collecting")
    request = tests_request(plan, results)
    pair = checkouts(*plan.specs) if len(workers) == 2 and plan.request.is_current else None
    impact = _impact(plan, results)
    selection, defers_tests = _selection(plan, workers, request, impact, pair)
    results = replace(results, defers_tests=defers_tests)
    made = Recording(recording.package, recording.module)
    deadline = context.share_of_budget(_SHARE_IN_ALL)
    tests = _comparison(context, workers, request)
    try:
        try:
            _run(tests, selection, made, deadline)
        except StaleCache:
            selection = impact = None
            results = replace(results, defers_tests=False)
            made = Recording(recording.package, recording.module)
            tests = _comparison(context, workers, request)
            _run(tests, None, made, deadline)
        for cached, is_current in selection.cached_recordings() if selection else ():
            _add(made, without_unreached_calls(cached, impact) if impact else cached, workers, is_current)
        unreached = {file: list(names) for file, names in selection.left_out.items()} if selection else {}
        is_base_late = pair is not None and _consult_base(context, tests, pair, unreached, made)
    except KeyboardInterrupt:
        raise Interrupted(
            replace(results, findings=(*results.findings, *tests.confirmed_regressions()))
        ) from None
    merging.add(recording, without_unreached_calls(made, impact) if impact else made)
    recording.programs.append(Program("the tests", is_script=False, end=len(recording.calls)))
    if is_base_late or any(run.is_late for run in tests.runs):
        reason = "The budget ran out before the tests had finished. Raise --budget, or choose tests with -k."
        results = replace(results, unfinished=(*results.unfinished, reason))
    return _with_tests(results, tests, selection, has_calls=bool(recording.calls))


def tests_request(plan: Plan, results: Results) -> RunTests:
    saves_time = plan.device == "cpu" and results.workers[0].release.wants_cuda and not plan.request.full
    return RunTests(list(plan.programs.with_existing_tests().pytest), os.getcwd(), saves_time)


def _impact(plan: Plan, results: Results) -> Impact | None:
    """None unless tests may be left out. The ops that `--op` names must be recorded, reached or not."""
    request = plan.request
    if (
        not (results.paired and request.may_save_work and request.short_pass and request.is_current)
        or request.ops
    ):
        return None
    old, new = results.workers
    is_alike = (old.facts.libraries, old.facts.settings) == (new.facts.libraries, new.facts.settings)
    return analyse_impact(old.release, new.release) if is_alike else None


def _selection(
    plan: Plan, workers: list[Worker], request: RunTests, impact: Impact | None, pair: Checkouts | None
) -> tuple[Selection | None, bool]:
    """With whether it leaves out tests that the change can reach."""
    if not (len(workers) == 2 and plan.request.may_save_work and request.arguments):
        return None, False
    old, new = workers
    edits = pair.edits if pair else []
    try:
        code = CheckoutCode(plan.programs.with_existing_tests().test_paths, old.release.module)
        chosen = reached = reach_of_tests(code, impact, edits)
        if plan.starts_with_nearest_tests:
            chosen = nearest_tests(reached, code, names_by_distance(old.release, new.release), edits)
        cache = cache_for(old, request, code, plan.suites.paths)
        return Selection(chosen, impact, cache), chosen is not reached
    except (OSError, RecursionError, UsageError):  # The tests' source cannot all be read, so they all run.
        return None, False


def _comparison(context: Context, workers: list[Worker], request: RunTests) -> TestComparison:
    deadline = context.share_of_budget(_SHARE_FOR_FIRST_RUN)
    return TestComparison([TestRun(worker, request, context.progress, deadline) for worker in workers])


def _run(tests: TestComparison, selection: Selection | None, recording: Recording, deadline: float) -> None:
    if selection:
        selection.run(tests.old, tests.new, recording)
    else:
        run_together([(run, None if side else recording) for side, run in enumerate(tests.runs)])
    for run in tests.runs:
        run.deadline = deadline
    if selection:
        selection.confirm(tests.old, tests.new)
    tests.confirm()


def _with_tests(
    results: Results, tests: TestComparison, selection: Selection | None, has_calls: bool
) -> Results:
    findings = list(tests.findings())
    notices = []
    unfinished = []
    run = tests.new
    unreached = sum(sum(each.values()) for each in selection.left_out.values()) if selection else 0
    if tests.left_out:
        notices.append(
            f"Without a GPU, {tests.left_out} of {counted(len(run.collected), 'test')} were left out: "
            "smaller parameter sets of the same functions had used up their time. --full runs them all."
        )
    if run.dropped_options:
        notices.append(f"pytest ran without {listed(run.dropped_options)}, which no installed plugin knows.")
    has_nothing_to_run = bool(unreached) and not (run.collected or run.problem or run.is_late)
    has_checked = any(each.cases or each.status is Status.REGRESSED for each in findings)
    if not (has_checked or has_nothing_to_run or run.is_late) and (run.problem or not has_calls):
        reason = f" pytest said: {run.problem}" if run.problem else ""
        which = "that the change can reach " if unreached else ""
        unfinished.append(f"No test {which}passed with either release, so they checked nothing.{reason}")
    return replace(
        results,
        marks=tests.judged_marks(),
        findings=(*results.findings, *findings),
        notices=(*results.notices, *notices),
        unfinished=(*results.unfinished, *unfinished),
        cached_tests=selection.reused if selection else 0,
        unreached_tests=0 if results.defers_tests else unreached,
        reaches_no_test=has_nothing_to_run,
    )


def _consult_base(
    context: Context,
    tests: TestComparison,
    pair: Checkouts,
    unreached: dict[str, list[str]],
    recording: Recording,
) -> bool:
    """Whether the budget ran out meanwhile."""
    plan = context.plan
    workers = [run.worker for run in tests.runs]
    from_base = Recording(recording.package, recording.module)
    with tempfile.TemporaryDirectory() as scratch:
        base = base_tests.find(
            pair,
            recording.module,
            plan.request.programs,
            plan.programs,
            Path(scratch).resolve(),
            bool(tests.failing_on_both),
        )
        if base is None:
            return False
        request = RunTests(
            base.arguments, str(base.folder), tests.new.request.saves_time, unreached=unreached
        )
        runs = [TestRun(workers[0], request, context.progress, tests.new.deadline)]
        if plan.request.runs_removed_tests:
            request = msgspec.structs.replace(request, tolerates_lost_names=True)
            runs.append(TestRun(workers[1], request, context.progress, tests.new.deadline))
        if base.is_unedited and set(tests.failing_on_both) <= tests.old.collected.keys():
            tests.consult_unedited_base(runs[0])
        else:
            tests.consult_base(runs[0], runs[1] if runs[1:] else None, from_base)
    _add(recording, from_base, workers, is_current=False)
    return any(run.is_late for run in runs)


def _add(recording: Recording, part: Recording, workers: list[Worker], is_current: bool) -> None:
    """The change may have updated its tests for a name that it moved. If so, a lost name is no break here."""
    if not is_current:
        usable = (
            check_uses(workers, part, is_old_side_s=True)[1]
            if part.calls
            else Recording(part.package, part.module)
        )
        part = msgspec.structs.replace(usable, uses=[])
    merging.add(recording, part)
