"""One process's part of the search: it sets up workers and caches, and searches the ops that it takes."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from harness.changes.coverage import Coverage
from harness.changes.impact import Impact, analyse_impact
from harness.model.finding import Finding
from harness.search.change_hints import ChangeHints
from harness.search.op_result import OpResult, summarise
from harness.search.op_search import OpSearch
from harness.search.runner import Runner
from harness.search.seeds import seeds_of
from harness.search.work_queue import Scheduler, SearchProgress, TakeOp
from harness.suite.loading import Suites
from harness.trial.execute import WorkerGroup
from harness.trial.outcome_cache import OutcomeCache, cache_for
from harness.worker.messages import WorkerOptions
from harness.worker.process import Worker
from harness.worker.wire import Packed


@dataclass(frozen=True)
class SearchSettings:
    """Plain data, since each searching process gets a copy."""

    packages: list[str]
    seed: int
    cases: int
    modes: list[str]
    deadline: float
    interleaves: bool
    """See `Scheduler`."""
    reuses_outcomes: bool
    allows_short_pass: bool
    with_old_bugs: list[str]
    """The ops whose old bugs are looked for."""
    goes_deep: bool
    saved: list[Packed]
    """Cases to try first."""
    only: list[Packed]
    """Cases to run in place of the search."""


@dataclass(frozen=True)
class Searched:
    ops: tuple[OpResult, ...] = ()
    reused: int = 0
    interrupted: bool = False


class Searcher:
    def __init__(
        self, settings: SearchSettings, suites: Suites, workers: Sequence[Worker], changed: Coverage | None
    ) -> None:
        self._settings = settings
        self._suites = suites
        self._workers = workers
        self._change = ChangeHints(workers[-1].release, changed)
        self._caches: list[OutcomeCache | None] = []

    def search(
        self,
        take: TakeOp,
        gpus: Sequence[str],
        watch: Callable[[SearchProgress], None],
        stops_at: Callable[[Finding], bool] | None = None,
    ) -> Searched:
        """`gpus` has one for each op that is searched at once; "" is the first GPU, or none."""
        settings = self._settings
        if settings.reuses_outcomes:
            self._caches = [cache_for(worker, self._suites.paths) for worker in self._workers]
        groups = [WorkerGroup(self._workers, self._caches)]
        for gpu in gpus[1:]:
            more = [worker.pool.worker(worker.release, WorkerOptions(gpu=gpu)) for worker in self._workers]
            groups.append(WorkerGroup(more, self._caches))

        scheduler = Scheduler(take, self._begin, settings.deadline, settings.interleaves, stops_at)
        searches = scheduler.searches
        interrupted = False
        try:
            if settings.only:
                for name in iter(take, None):
                    searches.append(self._begin(name, groups[0]))
                    searches[-1].run_only([each.case() for each in settings.only if each.case().op == name])
            else:
                scheduler.run(groups, watch)
            if settings.goes_deep:  # It was asked for by name, so ops that a budget left out get it too.
                searches += [self._begin(name, groups[0]) for name in iter(take, None)]
                for search in searches:
                    search.go_deep()
        except KeyboardInterrupt:
            interrupted = True
        else:
            for group in groups[1:]:
                for worker in group.workers:
                    worker.stop()
        reused = sum(cache.reused for cache in self._caches if cache)
        return Searched(tuple(map(summarise, searches)), reused, interrupted)

    def not_begun(self, name: str) -> OpResult:
        """For an op that was still in the queue when the search ended. It says that nothing ran."""
        return summarise(self._begin(name, WorkerGroup(self._workers, [])))

    @functools.cached_property
    def _impact(self) -> Impact | None:
        releases = (worker.release for worker in self._workers)
        return analyse_impact(*releases) if self._settings.allows_short_pass else None

    def _begin(self, name: str, group: WorkerGroup) -> OpSearch:
        settings = self._settings
        suites = self._suites
        seeds = seeds_of(suites, suites.ops[name], settings.seed, settings.cases, group)
        old_cache = self._caches[0] if len(self._caches) == 2 else None
        runner = Runner(seeds, group, name in settings.with_old_bugs, old_cache)
        # The usual code path, and the others that either side's binding has.
        others = (
            form for each in settings.packages for form in suites.package(each).forms(name, group.device)
        )
        saved = [each.case() for each in settings.saved if each.case().op == name]
        paths = ["", *dict.fromkeys(others)]
        return OpSearch(runner, paths, settings.modes, self._impact, self._change, saved)
