"""Adds `--emulate-gpu` to pytest. Unless that is given, it imports nothing of kernel-harness, nor torch.

It stands outside the package `harness`, which would otherwise hide a project's own module of that name.
"""

import os
from argparse import SUPPRESS
from typing import Any

import pytest

ARCHITECTURES = ("sm_75", "sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120")
DEFAULT = "sm_90"


def pytest_addoption(parser: Any) -> None:
    add = parser.getgroup("kernel-harness").addoption
    words = f"run GPU tests on the CPU, and check their kernels. --emulate-gpu=sm_80 names a card ({DEFAULT})"
    add("--emulate-gpu", action="store_const", const=DEFAULT, help=words)
    # Each is a flag of its own. A value that may be left out would swallow a path that follows.
    for name in ARCHITECTURES:
        add(f"--emulate-gpu={name}", dest="emulate_gpu", action="store_const", const=name, help=SUPPRESS)
    add("--trace-writes", action="store_true", help="with --emulate-gpu: for `harness.debug.last_write`")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: Any) -> None:
    """Before any conftest.py asks whether there is a GPU."""
    given = early_config.known_args_namespace
    if given.emulate_gpu:
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # As `harness run` does, before numpy is imported.
        early_config.pluginmanager.import_plugin("harness.cli.pytest_hooks")
        hooks = early_config.pluginmanager.get_plugin("harness.cli.pytest_hooks")
        hooks.start(early_config, given.emulate_gpu, given.trace_writes)
