"""The usual practice: `torch.testing.assert_close` against a reference, on contiguous normal inputs."""

import contextlib
import multiprocessing
import warnings
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from signal import alarm

import torch

from benchmarks import plain
from harness.cases.case import Case
from harness.cases.tensors import input_values
from harness.judge.reference import from_oracle
from harness.judge.reference_source import Oracle
from harness.targets.release import Release

_SECONDS = 120
_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload([__name__, "torch.fx.experimental.symbolic_shapes", "triton"])


def passes(release: Release, cases: Sequence[Case]) -> set[tuple[int, str]]:
    """Which outputs and gradients of which cases are close, at torch's default tolerances."""
    with ProcessPoolExecutor(1, _processes) as process, contextlib.suppress(BrokenProcessPool):
        return process.submit(_passes, release, cases).result()
    return set()


def _passes(release: Release, cases: Sequence[Case]) -> set[tuple[int, str]]:
    alarm(_SECONDS)
    warnings.simplefilter("ignore")  # Triton has one for most kernels of an old release.
    session, close = plain.imported(release), set()
    for number, case in enumerate(cases):
        op = session.suites.ops[case.op]
        expected = from_oracle(op, case, input_values(case), Oracle(op, session.suites)).expected
        with contextlib.suppress(Exception):
            for aspect, tensors in plain.call(session, case).items():
                for name, tensor in tensors.items():
                    wanted = expected[aspect][name]
                    with contextlib.suppress(AssertionError):
                        specified = torch.from_numpy(wanted.specified)
                        truth = torch.from_numpy(wanted.truth).to(tensor.dtype)
                        torch.testing.assert_close(torch.atleast_1d(tensor)[specified], truth[specified])
                        close.add((number, f"{aspect} {name}"))
    return close
