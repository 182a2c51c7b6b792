"""One run, from a request to its report: install, diff, search, time, explain, conclude."""

import contextlib
import dataclasses
import datetime
import importlib.util
import itertools
import math
import platform
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import harness
from harness.cases import modes
from harness.cases.case import Case
from harness.checks.api.diff import changed_at_import, diff_api, uncovered
from harness.checks.api.surface import read_surface
from harness.checks.compiled import compare_compiled
from harness.checks.numerics.kept import Kept, kept_for
from harness.checks.numerics.ledger import BUGS
from harness.checks.numerics.run import findings_of, search_all
from harness.checks.numerics.search import OpSearch
from harness.checks.numerics.trial import Trials
from harness.checks.own_tests import compare_tests
from harness.checks.performance import findings as performance
from harness.checks.performance.sampling import Sampler, Timed
from harness.checks.performance.workloads import check_names, workloads
from harness.checks.reach import reach
from harness.checks.source import diff_source
from harness.errors import BrokenRelease, HarnessError, UsageError
from harness.explain.causes import Investigation
from harness.explain.experiments import Subject
from harness.explain.reproducer import reproducer
from harness.report import pytest_benchmark, store
from harness.report.model import SCHEMA, Cause, Finding, Report, Run, Source, Target
from harness.request import Request, default_jobs, like_cards, resolve_device, resolve_targets
from harness.suite.loading import load_suites
from harness.targets import excerpt
from harness.targets.install import install_target
from harness.targets.release import Release
from harness.verdict import concluded
from harness.worker.interpreter import REPAIRS
from harness.worker.process import Pool, Worker

