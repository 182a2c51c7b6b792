"""One run, from a request to its report: install, diff, search, time, explain, conclude."""

import contextlib
import dataclasses
import datetime
import itertools
import math
import platform
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import harness
from harness.cases.case import Case
from harness.checks.api.diff import diff_api, uncovered
from harness.checks.api.surface import read_surface
from harness.checks.numerics.run import findings_of, search_all
from harness.checks.numerics.search import OpSearch
from harness.checks.numerics.trial import Trials
from harness.checks.performance import findings as performance
from harness.checks.performance.sampling import Sampler, Timed
from harness.checks.performance.workloads import check_names, workloads
from harness.checks.source import diff_source
from harness.errors import BrokenRelease, HarnessError, UsageError
from harness.report import store
from harness.report.model import SCHEMA, Finding, Report, Run, Source, Target
from harness.request import Request, default_jobs, resolve_device, resolve_targets
from harness.suite.loading import load_suites
from harness.targets.install import Installer
from harness.targets.release import Release
from harness.verdict import concluded
from harness.worker.interpreter import REPAIRS
from harness.worker.process import Pool, Worker

_NUMERICS_SHARE = 0.6
"""Of a budget, when there is timing to do as well."""


class Comparison:
    """Holds what has been found so far, so that an interrupted run still has a report."""

    def __init__(self, request: Request, progress: Callable[[str], None] = lambda _: None) -> None:
        self.request, self.progress = request, progress
        self.began, self.started = datetime.datetime.now(datetime.UTC), time.monotonic()
        self.suites = load_suites([*request.config.suites, *request.suites])
        self.specs = resolve_targets(request, self.suites)
        self.packages = [spec.package or "" for spec in self.specs]
        self.package = next((name for name in self.packages if name != "impl"), "impl")
        self.device = resolve_device(request.device)
        if request.deep and self.device != "cuda":
            raise UsageError("--deep needs a GPU: the interpreter would take days over 2^31 elements.")
        self.checks = [check for check in request.checks if len(self.specs) == 2 or check == "numerics"]
        self.ops = self.suites.select(self.packages, request.ops)
        check_names(request.config, list(self.suites.ops))
        self.notices: list[str] = []
        if not self.ops and {"numerics", "performance"} & set(self.checks):
            self.notices.append(
                f"Numerics and speed were not checked: no suite binds {self.package}. `harness init` starts one."
            )
        if not {"numerics", "performance"} & set(self.checks):
            self.ops = []
        if request.shard:
            self.ops = self.ops[request.shard[0] - 1 :: request.shard[1]]
        self.targets = [
            Target(name, side.target) for name, side in zip(self.packages, request.sides, strict=True)
        ]
        self.releases: list[Release] = []
        self.source: Source | None = None
        self.findings: list[Finding] = []
        self.searches: list[OpSearch] = []
        self.timed: list[Timed] = []
        self.ceilings: dict[str, float] = {}
        self.uncovered: list[str] = []
        self.unfinished: list[str] = []
        self.interrupted = False

    @property
    def folder(self) -> Path:
        folder = store.default_folder(self.package, [target.label for target in self.targets])
        return self.request.out or (
            folder / f"shard-{self.request.shard[0]}" if self.request.shard else folder
        )

    def run(self) -> Report:
        torch.set_num_threads(1)  # The oracles' tensors are tiny, and the workers need the cores.
        self._install()
        deadline = time.monotonic() + (self.request.budget or math.inf)
        try:
            with Pool(self.suites.paths, self.device) as pool:
                workers = [pool.worker(release) for release in self.releases] if self.ops else []
                self._diff()
                workers = self._import(workers)
                if workers and "numerics" in self.checks:
                    share = _NUMERICS_SHARE if "performance" in self.checks and len(workers) == 2 else 1.0
                    self._numerics(pool, workers, time.monotonic() + share * (deadline - time.monotonic()))
                for worker in workers:
                    worker.stop()
                if len(workers) == 2 and "performance" in self.checks:
                    self._performance(pool, deadline)
        except KeyboardInterrupt:
            self.interrupted = True
            self.unfinished.append("The run was interrupted.")
        return self.report()

    def _install(self) -> None:
        for index, (spec, side) in enumerate(zip(self.specs, self.request.sides, strict=True)):
            self.progress(f"installing {self.packages[index]} {spec.wanted.removeprefix('==')}".strip())
            try:
                release = Installer(self.suites.package(self.packages[index]), self.request.index).install(
                    spec, side.pins
                )
            except BrokenRelease as broken:
                self._update(
                    index,
                    label=Path(spec.place).name
                    if spec.kind != "git" and spec.place
                    else spec.wanted.removeprefix("=="),
                )
                self._broken(index, broken)
            else:
                self.releases.append(release)
                self._update(index, label=release.label, version=release.version)
        if self.targets[-1].broken:
            self.releases = []

    def _update(self, index: int, **changes: Any) -> None:
        self.targets[index] = dataclasses.replace(self.targets[index], **changes)

    def _broken(self, index: int, error: BrokenRelease) -> None:
        self._update(index, broken=str(error))
        if index < len(self.targets) - 1:
            self.notices.append(f"{error}\nThe new release was checked alone, against the oracles.")

    def _diff(self) -> None:
        # Two different packages share no files or names to compare.
        if len(self.releases) < 2 or self.packages[0] != self.packages[1]:
            return
        self.progress("comparing source")
        if "source" in self.checks:
            self.source = diff_source(*self.releases)
        if "api" in self.checks:
            self.findings += diff_api(*map(read_surface, self.releases))

    def _import(self, workers: list[Worker]) -> list[Worker]:
        """The workers whose release imports; none if the new one does not."""
        self.progress("starting workers")
        for worker in workers:
            worker.start()
        working = []
        for index, worker in enumerate(workers, len(self.targets) - len(workers)):
            try:
                worker.ready()
            except BrokenRelease as broken:
                self._broken(index, broken)
            else:
                self._update(index, libraries=worker.facts["libraries"], shims=worker.facts["shims"])
                working.append(worker)
        return [] if self.targets[-1].broken else working

    def _numerics(self, pool: Pool, workers: list[Worker], deadline: float) -> None:
        jobs = min(self.request.jobs or default_jobs(), len(self.ops))
        crews = [workers, *([pool.worker(worker.release) for worker in workers] for _ in range(jobs - 1))]
        for op, trials in zip(self.ops, itertools.cycle([Trials(self.suites, crew) for crew in crews])):
            # A form is another way to run on the CPU, such as kernels through the interpreter.
            forms = [
                name for package in self.packages for name in self.suites.package(package).forms(op.name)
            ]
            forms = ["", *dict.fromkeys(forms)] if self.device == "cpu" else [""]
            if op.oracle or len(workers) == 2:
                self.searches.append(OpSearch(trials, op, forms, self.request.seed, self.request.cases))
            else:
                self.unfinished.append(
                    f"{op.name} has no oracle, so it needs a working release to be compared with."
                )
        search_all(self.searches, self._saved_cases(), deadline, self.progress)
        for worker in itertools.chain(*crews):
            worker.stop()
        for search in self.searches if self.request.deep else ():
            self.progress(f"past 2^31 elements: {search.op.name}")
            search.go_deep()
        if not (self.request.ops or self.request.shard or workers[-1].release.focus):
            self.uncovered = uncovered(
                read_surface(workers[-1].release), {n for s in self.searches for n in s.ran}
            )

    def _saved_cases(self) -> list[Case]:
        """What failed in the report that this one replaces."""
        with contextlib.suppress(HarnessError, KeyError, TypeError, ValueError):
            earlier = store.load(self.folder / store.FILE)
            if (
                earlier.run.seed != self.request.seed
                or earlier.run.cases != self.request.cases
                or earlier.run.budget
            ):
                return [
                    Case.from_json(f.case) for f in earlier.findings if f.case and f.status == "regressed"
                ]
        return []

    def _performance(self, pool: Pool, deadline: float) -> None:
        config = self.request.config
        for op in self.ops:
            for name, aspect, case in workloads(op, self.suites, config, self.device):
                self.timed.append(Timed(case, name, aspect, config.thresholds_of(op.name)))
        sampler = Sampler(
            pool, self.releases[0], self.releases[1], self.request.seed, self.request.cold_start
        )
        sampler.deadline = deadline
        if self.device == "cuda":
            sampler.card = f"GPU-{torch.cuda.get_device_properties().uuid}"
        sampler.measure(self.timed, self.progress)
        self.ceilings = sampler.ceilings
        self.notices += sampler.notices

    def _found(self) -> list[Finding]:
        found = [finding for search in self.searches for finding in findings_of(search)]
        for timed in self.timed:
            found += performance.findings(timed, self.ceilings, self.suites.ops[timed.case.op].tf32)
        return performance.in_light_of_results([*found, *self.findings])

    def report(self) -> Report:
        request, unfinished = self.request, list(self.unfinished)
        if unvisited := sum(search.unvisited for search in self.searches):
            advice = " Raise --budget, or choose ops with --op." if request.budget else ""
            unfinished.append(f"{unvisited} input classes were not visited.{advice}")
        interpreted = any(s.interpreted for s in self.searches) or any(
            p["interpreted"] for t in self.timed for p in t.profiles
        )
        repairs = [f"Triton's interpreter: {repair}" for repair in REPAIRS] if interpreted else []
        *old, new = (dataclasses.replace(target, shims=[*target.shims, *repairs]) for target in self.targets)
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
            self.notices,
            unfinished,
        )
        return concluded(report, request.config)
