"""What a comparison is asked to do, and what that resolves to on this machine."""

import dataclasses
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from packaging.utils import canonicalize_name

from harness.choices import CHECKS
from harness.config import Config
from harness.errors import UsageError
from harness.suite.loading import Suites
from harness.targets.index import Index
from harness.targets.install import package_named_by
from harness.targets.spec import Spec, parse_target


@dataclass(frozen=True)
class Side:
    target: str
    pins: Sequence[str] = ()


@dataclass(frozen=True)
class Request:
    sides: Sequence[Side]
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
    pytest: Path | None = None
    architecture: str = "sm_90"
    """What kernels are compiled for without a GPU; empty to compile none."""
    notices: Sequence[str] = ()
    deep: bool = False
    cold_start: bool = False
    explain: bool = True
    full: bool = False
    """No short pass for ops that the change cannot reach, and no outcomes from earlier runs."""
    short_pass: bool = True
    modes: Sequence[str] = ()


def resolve_targets(request: Request, suites: Suites) -> list[Spec]:
    """Each side's target, with its package decided."""
    specs = [parse_target(side.target) for side in request.sides]
    # What a target states outright beats what a folder suggests, and both beat the defaults.
    stated = [spec.package for spec in specs if spec.package and spec.kind != "impl"]
    guessed = (name for spec in specs if spec.kind != "impl" and (name := package_named_by(spec)))
    local = any(spec.kind == "git" or spec.place == str(Path.cwd().resolve()) for spec in specs)
    configured = request.config.package
    if configured == "impl" and any(spec.kind == "index" for spec in specs):
        configured = None  # It has no releases on an index.
    shared = (
        request.package
        or next(iter(stated), None)
        or (configured if local else None)
        or next(guessed, None)
        or configured
        or suites.default_package()
    )
    if shared is None:
        raise UsageError("Which package is meant? Pass --package NAME, or write a target as NAME==VERSION.")
    for spec in specs:
        if (
            request.package
            and spec.kind == "index"
            and canonicalize_name(spec.package or shared) != canonicalize_name(shared)
        ):
            raise UsageError(
                f"--package {request.package} contradicts the target {spec.package}{spec.wanted}."
            )
    own = [spec.package if spec.kind == "impl" or not request.package else None for spec in specs]
    return [
        dataclasses.replace(spec, package=canonicalize_name(name or shared))
        for spec, name in zip(specs, own, strict=True)
    ]


def default_jobs() -> int:
    """A pair of workers for two cores, and one to run while another waits for its oracle. Beyond eight
    pairs the oracles, which share a core, hold them up."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores // 2 + 1, 8)


def resolve_device(asked: str) -> str:
    import torch

    if asked == "cuda" and not torch.cuda.is_available():
        raise UsageError("--device cuda was given, and torch sees no GPU here. Use --device cpu.")
    return "cuda" if asked != "cpu" and torch.cuda.is_available() else "cpu"


def like_cards(device: str) -> list[str]:
    """The GPUs that can share a run's cases: the first, named by "", and the others of its kind by UUID."""
    import torch

    cards = [
        torch.cuda.get_device_properties(i) for i in range(torch.cuda.device_count() * (device == "cuda"))
    ]
    return ["", *(f"GPU-{card.uuid}" for card in cards[1:] if card.name == cards[0].name)]
