"""One run, from a request to its report: install, diff, search, time, explain, conclude."""

import contextlib
import dataclasses
import datetime
import math
import platform
import time
from collections.abc import Callable
from pathlib import Path

import torch

import harness
from harness.checks.api.diff import changed_at_import, diff_api, uncovered
from harness.checks.api.surface import read_surface
from harness.checks.numerics.run import findings_of
from harness.checks.own_tests import compare_tests
from harness.checks.performance import findings as performance
from harness.checks.performance.sampling import Sampler, Timed
from harness.checks.performance.workloads import check_names, workloads
from harness.checks.source import diff_source
from harness.comparison.explanations import Explanations, subjects
from harness.comparison.results import Results
from harness.comparison.sides import Sides
from harness.errors import UsageError
from harness.report import pytest_benchmark, store
from harness.report.model import SCHEMA, Finding, Report, Run, Source
from harness.request import Request, resolve_device
from harness.suite.loading import load_suites
from harness.verdict import concluded
from harness.worker.interpreter import REPAIRS
from harness.worker.process import Pool, Worker

# Of what is left of a budget when the step begins. Finding causes gets the rest.
_NUMERICS_SHARE = 0.55
_TIMING_SHARE = 0.85
# Kept back from a budget, up to a tenth of it, for importing torch and for the step that the deadline meets.
_MARGIN_SECONDS = 4.0


