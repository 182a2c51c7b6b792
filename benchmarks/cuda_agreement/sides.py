"""What each of the two processes does: the one on the GPU, and the one on the emulator."""

import os
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import torch
from packaging.version import Version

from benchmarks.cuda_agreement.instructions import KERNELS, Words
from benchmarks.cuda_agreement.launching import results_of
from benchmarks.cuda_agreement.workloads import EXTENSIONS
from harness.device import cards
from harness.device.backend import installing
from harness.device.backend.library import Fresh
from harness.device.faults import CudaLaunch, DeviceFault, Monitor
from harness.device.running import describe
from harness.suite.loading import load_suites
from harness.targets import build, cache
from harness.targets.download import download
from harness.targets.extensions import toolkit
from harness.targets.index import Index
from harness.worker.extensions import hooks
from harness.worker.extensions.settings import Settings

_BUILD_SECONDS = 3600


@dataclass
class Outcome:
    """Of one call. Only the emulator fills in the kernels and the faults."""

    results: list[tuple[str, list[float]]] = field(default_factory=list)
    """The dtype and the elements of each tensor."""
    kernels: set[str] = field(default_factory=set)
    faults: list[str] = field(default_factory=list)


class _Watch(Monitor):
    outcome = Outcome()

    def launched_cuda(self, launch: CudaLaunch) -> None:
        self.outcome.kernels.add(launch.kernel.symbol)

    def fault(self, fault: DeviceFault) -> None:
        self.outcome.faults.append(describe(fault))


def _start(is_emulated: bool) -> _Watch:
    watch = _Watch()
    if is_emulated:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        installing.install(cards.CARDS["sm_90"], watch, cache.devices()).set_fresh(Fresh.TRACEABLE_NANS)
    return watch


def run_instructions(is_emulated: bool) -> list[Words]:
    _start(is_emulated)
    return list(map(results_of, KERNELS))


def run_extension(name: str, root: Path, is_emulated: bool) -> dict[str, Outcome]:
    watch = _start(is_emulated)
    hooks.install(Settings(is_emulated, _BUILD_SECONDS, toolkit.obtain(Index()).nvcc), root)
    sys.path.insert(0, str(root))
    outcomes = {}
    for label, call in EXTENSIONS[name]():
        torch.manual_seed(0)
        watch.outcome = outcomes[label] = Outcome()
        watch.outcome.results = [(str(each.dtype), each.flatten().tolist()) for each in call()]
    return outcomes


def installed(requirement: str, index: Index) -> Path:
    """Without its dependencies, which the calls do not need."""
    name, version = requirement.split("==")

    def fill(site: Path) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            archive = download(name, Version(version), index, Path(scratch), source_only=True).archive
            build.install_archive(archive, site, index, load_suites().package(name))

    return cache.entry(cache.location("releases", f"{name}-agreement", version, torch.__version__), fill)
