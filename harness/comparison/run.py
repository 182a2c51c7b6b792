"""Takes a plan through the stages of a comparison, in order, to its report."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

import torch

from harness.common.progress import Progress
from harness.comparison.api_stage import compare_api
from harness.comparison.causes_stage import find_causes
from harness.comparison.coverage_stage import find_unchecked
from harness.comparison.numerics_stage import check_numerics
from harness.comparison.plan import Plan, with_recorded_ops
from harness.comparison.programs_stage import run_programs
from harness.comparison.releases import compare_source, import_releases, install, not_installed
from harness.comparison.reporting import build_report, describe_run
from harness.comparison.reproducers_stage import write_reproducers
from harness.comparison.scripts_stage import settle_script_findings
from harness.comparison.speed_stages import compile_kernels, time_workloads
from harness.comparison.stage import Context, Interrupted, Results, Stage, has_failed, must_stop
from harness.model.report import Report
from harness.report import store
from harness.worker.process import Pool

T = TypeVar("T")
FIRST_STAGES: dict[str, Stage] = {
    "source": compare_source,
    "import": import_releases,
    "api": compare_api,
}
"""They follow the install."""
SEARCH_STAGES: dict[str, Stage] = {"programs": run_programs, "numerics": check_numerics}
"""A gate may run them twice: for the tests nearest to the change, and if those show nothing, for all."""
LAST_STAGES: dict[str, Stage] = {
    "scripts": settle_script_findings,
    "coverage": find_unchecked,
    "reproducers": write_reproducers,
    "compile": compile_kernels,
    "timing": time_workloads,
    "causes": find_causes,
}
_EXPLAINING_STAGES = ("scripts", "reproducers", "causes")
_STOPPED = "The run stopped at the first regression, as --fail-fast asks. There may be others."
_STOPPED_AT_NEAREST = (
    "Only the tests nearest to the change ran, since the gate fails already. --full runs them all."
)
_MARGIN_SECONDS = 4.0
"""Kept back from a budget, up to a tenth of it, for the last step."""


@dataclass(frozen=True)
class Comparison:
    report: Report
    files: dict[str, str | bytes]
    """What goes beside the report, by its path."""
    folder: Path
    interrupted: bool

    def save(self) -> Path:
        return store.save(self.report, self.folder, self.files)


@dataclass
class _Latest:
    """As the last stage left them, so that an interruption loses nothing."""

    plan: Plan
    results: Results
    seconds: dict[str, float] = field(default_factory=dict)


def compare(
    plan: Plan, progress: Progress | None = None, pool: Pool | None = None, started: float | None = None
) -> Comparison:
    """A series of comparisons can share a pool, which saves importing torch again for each.

    A budget counts from `started`, by `time.monotonic`, or else from now.
    """
    budget = plan.request.budget or math.inf
    deadline = (started or time.monotonic()) + budget - min(_MARGIN_SECONDS, budget / 10)
    torch.set_num_threads(1)  # The oracles' tensors are tiny, and the workers need the cores.
    progress = progress or Progress()
    run = describe_run(plan)
    latest = _Latest(plan, not_installed(plan))
    interrupted = False
    try:
        with contextlib.ExitStack() as stack:
            pool = pool or stack.enter_context(
                Pool(plan.suites.paths, plan.device, plan.request.architecture)
            )
            progress, pool.show = progress.with_urgent()
            pool.warm_up()
            with _timed(latest.seconds, "install"):
                latest.results = install(plan, progress)

            run_stages = functools.partial(
                _run_stages, Context(plan, pool, progress, deadline, stack), latest
            )
            pool.share_recording(None)
            run_stages(FIRST_STAGES)
            prepared = latest.results
            run_stages(SEARCH_STAGES)
            if latest.results.defers_tests and not has_failed(latest.plan, latest.results):
                latest.plan, latest.results = replace(plan, starts_with_nearest_tests=False), prepared
                pool.share_recording(None)
                run_stages(SEARCH_STAGES)
            run_stages(LAST_STAGES)
            for worker in latest.results.workers:
                worker.stop()
    except KeyboardInterrupt as interruption:
        interrupted = True
        if isinstance(interruption, Interrupted):
            latest.results = interruption.results

    plan, results, seconds = latest.plan, latest.results, latest.seconds
    if interrupted:
        results = replace(results, unfinished=("The run was interrupted.", *results.unfinished))
    elif must_stop(plan, results) or results.defers_tests:
        reason = _STOPPED if plan.request.fail_fast else _STOPPED_AT_NEAREST
        results = replace(results, unfinished=(reason, *results.unfinished))
    ops = [plan.labels[op.name] for op in plan.ops]
    run = replace(
        run, ops=ops, seconds=round(sum(seconds.values()), 1), stages=seconds, interrupted=interrupted
    )
    report, files = despite_interruption(lambda: build_report(plan, results, run))
    return Comparison(report, files, plan.folder([target.label for target in results.targets]), interrupted)


def _run_stages(context: Context, latest: _Latest, stages: dict[str, Stage]) -> None:
    for name, stage in stages.items():
        if name not in _EXPLAINING_STAGES and must_stop(latest.plan, latest.results):
            continue
        progress = _in_stage(context.progress, latest.plan, name)
        with _timed(latest.seconds, name):
            latest.results = stage(replace(context, plan=latest.plan, progress=progress), latest.results)
        if stage is run_programs and latest.results.recording:
            latest.plan = with_recorded_ops(latest.plan, latest.results.recording)
            context.pool.share_recording(latest.results.recording)
            for worker in latest.results.workers:
                worker.stop()  # They start again with it.


def without_running(plan: Plan) -> Comparison:
    """For a change that edits only documents and comments."""
    notice = "Only documents and comments changed, so nothing was installed or run. --full checks everything."
    results = replace(not_installed(plan), reaches_no_test=True, notices=(notice,))
    report, files = build_report(plan, results, replace(describe_run(plan), ops=[]))
    return Comparison(report, files, plan.folder([target.label for target in results.targets]), False)


def despite_interruption(step: Callable[[], T]) -> T:
    """For the last steps of a run, which hold all that it found. A second interruption does end it."""
    try:
        return step()
    except KeyboardInterrupt:
        return step()


def _in_stage(progress: Progress, plan: Plan, stage: str) -> Progress:
    """With the long stages that are still to come."""
    has_ops = bool(plan.ops or plan.programs)
    is_planned = {
        "programs": bool(plan.programs),
        "numerics": has_ops and "numerics" in plan.checks,
        "timing": has_ops and "performance" in plan.checks,
        "causes": has_ops and plan.request.explain and len(plan.specs) == 2,
    }
    names = [*FIRST_STAGES, *SEARCH_STAGES, *LAST_STAGES]
    return progress.followed_by([name for name in names[names.index(stage) + 1 :] if is_planned.get(name)])


@contextlib.contextmanager
def _timed(seconds: dict[str, float], name: str) -> Iterator[None]:
    started = time.monotonic()
    try:
        yield
    finally:
        seconds[name] = round(seconds.get(name, 0.0) + time.monotonic() - started, 2)
