"""The stage that checks values and memory: it queues the ops, has them searched, and gathers the results."""

import contextlib
import functools
import inspect
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from harness.cases import modes
from harness.cases.case import Case, specs
from harness.checks.api.diff import uncovered
from harness.checks.api.surface import read_surface
from harness.common.errors import HarnessError
from harness.common.progress import time_left
from harness.comparison.plan import Plan
from harness.comparison.search_processes import Job, search_in_processes
from harness.comparison.searching import Searched, Searcher, SearchSettings
from harness.comparison.stage import Context, Interrupted, Results, must_stop
from harness.model.states import Status
from harness.project.request import default_jobs, usable_gpus
from harness.recording.ops import RecordedOp
from harness.report import store
from harness.report.formatting import listed
from harness.search.op_result import OpResult
from harness.search.seeds.drawn import DrawnSeeds
from harness.search.work_queue import SearchProgress, WorkQueue
from harness.suite.files import files_of
from harness.suite.tensors import Data, Floats
from harness.worker.wire import Packed

# Of what is left of a budget. The later stages get the rest.
_SHARE_BEFORE_TIMING = 0.55
_SHARE_WITHOUT_TIMING = 0.85
_JOBS_IN_ONE_PROCESS = 2
_LEAST_OPS_FOR_A_PROCESS = 3
"""Starting one takes about as long as searching two ops."""


def check_numerics(context: Context, results: Results) -> Results:
    plan = context.plan
    if not (results.workers and plan.ops and "numerics" in plan.checks):
        return results
    ops = [op.name for op in plan.ops if op.oracle or results.paired or isinstance(op, RecordedOp)]
    without_reference = [
        f"{op.name} has no oracle, so it needs a working release to be compared with."
        for op in plan.ops
        if op.name not in ops
    ]
    results = replace(results, unfinished=(*results.unfinished, *without_reference))

    searched = _search(context, results, ops)
    results = _with_searches(plan, results, searched)
    if searched.interrupted:
        raise Interrupted(results)
    return _with_uncovered(plan, results)


def _search(context: Context, results: Results, ops: list[str]) -> Searched:
    """With a result for each of the ops, in their order."""
    plan = context.plan
    processes = _gpus_by_process(plan, len(ops))
    # A budget is shared between all ops from the start.
    settings = _settings(context, results, ops, interleaves=len(processes) == 1 or bool(plan.request.budget))
    if settings.interleaves:
        queue = WorkQueue(sorted(ops, key=lambda name: not _is_in_a_script(plan, name)))
    else:
        queue = WorkQueue(sorted(ops, key=lambda name: _likely_work(plan, name), reverse=True))
    watch = _watcher(context, len(ops), "regressed" if results.paired else "is wrong")
    searcher = Searcher(settings, plan.suites, results.workers, results.changed)
    if len(processes) == 1:
        fails = functools.partial(plan.fails, results.targets[-1].version)
        searched = searcher.search(queue.take, processes[0], watch, fails if plan.request.fail_fast else None)
    else:
        releases = [worker.release for worker in results.workers]
        shared = (list(plan.suites.paths), plan.device, plan.request.architecture, context.pool.recording)
        jobs = [Job(settings, gpus, releases, *shared, results.changed is not None) for gpus in processes]
        searched = search_in_processes(jobs, queue, watch)
    by_op = {each.op: each for each in searched.ops}
    return replace(searched, ops=tuple(by_op.get(name) or searcher.not_begun(name) for name in ops))