class Comparison:
    """Holds what has been found so far, so that an interrupted run still has a report."""

    def __init__(self, request: Request, progress: Callable[[str], None] = lambda _: None) -> None:
        self.request, self.progress = request, progress
        self.began, self.started = datetime.datetime.now(datetime.UTC), time.monotonic()
        self.suites = load_suites([*request.config.suites, *request.suites])
        self.sides = Sides(request, self.suites)
        self.package = next((name for name in self.sides.packages if name != "impl"), "impl")
        self.device = resolve_device(request.device)
        self.results = Results(request, self.suites, self.device, progress)
        self.explanations = Explanations(self.sides, self.device)
        self.checks = [check for check in request.checks if len(request.sides) == 2 or check == "numerics"]
        self.ops = self.suites.select(self.sides.packages, request.ops)
        check_names(request.config, list(self.suites.ops))
        self.notices = list(request.notices)
        if request.pytest and not request.pytest.exists():
            raise UsageError(f"--pytest {request.pytest} does not exist. Give a file or a folder of tests.")
        if not {"numerics", "performance"} & set(self.checks):
            self.ops = []
        elif not self.ops and not request.pytest:
            self.notices.append(
                f"Numerics and speed were not checked: no suite binds {self.package}. "
                "`harness init` starts one."
            )
        if request.shard:
            self.ops = self.ops[request.shard[0] - 1 :: request.shard[1]]
        self.source: Source | None = None
        self.findings: list[Finding] = []
        self.timed: list[Timed] = []
        self.ceilings: dict[str, float] = {}
        self.uncovered: list[str] = []
        self.unfinished: list[str] = []
        self.interrupted = False

    @property
    def folder(self) -> Path:
        folder = store.default_folder(self.package, [target.label for target in self.sides.targets])
        return self.request.out or (
            folder / f"shard-{self.request.shard[0]}" if self.request.shard else folder
        )

    def run(self, shared: Pool | None = None) -> Report:
        """A series of runs can share a pool, which saves importing torch again for each."""
        torch.set_num_threads(1)  # The oracles' tensors are tiny, and the workers need the cores.
        self.sides.install(self.progress)
        budget = self.request.budget or math.inf
        try:
            with contextlib.nullcontext(shared) if shared else Pool(self.suites.paths, self.device) as pool:
                self._steps(pool, time.monotonic() + budget - min(_MARGIN_SECONDS, budget / 10))
        except KeyboardInterrupt:
            self.interrupted = True
            self.unfinished.append("The run was interrupted.")
        return self.report()

    def _steps(self, pool: Pool, deadline: float) -> None:
        def after(share: float) -> float:
            return time.monotonic() + share * (deadline - time.monotonic())

        request = self.request
        workers = [pool.worker(release) for release in self.sides.releases if self.ops or request.pytest]
        self._diff()
        self.progress("starting workers")
        workers = self.sides.working(workers)
        paired = len(workers) == 2
        if paired:
            old, new = (worker.facts["settings"] for worker in workers)
            self.findings += changed_at_import(workers[1].release.module, old, new)
        if workers and request.pytest:
            self._own_tests(workers, request.pytest)
        if workers and self.ops and "numerics" in self.checks:
            share = _NUMERICS_SHARE if "performance" in self.checks else _TIMING_SHARE
            self.results.search(
                self.ops, pool, workers, self.folder, after(share if paired or self.device == "cpu" else 1.0)
            )
            if not (request.ops or request.shard or workers[-1].release.focus):
                ran = {name for search in self.results.searches for name in search.ran}
                self.uncovered = uncovered(read_surface(workers[-1].release), ran)
        for worker in workers:
            worker.stop()
        if workers and request.architecture:  # Two packages have no kernel in common to compare.
            compiled = workers if paired and self.sides.share_source else workers[-1:]
            self.results.compile(pool, compiled, after(_NUMERICS_SHARE if paired else 1.0))
        if paired and "performance" in self.checks:
            self._time(pool, after(_TIMING_SHARE))
        if paired and self.sides.share_source and request.explain:
            found = list(subjects(self.results, self.timed))
            self.explanations.investigate(found, pool, deadline, self.progress)

    def _diff(self) -> None:
        if len(set(self.sides.packages)) > 1 and not self.ops:
            self.unfinished.append("Two different packages share no source or names, and no op was run.")
        if self.sides.share_source:
            self.progress("comparing source")
            if "source" in self.checks:
                self.source = diff_source(*self.sides.releases)
            if "api" in self.checks:
                self.findings += diff_api(*map(read_surface, self.sides.releases))

    def _own_tests(self, workers: list[Worker], path: Path) -> None:
        self.progress("running the package's tests")
        self.findings += (found := compare_tests(workers, path))
        if not any(finding.cases or finding.status == "regressed" for finding in found):
            self.unfinished.append(
                f"No test in {path.name} passed with either release, so they checked nothing."
            )

    def _time(self, pool: Pool, deadline: float) -> None:
        config, (old, new) = self.request.config, self.sides.releases
        for op in (op for op in self.ops if op.name not in self.results.unchanged):
            for name, aspect, case in workloads(op, self.suites, config, self.device):
                self.timed.append(Timed(case, name, aspect, config.thresholds_of(op.name)))
        sampler = Sampler(pool, old, new, self.request.seed, self.request.cold_start)
        sampler.deadline = deadline
        if self.device == "cuda":
            sampler.card = f"GPU-{torch.cuda.get_device_properties().uuid}"
        sampler.measure(self.timed, self.progress)
        self.ceilings = sampler.ceilings
        self.notices += sampler.notices

    def _found(self) -> list[Finding]:
        explained = self.explanations.of
        found = [
            explained(f, search.interpreted) for search in self.results.searches for f in findings_of(search)
        ]
        for timed in self.timed:
            found += map(
                explained, performance.findings(timed, self.ceilings, self.suites.ops[timed.case.op].tf32)
            )
        return performance.in_light_of_results(
            [*found, *self.findings, *map(explained, self.results.compiled)]
        )

    def report(self) -> Report:
        request, results = self.request, self.results
        interpreted = any(search.interpreted for search in results.searches) or any(
            profile["interpreted"] for timed in self.timed for profile in timed.profiles
        )
        repairs = [f"Triton's interpreter: {repair}" for repair in REPAIRS] if interpreted else []
        *old, new = (dataclasses.replace(t, shims=[*t.shims, *repairs]) for t in self.sides.targets)
        run = Run(
            harness=harness.__version__,
            started=self.began.isoformat(timespec="seconds"),
            seconds=round(time.monotonic() - self.started, 1),
            python=platform.python_version(),
            platform=f"{platform.system()} {platform.machine()}",
            device=self.device,
            device_name=torch.cuda.get_device_name() if self.device == "cuda" else "the CPU",
            seed=request.seed,
            cases=request.cases,
            budget=request.budget,
            checks=self.checks,
            ops=[op.name for op in self.ops],
            shard=list(request.shard or ()),
            ceilings=self.ceilings,
            reused=results.reused,
        )
        report = Report(
            SCHEMA,
            self.package,
            "incomplete",
            self._found(),
            new,
            old[0] if old else None,
            run,
            self.source,
            self.uncovered,
            [*self.sides.notices, *self.notices, *results.notices],
            [*self.unfinished, *results.unfinished],
            results.unchanged,
        )
        return concluded(report, request.config)

    def save(self, report: Report) -> Path:
        exports = {f"benchmark-{side}.json": pytest_benchmark.render(report, side) for side in ("old", "new")}
        timed = any(finding.measurement and finding.measurement.samples for finding in report.findings)
        return store.save(report, self.folder, self.explanations.scripts | (exports if timed else {}))