# Of what is left of a budget when the step begins. Finding causes gets the rest.
_NUMERICS_SHARE = 0.55
_TIMING_SHARE = 0.85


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
        self.modes = [modes.OPT_IN[name] for name in request.modes]
        if self.device != "cuda" and set(self.modes) & set(modes.NEED_GPU):
            raise UsageError("--modes graph and stream need a GPU. Here, choose from autocast and compile.")
        self.checks = [check for check in request.checks if len(self.specs) == 2 or check == "numerics"]
        self.ops = self.suites.select(self.packages, request.ops)
        check_names(request.config, list(self.suites.ops))
        self.notices = list(request.notices)
        if request.pytest and not request.pytest.exists():
            raise UsageError(f"--pytest {request.pytest} does not exist. Give a file or a folder of tests.")
        if not self.ops and not request.pytest and {"numerics", "performance"} & set(self.checks):
            self.notices.append(
                f"Numerics and speed were not checked: no suite binds {self.package}. `harness init` "
                "starts one."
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
        self.kept: list[Kept | None] = []
        self.timed: list[Timed] = []
        self.ceilings: dict[str, float] = {}
        self.uncovered: list[str] = []
        self.unfinished: list[str] = []
        self.causes: dict[str, list[Cause]] = {}
        self.scripts: dict[str, str] = {}
        """Reproducers, by their path under the report's folder."""
        self.interrupted = False

    @property
    def folder(self) -> Path:
        folder = store.default_folder(self.package, [target.label for target in self.targets])
        return self.request.out or (
            folder / f"shard-{self.request.shard[0]}" if self.request.shard else folder
        )

    @property
    def unchanged(self) -> list[str]:
        """The ops that got a short pass."""
        return [s.op.name for s in self.searches if s.reach and s.ran and not s.unvisited]

    def run(self, shared: Pool | None = None) -> Report:
        """A series of runs can share a pool, which saves importing torch again for each."""
        torch.set_num_threads(1)  # The oracles' tensors are tiny, and the workers need the cores.
        self._install()
        deadline = time.monotonic() + (self.request.budget or math.inf)
        try:
            with contextlib.nullcontext(shared) if shared else Pool(self.suites.paths, self.device) as pool:
                workers = (
                    [pool.worker(release) for release in self.releases]
                    if self.ops or self.request.pytest
                    else []
                )
                self._diff()
                workers = self._import(workers)
                if workers and self.request.pytest:
                    self._own_tests(workers, self.request.pytest)
                if workers and self.ops and "numerics" in self.checks:
                    share = _NUMERICS_SHARE if "performance" in self.checks else _TIMING_SHARE
                    self._numerics(pool, workers, self._share(deadline, share if len(workers) == 2 else 1.0))
                for worker in workers:
                    worker.stop()
                if len(workers) == 2 and self.packages[0] == self.packages[1] and self.request.architecture:
                    self._compile(pool, self._share(deadline, _NUMERICS_SHARE))
                if len(workers) == 2 and "performance" in self.checks:
                    self._performance(pool, self._share(deadline, _TIMING_SHARE))
                if len(workers) == 2 and self.request.explain and self.packages[0] == self.packages[1]:
                    self._explain(pool, deadline)
        except KeyboardInterrupt:
            self.interrupted = True
            self.unfinished.append("The run was interrupted.")
        return self.report()

    @staticmethod
    def _share(deadline: float, share: float) -> float:
        return time.monotonic() + share * (deadline - time.monotonic())

    def save(self, report: Report) -> Path:
        exports = {f"benchmark-{side}.json": pytest_benchmark.render(report, side) for side in ("old", "new")}
        timed = any(finding.measurement and finding.measurement.samples for finding in report.findings)
        return store.save(report, self.folder, self.scripts | (exports if timed else {}))

    def _install(self) -> None:
        for index, (spec, side) in enumerate(zip(self.specs, self.request.sides, strict=True)):
            self.progress(f"installing {self.packages[index]} {spec.wanted.removeprefix('==')}".strip())
            try:
                release = install_target(spec, self.suites, self.request.index, side.pins)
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
                self.notices += release.notices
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
        if len(set(self.packages)) > 1 and not self.ops:
            self.unfinished.append("Two different packages share no source or names, and no op was run.")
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
                excerpted = excerpt.is_wanted(self.suites.package(worker.release.package))
                only = f"only {worker.release.module} is taken from the release, and nothing is built"
                shims = [only] * excerpted + worker.facts["shims"]
                self._update(index, libraries=worker.facts["libraries"], shims=shims)
                working.append(worker)
        if len(working) == 2:
            self.findings += changed_at_import(
                working[1].release.module, *(w.facts["settings"] for w in working)
            )
        return [] if self.targets[-1].broken else working

    def _numerics(self, pool: Pool, workers: list[Worker], deadline: float) -> None:
        jobs = min(self.request.jobs or default_jobs(), len(self.ops))
        cards = itertools.cycle(like_cards(self.device))
        crews = [workers] + [
            [pool.worker(worker.release, card=card) for worker in workers]
            for card in itertools.islice(cards, 1, jobs)
        ]
        full = self.request.full or self.request.deep or self.request.cold_start
        self.kept = [] if full else [kept_for(worker, self.suites.paths) for worker in workers]
        lanes = [Trials(self.suites, crew, self.kept) for crew in crews]
        for op, trials in zip(self.ops, itertools.cycle(lanes)):
            named = [self.suites.package(package).forms(op.name, self.device) for package in self.packages]
            forms = ["", *dict.fromkeys(itertools.chain(*named))]
            if op.oracle or len(workers) == 2:
                self.searches.append(
                    OpSearch(trials, op, forms, self.request.seed, self.request.cases, self.modes)
                )
            else:
                self.unfinished.append(
                    f"{op.name} has no oracle, so it needs a working release to be compared with."
                )
        alike = len(workers) == 2 and self.targets[0].libraries == self.targets[1].libraries
        if alike and self.request.short_pass and not full:
            reached = reach(*self.releases)
            for search in self.searches:
                search.reach = reached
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

    def _own_tests(self, workers: list[Worker], path: Path) -> None:
        self.progress("running the package's tests")
        self.findings += (found := compare_tests(workers, path))
        if not any(finding.cases or finding.status == "regressed" for finding in found):
            self.unfinished.append(
                f"No test in {path.name} passed with either release, so they checked nothing."
            )

    def _compile(self, pool: Pool, deadline: float) -> None:
        """Only what ran changed code, or on another Triton, can have come out differently."""
        old, new = (target.libraries.get("triton") for target in self.targets)
        changed = {file.path for file in (self.source or diff_source(*self.releases)).files if not file.noise}
        affected = [
            s
            for s in self.searches
            if s.largest and not s.reach and (old != new or changed & {n.split("::")[0] for n in s.ran})
        ]
        if affected and old != new:
            self.notices.append(
                f"Triton differs ({old} against {new}) and there is no GPU here. The kernels were "
                "compiled and "
                "interpreted; the run-time behaviour of the compiled kernels was not checked."
            )
        architecture = self.request.architecture
        workers = [
            pool.worker(release, compile_for=int(architecture.removeprefix("sm_")))
            for release in self.releases
        ]
        for search in affected:
            assert search.largest
            if time.monotonic() > deadline:
                self.unfinished.append(f"Not every kernel was compiled for {architecture}. Raise --budget.")
                break
            self.progress(f"compiling for {architecture}: {search.op.name}")
            threshold = self.request.config.thresholds_of(search.op.name)["spills"]
            found = compare_compiled(workers, search.largest, architecture, threshold)
            self.findings += [f for f in found if f.kind in self.checks]
        for worker in workers:
            worker.stop()

    def _performance(self, pool: Pool, deadline: float) -> None:
        config = self.request.config
        for op in (op for op in self.ops if op.name not in self.unchanged):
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

    def _explain(self, pool: Pool, deadline: float) -> None:
        subjects = [
            Subject(finding, search.ledger.shown[finding.id][1].ran, topic=search.ledger.shown[finding.id][0])
            for search in self.searches
            for finding in findings_of(search)
            if finding.status in ("regressed", "fixed") and not search.ledger.shown[finding.id][1].hung
        ]
        subjects += [
            Subject(
                finding, frozenset(name for profile in timed.profiles for name in profile["ran"]), timed=timed
            )
            for timed in self.timed
            for finding in performance.findings(timed, {}, tf32=False)
            if finding.status in ("regressed", "improved") and finding.measurement
        ]
        if subjects:
            investigation = Investigation(self.suites, pool, self.releases[0], self.releases[1], deadline)
            self.causes = investigation.causes
            investigation.explain(subjects, self.progress)

    def _explained(self, finding: Finding, interpreted: bool = False) -> Finding:
        finding = dataclasses.replace(finding, cause=self.causes.get(finding.id, []))
        if finding.status not in BUGS or not finding.case:
            return finding
        release = self.releases[0 if finding.status == "fixed" else -1]
        package = self.suites.package(release.package)
        # A script from a GPU run must also work for a reader who has none.
        triton = interpreted or (self.device == "cuda" and importlib.util.find_spec("triton") is not None)
        if script := reproducer(
            self.suites.ops[finding.op], package, release.module, finding, release.title, triton
        ):
            name = f"{store.REPRODUCERS}/{finding.id.replace('.', '_').replace('-', '_')[:200]}.py"
            self.scripts[name] = script
            return dataclasses.replace(finding, reproducer=name)
        return finding

    def _found(self) -> list[Finding]:
        found = [
            self._explained(f, search.interpreted) for search in self.searches for f in findings_of(search)
        ]
        for timed in self.timed:
            found += map(
                self._explained,
                performance.findings(timed, self.ceilings, self.suites.ops[timed.case.op].tf32),
            )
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
            reused=sum(kept.reused for kept in self.kept if kept),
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
            self.unchanged,
        )
        return concluded(report, request.config)