def _gpus_by_process(plan: Plan, ops: int) -> list[list[str]]:
    """For each process that is to search: a GPU for each op that it searches at once."""
    request = plan.request
    jobs = max(min(request.jobs or default_jobs(), ops), 1)
    gpus = list(itertools.islice(itertools.cycle(usable_gpus(plan.device)), jobs))
    # A deep case needs the whole of a GPU's memory, and only one process can stop all ops at once.
    if jobs <= _JOBS_IN_ONE_PROCESS or request.deep or request.only_cases or request.fail_fast:
        return [gpus]
    count = max(min(jobs, ops // _LEAST_OPS_FOR_A_PROCESS), 1)
    return [gpus[index::count] for index in range(count)]


def _settings(context: Context, results: Results, ops: list[str], interleaves: bool) -> SearchSettings:
    plan = context.plan
    request = plan.request
    same_libraries = (
        results.paired and results.workers[0].facts.libraries == results.workers[1].facts.libraries
    )
    return SearchSettings(
        plan.packages,
        request.seed,
        request.cases,
        list(plan.modes),
        _deadline(context, results),
        interleaves,
        reuses_outcomes=request.may_save_work,
        allows_short_pass=request.may_save_work and request.short_pass and same_libraries,
        with_old_bugs=[op for op in ops if plan.wants_old_bugs(op)],
        goes_deep=request.deep,
        saved=[Packed(case) for case in _saved_cases(plan, results)],
        only=[Packed(case) for case in request.only_cases],
    )


def _is_in_a_script(plan: Plan, name: str) -> bool:
    op = plan.suites.ops[name]
    return isinstance(op, RecordedOp) and bool(op.in_scripts)


def _likely_work(plan: Plan, name: str) -> tuple[bool, int]:
    """The longest ops must start first. A backward pass and each tensor's layouts add kernels to compile."""
    op = plan.suites.ops[name]
    args = op.calls[0] if isinstance(op, RecordedOp) else DrawnSeeds(plan.suites, op, 0, 1).example()
    tensors = [spec for spec in specs(args).values() if not isinstance(spec, Data)]
    return any(isinstance(spec, Floats) and spec.grad for spec in tensors), len(tensors)


def _watcher(context: Context, ops: int, verb: str) -> Callable[[SearchProgress], None]:
    started = time.monotonic()

    def watch(progress: SearchProgress) -> None:
        if progress.ops:
            cases, visited, planned, _ = map(sum, zip(*progress.ops.values(), strict=True))
            planned = planned * ops // len(progress.ops)  # Those still in the queue are taken to be alike.
            running = [context.plan.labels[op] for op, each in progress.ops.items() if each.is_running]
            names = f"{listed(running, 2)}, " if running else ""
            context.progress(f"numerics: {names}{cases} cases{time_left(started, visited, planned)}")
        for result in progress.regressed:
            first = next(finding for finding in result.findings if finding.status is Status.REGRESSED)
            words = f"{first.aspect}, {first.input_class}: {first.summary}"
            context.progress.found(f"{context.plan.labels[result.op]} {verb}: {words}")

    context.progress("numerics: starting")
    return watch


def _deadline(context: Context, results: Results) -> float:
    if not results.paired and context.plan.device == "cuda":
        return context.deadline  # No long stage follows.
    if "performance" in context.plan.checks:
        return context.share_of_budget(_SHARE_BEFORE_TIMING)
    return context.share_of_budget(_SHARE_WITHOUT_TIMING)


def _saved_cases(plan: Plan, results: Results) -> list[Case]:
    """What failed in the report that this one replaces, unless the same cases will come up anyway."""
    with contextlib.suppress(HarnessError, KeyError, TypeError, ValueError, msgspec.ValidationError):
        earlier = store.load(plan.folder([target.label for target in results.targets]) / store.FILE)
        same_cases = (earlier.run.seed, earlier.run.cases) == (plan.request.seed, plan.request.cases)
        if earlier.run.budget or not same_cases:
            return [
                Case.from_json(f.case)
                for f in earlier.findings
                # A recorded case has its values in the earlier recording.
                if f.case and f.status is Status.REGRESSED and f.op not in plan.suites.recorded
            ]
    return []


def _with_searches(plan: Plan, results: Results, searched: Searched) -> Results:
    summaries = searched.ops
    notices = list(results.notices)
    eager = [each.op for each in summaries if each.kept_eager]
    if eager and modes.COMPILED not in plan.modes:
        notices.append(
            f"The results of {', '.join(eager)} were checked without the package's own torch.compile. "
            "Add --modes compile to check them with it."
        )
    if not results.paired and any(each.op in plan.suites.recorded for each in summaries):
        notices.append(
            "Recorded calls have no oracle. With one release, only their strides, their gradients and "
            "their use of memory are checked."
        )
    unfinished = [*results.unfinished, *_suite_mistakes(plan, summaries)]
    unfinished += [
        f"The search of {plan.labels[each.op]} ended early, on a bug in kernel-harness "
        f"({each.engine_error}). Please report it."
        for each in summaries
        if each.engine_error
    ]
    unvisited = sum(each.unvisited for each in summaries)
    if unvisited and not must_stop(plan, replace(results, searches=summaries)):
        advice = " Raise --budget, or choose ops with --op." if plan.request.budget else ""
        unfinished.append(f"{unvisited} kinds of input were not tried.{advice}")
    return replace(
        results,
        searches=summaries,
        marks=results.marks.union(*(search.marks for search in summaries)),
        reused=searched.reused,
        notices=tuple(notices),
        unfinished=tuple(unfinished),
    )


def _suite_mistakes(plan: Plan, searches: Sequence[OpResult]) -> Iterator[str]:
    """A project's own suite is written for the project as it is. A built-in one covers many releases."""
    own = [path.resolve() for path in (*plan.request.config.suites, *plan.request.suites)]
    helpers = {file for path in own for file in files_of(path)}
    calls = plan.suites.package(plan.packages[-1]).calls
    for search in searches:
        code = getattr(inspect.unwrap(calls[search.op]), "__code__", None)
        if search.op in plan.suites.recorded or (code and Path(code.co_filename) not in helpers):
            continue
        label = plan.labels[search.op]
        if search.is_absent and plan.request.is_current:
            reason = next(each.summary for each in search.findings if each.status is Status.NOT_CHECKED)
            yield f"The suite's op {label} ran on no release: {reason}. Mend its binding, or remove it."
        elif search.returned_nothing:
            yield f"The suite's binding of {label} returns nothing to compare. Make it return the result."


def _with_uncovered(plan: Plan, results: Results) -> Results:
    """The public functions that no op ran, if every op had its turn."""
    release = results.workers[-1].release
    if plan.request.ops or plan.request.shard or release.focus:
        return results
    ran = {name for search in results.searches for name in search.ran}
    return replace(results, uncovered=tuple(uncovered(read_surface(release), ran)))
