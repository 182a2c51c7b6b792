"""The stage that checks values and memory: which workers search which op."""

import contextlib
import inspect
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from harness.cases import modes
from harness.cases.case import Case
from harness.checks.api.diff import uncovered
from harness.checks.api.surface import read_surface
from harness.checks.impact_analysis import Impact, analyse_impact
from harness.checks.numerics.drawing import CaseSource
from harness.checks.numerics.execute import WorkerGroup
from harness.checks.numerics.outcome_cache import OutcomeCache, cache_for
from harness.checks.numerics.recorded.variants import Variants
from harness.checks.numerics.run import OpResult, search_all, summarise
from harness.checks.numerics.search import OpSearch
from harness.checks.steering import Steering
from harness.comparison.plan import Plan
from harness.comparison.stage import Context, Interrupted, Results
from harness.errors import HarnessError
from harness.recording.ops import RecordedOp
from harness.report import store
from harness.report.model import Status
from harness.request import Request, default_jobs, usable_gpus
from harness.suite.op import Op
from harness.suite.sources import files_of
from harness.worker.messages import Options

# Of what is left of a budget. The later stages get the rest.
_SHARE_BEFORE_TIMING = 0.55
_SHARE_WITHOUT_TIMING = 0.85


def check_numerics(context: Context, results: Results) -> Results:
    plan = context.plan
    if not (results.workers and plan.ops and "numerics" in plan.checks):
        return results
    ops = [op for op in plan.ops if op.oracle or results.paired or isinstance(op, RecordedOp)]
    without_reference = [
        f"{op.name} has no oracle, so it needs a working release to be compared with."
        for op in plan.ops
        if op not in ops
    ]
    results = replace(results, unfinished=(*results.unfinished, *without_reference))

    caches: list[OutcomeCache | None] = []
    if _may_save_work(plan.request):
        caches = [cache_for(worker, plan.suites.paths) for worker in results.workers]
    groups = _worker_groups(context, results, caches)
    impact = _impact(plan, results)
    steering = Steering(results.workers[-1].release, results.changed)
    lanes: dict[WorkerGroup, list[OpSearch]] = {}
    searches = []
    for op, group in zip(ops, itertools.cycle(groups)):
        source = CaseSource(plan.suites, op, plan.request.seed, plan.request.cases)
        if isinstance(op, RecordedOp):
            source = Variants(plan.suites, op, plan.request.seed, plan.request.cases, group)
        searches.append(OpSearch(source, group, _forms(plan, op), plan.modes, impact, steering))
        lanes.setdefault(group, []).append(searches[-1])

    try:
        search_all(lanes, _saved_cases(plan, results), _deadline(context, results), context.progress)
        for search in searches if plan.request.deep else ():
            context.progress(f"past 2^31 elements: {search.op.name}")
            search.go_deep()
    except KeyboardInterrupt:
        raise Interrupted(_with_searches(plan, results, searches, caches)) from None
    for group in groups[1:]:
        for worker in group.workers:
            worker.stop()
    return _with_uncovered(plan, _with_searches(plan, results, searches, caches))


def _may_save_work(request: Request) -> bool:
    return not (request.full or request.deep or request.cold_start)


def _deadline(context: Context, results: Results) -> float:
    if not results.paired and context.plan.device == "cuda":
        return context.deadline  # No long stage follows.
    if "performance" in context.plan.checks:
        return context.share_of_budget(_SHARE_BEFORE_TIMING)
    return context.share_of_budget(_SHARE_WITHOUT_TIMING)


def _worker_groups(
    context: Context, results: Results, caches: Sequence[OutcomeCache | None]
) -> list[WorkerGroup]:
    """One for each op that is checked at once, spread over the GPUs."""
    count = min(context.plan.request.jobs or default_jobs(), len(context.plan.ops))
    groups = [WorkerGroup(results.workers, caches)]
    for gpu in itertools.islice(itertools.cycle(usable_gpus(context.plan.device)), 1, count):
        workers = [context.pool.worker(worker.release, Options(gpu=gpu)) for worker in results.workers]
        groups.append(WorkerGroup(workers, caches))
    return groups


def _impact(plan: Plan, results: Results) -> Impact | None:
    """None if every op gets the whole search."""
    if not (results.paired and plan.request.short_pass and _may_save_work(plan.request)):
        return None
    old, new = results.workers
    if old.facts.libraries != new.facts.libraries:
        return None
    return analyse_impact(old.release, new.release)


def _forms(plan: Plan, op: Op) -> list[str]:
    """The usual code path, and the others that either side's binding has."""
    forms = [""]
    for package in plan.packages:
        forms += plan.suites.package(package).forms(op.name, plan.device)
    return list(dict.fromkeys(forms))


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


def _with_searches(
    plan: Plan,
    results: Results,
    searches: Sequence[OpSearch],
    caches: Sequence[OutcomeCache | None],
) -> Results:
    summaries = tuple(map(summarise, searches))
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
    unvisited = sum(each.unvisited for each in summaries)
    if unvisited:
        advice = " Raise --budget, or choose ops with --op." if plan.request.budget else ""
        unfinished.append(f"{unvisited} input classes were not visited.{advice}")
    reused = sum(cache.reused for cache in caches if cache)
    return replace(
        results,
        searches=summaries,
        lines=results.lines.union(*(search.lines for search in searches)),
        reused=reused,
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
