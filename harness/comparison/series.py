"""Comparisons of successive releases, each saved as it finishes and none made twice."""

import contextlib
import dataclasses
import re
from pathlib import Path

from harness.common.errors import HarnessError, UsageError, first_line
from harness.common.progress import Progress
from harness.comparison.plan import make_plan
from harness.comparison.reporting import describe_run
from harness.comparison.run import compare
from harness.explain.bisection import between
from harness.model.report import Report
from harness.project.request import PinnedTarget, Request
from harness.report import store
from harness.report.history import record
from harness.report.history.record import History
from harness.targets import git
from harness.targets.install import install_target
from harness.targets.spec import Origin, parse_target
from harness.worker.process import Pool

_SETTINGS = ("harness", "device", "device_name", "seed", "cases", "checks")


class Series:
    def __init__(self, request: Request, progress: Progress) -> None:
        self.request = dataclasses.replace(request, shard=None)
        self.progress = progress
        self.ends = make_plan(self.request)
        if "numerics" not in request.checks or not (self.ends.ops or self.ends.programs):
            raise UsageError("A history needs numerics among its checks, and a suite or a program to check.")
        first, last = self.ends.specs
        later = between(first, last, request)
        start = f"{first.package}{first.wanted}"
        if first.kind is Origin.GIT:  # A saved comparison must not outlive the commit that a branch named.
            start = f"git:{git.commit_of(Path.cwd(), first.wanted)}"
        self.targets = {_label(target): target for target in (start, *later)}
        self.folder = request.out or store.default_folder(self.ends.package, ["history"])
        run = dataclasses.replace(describe_run(self.ends), shard=list(request.shard or ()))
        self.history = History(record.SCHEMA, self.ends.package, list(self.targets), run, bool(request.ops))
        self.interrupted = False

    def run(self) -> History:
        """A shard takes neighbouring pairs, since one pair's new side is the next one's old side."""
        names = self.history.releases
        share, shares = self.history.run.shard or (1, 1)
        pairs = len(names) - 1
        try:
            with Pool(self.ends.suites.paths, self.ends.device, self.request.architecture) as pool:
                for index in range(1 + pairs * (share - 1) // shares, 1 + pairs * share // shares):
                    self._step(names[:index], names[index], pool)
        except KeyboardInterrupt:
            self.interrupted = True
        return self.history

    def _step(self, earlier: list[str], new: str, pool: Pool) -> None:
        """Compare a release with the nearest earlier one that works."""
        skipped = self.history.skipped
        for old in reversed(earlier):
            if old in skipped or new in skipped:
                continue
            # Later pairs inherit what a short pass leaves out, and the first has nothing to inherit.
            first = not set(earlier) - {old, *skipped}
            report = self._saved(old, new, first) or self._compared(old, new, first, pool)
            if report:
                ops = self.history.run.ops  # Recorded ops are known only once their program has run.
                from_scripts = (finding.op for finding in report.findings if finding.place)
                met = dict.fromkeys([*report.run.ops, *from_scripts])
                ops += [op for op in met if op not in ops and self.ends.programs]
                self.history.steps.append(record.step_of(report, old, new, self.history.run.ops))
                return

    def _saved(self, old: str, new: str, first: bool) -> Report | None:
        wanted = self.history.run
        if self.ends.programs:
            return None  # They may have been edited since.
        with contextlib.suppress(HarnessError):
            report = store.load(self.folder / store.default_folder("", [old, new]).name / store.FILE)
            same = all(getattr(report.run, name) == getattr(wanted, name) for name in _SETTINGS)
            whole = set(wanted.ops) <= set(report.run.ops) and not (
                report.unchanged and (first or self.request.full)
            )
            return report if same and whole and report.package == self.history.package else None
        return None

    def _compared(self, old: str, new: str, first: bool, pool: Pool) -> Report | None:
        if not all(self._installs(name) for name in (new, old)):
            return None
        request = dataclasses.replace(
            self.request,
            sides=[PinnedTarget(self.targets[old]), PinnedTarget(self.targets[new])],
            package=self.history.package,
            out=self.folder / store.default_folder("", [old, new]).name,
            explain=False,
            machine_code=False,
            short_pass=not first,
            is_current=False,
        )
        names = self.history.releases
        whole = f"{old} -> {new} (pair {names.index(new)} of {len(names) - 1})"
        comparison = compare(make_plan(request), self.progress.within(whole), pool)
        report = comparison.report
        if comparison.interrupted:
            raise KeyboardInterrupt
        for name, side in ((old, report.old), (new, report.new)):
            if side and side.broken:
                self.history.skipped[name] = first_line(side.broken)
        if {old, new} & self.history.skipped.keys():
            return None
        comparison.save()
        return report

    def _installs(self, name: str) -> bool:
        spec = dataclasses.replace(parse_target(self.targets[name]), package=self.history.package)
        self.progress(f"installing {name}")
        try:
            install_target(spec, self.ends.suites, self.request.index)
        except UsageError:
            raise
        except HarnessError as error:
            self.history.skipped[name] = first_line(str(error))
        return name not in self.history.skipped


def _label(target: str) -> str:
    return re.sub(r"^git:([0-9a-f]{10})[0-9a-f]{30,}$|^.*==", r"\1", target)
