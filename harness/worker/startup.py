"""Turns a fresh worker into one that holds a release."""

import functools
import os
import random
import sys
from pathlib import Path

import numpy
import torch

from harness.device import children
from harness.device.backend.library import DeviceLibrary
from harness.recording import file
from harness.recording.ops import with_recording
from harness.suite.binding import Shim, Unsupported
from harness.suite.loading import BUILT_IN, Suites, suite_mistake
from harness.worker import importing, settings
from harness.worker.extensions import hooks
from harness.worker.failures import HAS_TRITON, NO_TRITON, lacks_triton
from harness.worker.line_coverage import COVERAGE
from harness.worker.messages import Ready, Setup, WorkerOptions
from harness.worker.session import Session

_SLOW_IMPORTS = ("torch._dynamo",)
_SLOW_IMPORTS_OF_COMPILE = ("torch._dynamo.debug_utils", "torch._inductor.compile_fx")
"""Decorating a function with `torch.compile` loads these. They may start CUDA, which no fork survives."""


def start_session(setup: Setup, suites: Suites) -> tuple[Session, Ready]:
    root = Path(setup.root)
    on_cpu = setup.device == "cpu"
    _apply_options(setup.options)
    emulator = _install_triton_hooks(setup)
    if setup.extensions and (emulator or not on_cpu):
        hooks.install(setup.extensions, root, in_children=setup.options.runs_programs)
    if setup.recording:
        suites = with_recording(suites, file.load(Path(setup.recording), checked=False), [setup.package])
    package = suites.package(setup.package)
    shims = [shim for shim in package.shims if on_cpu or not shim.cpu_only]
    slow_imports = (*_SLOW_IMPORTS, *_SLOW_IMPORTS_OF_COMPILE) if on_cpu else _SLOW_IMPORTS
    not_yet_imported = [name for name in slow_imports if name not in sys.modules]
    importing.prefer(root, setup.module, setup.on_path, [BUILT_IN.name, *suites.declared_targets])
    if setup.options.runs_programs:
        importing.prefer_in_children(root, setup.module, setup.on_path, list(map(Path, setup.dependencies)))
    COVERAGE.follow(root, setup.watchlist, on_gpu=not on_cpu)
    usual_settings = settings.snapshot()
    gap = ""
    try:
        _apply_shims([shim for shim in shims if shim.before_import], suites)
        later = functools.partial(_apply_shims, [shim for shim in shims if not shim.before_import], suites)
        if setup.options.leaves_the_import:
            children.after_import(setup.module, later)
        else:
            with COVERAGE.active(is_import=True):
                others = [] if setup.options.imports_only_the_package else [*setup.focus, *package.imports]
                importing.import_proven(root, setup.module, others)
            later()
    except ModuleNotFoundError as error:
        if not lacks_triton(error):
            raise
        gap = NO_TRITON
    libraries = {"torch": str(torch.__version__), "numpy": numpy.__version__}
    if HAS_TRITON:
        libraries["triton"] = sys.modules["triton"].__version__
    reasons = [shim.reason for shim in shims]
    if emulator:
        reasons.insert(0, "torch's cuda device is emulated on the CPU")
    ready = Ready(
        libraries,
        shims=reasons,
        settings=settings.changes(usual_settings),
        slow_imports=tuple(name for name in not_yet_imported if name in sys.modules),
    )
    return Session(suites, package, root, setup.module, setup.device, gap, emulator), ready


def _apply_options(options: WorkerOptions) -> None:
    if options.gpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = options.gpu
    if options.heap_seed:
        _scatter_heap(options.heap_seed)
    if options.compile_cache:
        os.environ["TRITON_CACHE_DIR"] = options.compile_cache


def _install_triton_hooks(setup: Setup) -> DeviceLibrary | None:
    if not HAS_TRITON:
        return None
    from harness.worker import autotuning, emulation

    autotuning.install(emulated=setup.device == "cpu")
    if setup.device != "cpu":
        return None
    takes_host_tensors = setup.options.runs_programs or bool(setup.recording)
    if setup.wants_cuda:
        # Nothing would be gained by a thread for the card, and tracers would not see into it.
        torch.autograd.set_multithreading_enabled(False)
        if setup.options.runs_programs:
            emulation.install_in_children(setup.architecture)
    return emulation.install(setup.architecture, setup.wants_cuda, takes_host_tensors)


def _apply_shims(shims: list[Shim], suites: Suites) -> None:
    for shim in shims:
        try:
            shim.apply()
        except Unsupported:
            continue  # This release has nothing for the shim to change.
        except ImportError:
            raise
        except Exception as error:
            raise suite_mistake(error, suites.paths) from error


@functools.cache  # Keeps the blocks alive.
def _scatter_heap(seed: int) -> list[bytes]:
    """Forked workers would lay out their objects alike, and repeat the same luck in every round."""
    chance = random.Random(seed)
    blocks = []
    for _ in range(chance.randrange(200, 600)):
        most = 2 ** chance.randrange(4, 16)
        blocks.append(bytes(chance.randrange(most)))
    return chance.sample(blocks, len(blocks) // 2)
