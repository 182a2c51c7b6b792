"""The part of a run that checks results: which workers search which op, and what is then compiled."""

import contextlib
import itertools
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from harness.cases import modes
from harness.cases.case import Case
from harness.checks.compiled import compare_compiled
from harness.checks.numerics.kept import Kept, kept_for
from harness.checks.numerics.run import search_all
from harness.checks.numerics.search import OpSearch
from harness.checks.numerics.trial import Trials
from harness.checks.reach import reach
from harness.errors import HarnessError, UsageError
from harness.report import store
from harness.report.model import Finding
from harness.request import Request, default_jobs, like_cards
from harness.suite.loading import Suites
from harness.suite.op import Op
from harness.worker.process import Pool, Worker


class Results:
    def __init__(
        self, request: Request, suites: Suites, device: str, progress: Callable[[str], None]
    ) -> None:
        self.request, self.suites, self.progress = request, suites, progress
        self.modes = [modes.OPT_IN[name] for name in request.modes]
        if device != "cuda" and request.deep:
            raise UsageError("--deep needs a GPU: the interpreter would take days over 2^31 elements.")
        if device != "cuda" and set(self.modes) & set(modes.NEED_GPU):
            raise UsageError("--modes graph and stream need a GPU. Here, choose from autocast and compile.")
        self.architecture = int(request.architecture.removeprefix("sm_") or 0)
        self.searches: list[OpSearch] = []
        self.compiled: list[Finding] = []
        self.notices: list[str] = []
        self._unfinished: list[str] = []
        self._kept: list[Kept | None] = []

    @property
    def unchanged(self) -> list[str]:
        """The ops that got a short pass."""
        return [s.op.name for s in self.searches if s.reach and s.ran and not s.unvisited]

    @property
    def reused(self) -> int:
        return sum(kept.reused for kept in self._kept if kept)

    @property
    def unfinished(self) -> list[str]:
        unvisited = sum(search.unvisited for search in self.searches)
        advice = " Raise --budget, or choose ops with --op." if self.request.budget else ""
        return self._unfinished + [f"{unvisited} input classes were not visited.{advice}"] * bool(unvisited)

    def search(
        self, ops: Sequence[Op], pool: Pool, workers: list[Worker], folder: Path, deadline: float
    ) -> None:
        request, releases = self.request, [worker.release for worker in workers]
        cards = itertools.cycle(like_cards(pool.device))
        further = itertools.islice(cards, 1, min(request.jobs or default_jobs(), len(ops)))
        crews = [workers, *([pool.worker(release, card=card) for release in releases] for card in further)]
        full = request.full or request.deep or request.cold_start
        self._kept = [] if full else [kept_for(worker, self.suites.paths) for worker in workers]
        alike = len(workers) == 2 and workers[0].facts["libraries"] == workers[1].facts["libraries"]
        reached = reach(*releases) if alike and request.short_pass and not full else None
        lanes = [Trials(self.suites, crew, self._kept) for crew in crews]
        for op, trials in zip(ops, itertools.cycle(lanes)):
            if not op.oracle and len(workers) == 1:
                self._unfinished.append(
                    f"{op.name} has no oracle, so it needs a working release to be compared with."
                )
                continue
            named = (self.suites.package(release.package).forms(op.name, pool.device) for release in releases)
            forms = ["", *dict.fromkeys(itertools.chain(*named))]
            self.searches.append(OpSearch(trials, op, forms, request.seed, request.cases, self.modes))
            self.searches[-1].reach = reached
        search_all(self.searches, self._saved_cases(folder), deadline, self.progress)
        for search in self.searches if request.deep else ():
            self.progress(f"past 2^31 elements: {search.op.name}")
            search.go_deep()
        for worker in itertools.chain(*crews):
            worker.stop()
        if (eager := [s.op.name for s in self.searches if s.kept_eager]) and modes.COMPILED not in self.modes:
            self.notices.append(
                f"The results of {', '.join(eager)} were checked without the package's own torch.compile. "
                "Add --modes compile to check them with it."
            )

    def _saved_cases(self, folder: Path) -> list[Case]:
        """What failed in the report that this one replaces, unless the same cases will come up anyway."""
        with contextlib.suppress(HarnessError, KeyError, TypeError, ValueError):
            earlier = store.load(folder / store.FILE)
            if earlier.run.budget or (earlier.run.seed, earlier.run.cases) != (
                self.request.seed,
                self.request.cases,
            ):
                return [
                    Case.from_json(f.case) for f in earlier.findings if f.case and f.status == "regressed"
                ]
        return []

    def compile(self, pool: Pool, workers: list[Worker], deadline: float) -> None:
        """Each interpreted op's largest case, unless the change cannot reach the op."""
        cases = [search.largest for search in self.searches if search.largest and not search.reach]
        old, new = (workers[side].facts["libraries"].get("triton") for side in (0, -1))
        if cases and old != new:
            self.notices.append(
                f"Triton differs ({old} against {new}) and there is no GPU here. The kernels were compiled "
                "and interpreted; the run-time behaviour of the compiled kernels was not checked."
            )
        architecture = self.request.architecture
        compilers = [pool.worker(worker.release, compile_for=self.architecture) for worker in workers]
        for case in cases:
            if time.monotonic() > deadline:
                self._unfinished.append(f"Not every kernel was compiled for {architecture}. Raise --budget.")
                break
            self.progress(f"compiling for {architecture}: {case.op}")
            threshold = self.request.config.thresholds_of(case.op)["spills"]
            found = compare_compiled(compilers, case, architecture, threshold)
            self.compiled += [f for f in found if f.kind in self.request.checks]
        for compiler in compilers:
            compiler.stop()
