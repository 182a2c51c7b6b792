"""The old and the new target of one run: installed, imported, and described for the report."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

from harness.errors import BrokenRelease
from harness.report.model import Target
from harness.request import Request, resolve_targets
from harness.suite.loading import Suites
from harness.targets import excerpt
from harness.targets.install import install_target
from harness.targets.release import Release
from harness.worker.process import Worker


class Sides:
    def __init__(self, request: Request, suites: Suites) -> None:
        self.request, self.suites = request, suites
        self.specs = resolve_targets(request, suites)
        self.packages = [spec.package or "" for spec in self.specs]
        self.targets = [
            Target(name, side.target) for name, side in zip(self.packages, request.sides, strict=True)
        ]
        self.releases: list[Release] = []
        """Those that installed; none if the new one did not."""
        self.notices: list[str] = []

    @property
    def share_source(self) -> bool:
        return len(self.releases) == 2 and self.packages[0] == self.packages[1]

    def install(self, progress: Callable[[str], None]) -> None:
        for index, (spec, side) in enumerate(zip(self.specs, self.request.sides, strict=True)):
            version = spec.wanted.removeprefix("==")
            progress(f"installing {self.packages[index]} {version}".strip())
            try:
                release = install_target(spec, self.suites, self.request.index, side.pins)
            except BrokenRelease as broken:
                self._update(
                    index, label=Path(spec.place).name if spec.kind != "git" and spec.place else version
                )
                self._broken(index, broken)
            else:
                self.releases.append(release)
                self.notices += release.notices
                self._update(index, label=release.label, version=release.version)
        if self.targets[-1].broken:
            self.releases = []

    def working(self, workers: list[Worker]) -> list[Worker]:
        """The workers whose release imports; none if the new one does not."""
        for worker in workers:
            worker.start()
        found = []
        for index, worker in enumerate(workers, len(self.targets) - len(workers)):
            try:
                worker.ready()
            except BrokenRelease as broken:
                self._broken(index, broken)
                continue
            shims = worker.facts["shims"]
            if excerpt.is_wanted(self.suites.package(worker.release.package)):
                shims = [
                    f"only {worker.release.module} is taken from the release, and nothing is built",
                    *shims,
                ]
            self._update(index, libraries=worker.facts["libraries"], shims=shims)
            found.append(worker)
        return [] if self.targets[-1].broken else found

    def _update(self, index: int, **changes: Any) -> None:
        self.targets[index] = dataclasses.replace(self.targets[index], **changes)

    def _broken(self, index: int, error: BrokenRelease) -> None:
        self._update(index, broken=str(error))
        if index < len(self.targets) - 1:
            self.notices.append(f"{error}\nThe new release was checked alone, against the oracles.")
