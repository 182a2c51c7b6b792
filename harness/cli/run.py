"""`harness run`: a program that was written for a GPU, on the CPU device."""

import argparse
import importlib.util
import os
import signal
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from harness.common.errors import HarnessError, UsageError
from harness.device import children
from harness.device.faults import DeviceUnavailable
from harness.project.config import find_config, load_config
from harness.report.formatting import printable
from harness.targets import cache
from harness.targets.dependencies import has_triton, lacking_triton
from harness.targets.index import Index
from harness.targets.release import Release
from harness.targets.toolchain import require_working_emulator


def command_from(options: argparse.Namespace) -> list[str]:
    """The script or the module, and its arguments."""
    command = options.module or options.command
    if not command:
        raise UsageError("Give a script, such as train.py, or a module, as in -m pytest.")
    if options.module is None and not os.path.exists(command[0]):
        raise UsageError(f"There is no script {command[0]}. For a module, write -m {command[0]}.")
    # As Python sets it. A target's own folders then go before that.
    sys.path.insert(0, os.getcwd() if options.module else os.path.dirname(os.path.realpath(command[0])))
    return command


def run(options: argparse.Namespace) -> int:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # On a busy machine, more make small products crawl.
    command = command_from(options)
    release = prefer_target(options, options.target) if options.target else None
    if options.module and importlib.util.find_spec(command[0].partition(".")[0]) is None:
        raise UsageError(f"There is no module {command[0]}. Install it beside kernel-harness.")
    prepare_emulator(Index(options.find_links, options.offline), release.dependencies if release else ())
    if command[0] == "pytest" and options.module:
        command[1:1] = ["-p", "harness.cli.pytest_hooks"]

    from harness.device.running import RunOptions, run_program

    build_extensions_on_demand(options, release, is_emulated=True)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    try:
        return run_program(
            RunOptions(options.architecture, options.trace_writes, options.profile),
            cache.devices(),
            command,
            bool(options.module),
            say,
        )
    except DeviceUnavailable as error:
        raise HarnessError(str(error)) from None


def prepare_emulator(index: Index, dependencies: Sequence[Path] = ()) -> None:
    """Fetches Triton if there is none, and checks that the device works with this torch."""
    fetched_triton = lacking_triton(index)
    sys.path[:0] = map(str, fetched_triton)
    children.add_to_path(fetched_triton)
    if not has_triton():
        raise HarnessError("The CPU device needs Triton, which runs on Linux. Install it: pip install triton")
    require_working_emulator([*fetched_triton, *dependencies])


def say(text: str) -> None:
    print(f"harness: {printable(text)}", file=sys.stderr)


def build_extensions_on_demand(
    options: argparse.Namespace, release: Release | None, is_emulated: bool
) -> None:
    from harness.worker.extensions import hooks
    from harness.worker.extensions.settings import Settings, settings_for

    settings = Settings(is_emulated, options.build_limit, offline=options.offline)
    if release:
        settings = settings_for(
            replace(release, build_limit=options.build_limit), is_emulated, options.offline
        )
    hooks.install(settings, release.root if release else None, in_children=True)


def prefer_target(options: argparse.Namespace, target: str) -> Release:
    from harness.project.request import PinnedTarget, Request, resolve_targets
    from harness.suite.loading import load_suites
    from harness.targets.install import install_target
    from harness.worker import importing

    config = load_config(find_config(Path.cwd()))
    suites = load_suites(config.suites)
    (spec,) = resolve_targets(Request([PinnedTarget(target)], config, options.package), suites)
    release = install_target(
        spec, suites, Index(options.find_links, options.offline), options.pins, config.requires
    )
    sys.path[:0] = map(str, release.dependencies)
    importing.prefer(release.root, release.module, on_path=not release.in_place)
    importing.prefer_in_children(release.root, release.module, not release.in_place, release.dependencies)
    return release
