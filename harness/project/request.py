"""What a comparison is asked to do, and what that resolves to on this machine."""

import dataclasses
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from packaging.utils import canonicalize_name

from harness.cases.case import Case
from harness.common.choices import BUILD_LIMIT, CHECKS, STEPS
from harness.common.errors import UsageError
from harness.device import cards
from harness.project.config import Config
from harness.project.programs import Programs
from harness.suite.loading import Suites
from harness.targets.index import Index
from harness.targets.install import package_named_by
from harness.targets.spec import Origin, Spec, parse_target


@dataclass(frozen=True)
class PinnedTarget:
    target: str
    pins: Sequence[str] = ()


@dataclass(frozen=True)
class Request:
    sides: Sequence[PinnedTarget]
    """The old and the new target, or one to check alone."""
    config: Config = field(default_factory=Config)
    package: str | None = None
    suites: Sequence[Path] = ()
    ops: Sequence[str] = ()
    checks: Sequence[str] = CHECKS
    device: str = "auto"
    seed: int = 0
    cases: int = 2
    budget: float | None = None
    index: Index = field(default_factory=Index)
    out: Path | None = None
    shard: tuple[int, int] | None = None
    jobs: int | None = None
    programs: Programs = field(default_factory=Programs)
    steps: int = STEPS
    """A script is stopped after this many optimizer steps."""
    architecture: str = cards.DEFAULT
    build_limit: float = BUILD_LIMIT
    """The card that the CPU device answers as."""
    machine_code: bool = True
    """Whether kernels that ran on the CPU device are also compiled for that card."""
    reproducers: bool = True
    notices: Sequence[str] = ()
    deep: bool = False
    cold_start: bool = False
    explain: bool = True
    full: bool = False
    """No short pass for ops that the change cannot reach, and no outcomes from earlier runs."""
    short_pass: bool = True
    finds_old_bugs: bool = True
    """Whether cases on which the releases agree are still held to their references.

    A gate has no use for that.
    """
    fail_fast: bool = False
    is_current: bool = True
    """False for a step of a history or a bisection, which may predate the ops of the project's suite."""
    runs_removed_tests: bool = False
    """Whether the base's tests that the change removed are run against the new release."""
    modes: Sequence[str] = ()
    only_cases: Sequence[Case] = ()
    """If there are any, they are run in place of the search."""

    @property
    def may_save_work(self) -> bool:
        return not (self.full or self.deep or self.cold_start)


def resolve_targets(request: Request, suites: Suites) -> list[Spec]:
    """Each side's target, with its package decided."""
    specs = [parse_target(side.target, suites.declared_targets) for side in request.sides]
    shared = request.package or _package_meant(specs, request.config, suites)
    resolved = []
    for spec in specs:
        package = canonicalize_name(spec.package or shared)
        if request.package and spec.kind is not Origin.DECLARED:
            if spec.kind is Origin.INDEX and package != canonicalize_name(shared):
                raise UsageError(f"--package {shared} contradicts the target {spec.package}{spec.wanted}.")
            package = canonicalize_name(shared)
        resolved.append(dataclasses.replace(spec, package=package))
    return resolved


def _package_meant(specs: Sequence[Spec], config: Config, suites: Suites) -> str:
    """What a target states outright beats what a folder suggests, and both beat the defaults."""
    releases = [spec for spec in specs if spec.kind is not Origin.DECLARED]
    for spec in releases:
        if spec.package:
            return spec.package
    configured = config.package
    if configured in suites.declared_targets and any(spec.kind is Origin.INDEX for spec in specs):
        configured = None  # It has no releases on an index.
    here = str(Path.cwd().resolve())
    if configured and any(spec.kind is Origin.GIT or spec.place == here for spec in specs):
        return configured
    for spec in releases:
        named = package_named_by(spec)
        if named:
            return named
    is_local = any(spec.place == here or (spec.kind is Origin.GIT and not spec.place) for spec in specs)
    fallback = configured or (None if is_local else suites.default_package())
    if fallback is None:
        raise UsageError("Which package is meant? Pass --package NAME, or write a target as NAME==VERSION.")
    return fallback


def default_jobs() -> int:
    """A pair of workers for two cores, and one to run while another waits for its oracle. Each worker
    takes about a gigabyte, on a GPU too, so there are at most eight pairs."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores // 2 + 1, 8)


def resolve_device(asked: str) -> str:
    import torch

    if asked == "cuda" and not torch.cuda.is_available():
        raise UsageError("--device cuda was given, and torch sees no GPU here. Use --device cpu.")
    return "cuda" if asked != "cpu" and torch.cuda.is_available() else "cpu"


def usable_gpus(device: str) -> list[str]:
    """The GPUs that can share a run's cases: the first, named by "", and the others of its kind by UUID."""
    import torch

    if device != "cuda":
        return [""]
    first, *others = (torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count()))
    return ["", *(f"GPU-{gpu.uuid}" for gpu in others if gpu.name == first.name)]
