"""Searches some of a comparison's ops in this process: which workers take which op."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from harness.cases.case import Case
from harness.checks.changed_lines import ChangedLines
from harness.checks.impact_analysis import Impact
from harness.checks.numerics.drawing import CaseSource
from harness.checks.numerics.execute import WorkerGroup
from harness.checks.numerics.outcome_cache import OutcomeCache, cache_for
from harness.checks.numerics.recorded.variants import Variants
from harness.checks.numerics.run import OpResult, Tally, search_all, summarise
from harness.checks.numerics.search import OpSearch
from harness.checks.steering import Steering
from harness.comparison.plan import Plan
from harness.recording.ops import RecordedOp
from harness.suite.op import Op
from harness.worker.messages import Options
from harness.worker.process import Worker


@dataclass(frozen=True)
class Share:
    """The work of one process, as plain data."""

    ops: Sequence[str]
    gpus: Sequence[str]
    """One for each op that is searched at once; "" is the first GPU, or none."""
    changed: ChangedLines | None
    impact: Impact | None
    """None if every op gets the whole search."""
    saved: Sequence[Case]
    """Cases to try first."""
    deadline: float


@dataclass(frozen=True)
class Searched:
    ops: tuple[OpResult, ...] = ()
    reused: int = 0
    interrupted: bool = False


def search_share(
    plan: Plan, workers: Sequence[Worker], share: Share, watch: Callable[[Tally], None]
) -> Searched:
    caches: list[OutcomeCache | None] = []
    if plan.request.may_save_work:
        caches = [cache_for(worker, plan.suites.paths) for worker in workers]
    groups = [WorkerGroup(workers, caches)]
    for gpu in share.gpus[1:]:
        more = [worker.pool.worker(worker.release, Options(gpu=gpu)) for worker in workers]
        groups.append(WorkerGroup(more, caches))

    steering = Steering(workers[-1].release, share.changed)
    lanes: dict[WorkerGroup, list[OpSearch]] = {}
    searches = []
    for name, group in zip(share.ops, itertools.cycle(groups)):
        op = plan.suites.ops[name]
        source = CaseSource(plan.suites, op, plan.request.seed, plan.request.cases)
        if isinstance(op, RecordedOp):
            source = Variants(plan.suites, op, plan.request.seed, plan.request.cases, group)
        searches.append(OpSearch(source, group, _forms(plan, op), plan.modes, share.impact, steering))
        lanes.setdefault(group, []).append(searches[-1])

    interrupted = False
    try:
        if plan.request.only_cases:
            for search in searches:
                search.run_only([case for case in plan.request.only_cases if case.op == search.op.name])
        else:
            search_all(lanes, share.saved, share.deadline, watch)
        for search in searches if plan.request.deep else ():
            search.go_deep()
    except KeyboardInterrupt:
        interrupted = True
    else:
        for group in groups[1:]:
            for worker in group.workers:
                worker.stop()
    reused = sum(cache.reused for cache in caches if cache)
    return Searched(tuple(map(summarise, searches)), reused, interrupted)


def _forms(plan: Plan, op: Op) -> list[str]:
    """The usual code path, and the others that either side's binding has."""
    forms = [""]
    for package in plan.packages:
        forms += plan.suites.package(package).forms(op.name, plan.device)
    return list(dict.fromkeys(forms))
