"""Runs all of a commit's tests once, so that later changes to it find its results in the cache."""

import math

from harness.common.errors import HarnessError
from harness.common.progress import Progress
from harness.comparison.plan import Plan
from harness.comparison.programs_stage import program_workers
from harness.comparison.releases import import_releases, install
from harness.comparison.stage import Context
from harness.comparison.tests_stage import tests_request
from harness.programs.base_cache import cache_for
from harness.programs.checkout_code import CheckoutCode
from harness.programs.pytest_run import TestRun
from harness.programs.reach import reach_of_tests
from harness.programs.selection import Selection
from harness.recording.model import Recording
from harness.report.formatting import counted
from harness.worker.messages import TestState
from harness.worker.process import Pool


def fill_cache(plan: Plan, progress: Progress) -> str:
    """`plan` has that commit as its one target. Returns what was done, in words."""
    if not plan.programs.pytest or not plan.request.may_save_work or plan.device != "cpu":
        return "There is nothing to cache: only the results of tests are, on the CPU and without --full."
    with Pool(plan.suites.paths, plan.device, plan.request.architecture) as pool:
        pool.warm_up()
        context = Context(plan, pool, progress, math.inf)
        results = import_releases(context, install(plan, progress))
        if not results.workers:
            raise HarnessError(results.targets[0].broken)
        (worker,) = program_workers(context, results)
        request = tests_request(plan, results)
        code = CheckoutCode(plan.programs.with_existing_tests().test_paths, worker.release.module)
        selection = Selection(
            reach_of_tests(code, None, []), None, cache_for(worker, request, code, plan.suites.paths)
        )
        run = TestRun(worker, request, progress)
        if not selection.fill(run, Recording(plan.package, worker.release.module)):
            reason = (
                run.problem
                or "the cache is read-only, or some tests are in no Python file of the test folders"
            )
            return f"The results of the tests were not cached: {reason}."
    ran = sum(run.state(test) is not TestState.LEFT_OUT for test in run.collected)
    return f"The cache has the results of {counted(ran, 'test')} for this commit."
