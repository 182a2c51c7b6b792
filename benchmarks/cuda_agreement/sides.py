"""What each of the two processes does: the one on the GPU, and the one on the emulator."""

import os
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from packaging.version import Version

from benchmarks.cuda_agreement.instructions import KERNELS
from benchmarks.cuda_agreement.launching import results_of
from benchmarks.cuda_agreement.workloads import EXTENSIONS
from harness.device import cards, installing
from harness.device.backend.library import FreshMemory
from harness.device.faults import DeviceFault
from harness.device.ptx.launch import CudaLaunch, CudaMonitor
from harness.device.running import describe
from harness.suite.loading import load_suites
from harness.targets import build, cache
from harness.targets.download import download
from harness.targets.extensions import toolkit
from harness.targets.index import Index
from harness.worker.extensions import hooks
from harness.worker.extensions.settings import Settings

INSTRUCTIONS = "instructions"
_BUILD_SECONDS = 3600


Results = dict[str, NDArray[Any]]
"""Each tensor under its call's name, its place among the results and its dtype, with tabs between."""


@dataclass
class Watch(CudaMonitor):
    """What the emulator saw."""

    call: str = ""
    kernels: dict[str, set[str]] = field(default_factory=dict)
    """The calls that launched each."""
    faults: dict[tuple[str, str], str] = field(default_factory=dict)

    def launched_cuda(self, launch: CudaLaunch) -> None:
        self.kernels.setdefault(launch.kernel.symbol, set()).add(self.call)

    def fault(self, fault: DeviceFault) -> None:
        self.faults.setdefault((fault.kernel, fault.what), describe(fault))


def run(target: str, index: Index, is_emulated: bool) -> tuple[Results, Watch]:
    """In a process of its own."""
    root = None if target == INSTRUCTIONS else installed(target, index)
    watch = Watch()
    if is_emulated:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        installing.install(cards.CARDS["sm_90"], watch, cache.devices()).set_fresh(FreshMemory.TRACEABLE_NANS)
    if root is None:
        names = np.array([each.name for each in KERNELS])
        return {"names": names, "results": np.concatenate(list(map(results_of, KERNELS)))}, watch
    hooks.install(Settings(is_emulated, _BUILD_SECONDS, toolkit.obtain(index).nvcc), root)
    sys.path.insert(0, str(root))
    results = {}
    for watch.call, call in EXTENSIONS[target]():
        np.random.seed(0)
        for place, tensor in enumerate(call()):
            dtype = str(tensor.dtype).removeprefix("torch.")
            results[f"{watch.call}\t{place}\t{dtype}"] = tensor.detach().cpu().double().numpy()
    return results, watch


def installed(requirement: str, index: Index) -> Path:
    """Without its dependencies, which the calls do not need."""
    name, version = requirement.split("==")

    def fill(site: Path) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            archive = download(name, Version(version), index, Path(scratch), source_only=True).archive
            build.install_archive(archive, site, index, load_suites().package(name))

    return cache.entry(cache.location("releases", f"{name}-agreement", version, torch.__version__), fill)
