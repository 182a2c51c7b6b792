"""The release as its worker holds it: imported, bound, and ready to be called."""

import contextlib
import functools
import os
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy
import torch

from harness.cases.case import Case, substitute
from harness.cases.tensors import Tensors
from harness.common import tracing
from harness.device.backend.library import DeviceLibrary
from harness.suite.loading import Package, Suites
from harness.worker.call_observer import CallObserver
from harness.worker.call_trace import TRACE
from harness.worker.line_coverage import COVERAGE
from harness.worker.option_watch import OptionWatch
from harness.worker.outcome import Gap


@dataclass(frozen=True)
class Session:
    suites: Suites
    package: Package
    root: Path
    module: str
    device: str
    gap: str
    """Why nothing at all can run here, if so."""
    emulator: DeviceLibrary | None = None
    """The emulated GPU, if this release gets one. `device` is then "cpu", which is where it really runs."""

    @property
    def tensor_device(self) -> str:
        """Where the release's inputs go."""
        return "cuda" if self.emulator else self.device

    def prepare(self, case: Case, tensors: Tensors) -> Callable[[], Any]:
        """The call that a case stands for. A binding without a set-up stage has then made it once."""
        if self.gap:
            raise Gap(self.gap)
        binding = self.package.calls[case.op]
        args = substitute(case.args, lambda path, _: tensors[path])
        returned = binding(**args)
        if callable(returned):
            return returned
        unused = [returned]
        return lambda: unused.pop() if unused else binding(**args)

    def form(self, case: Case) -> contextlib.AbstractContextManager[Any]:
        return self.package.forms(case.op).get(case.input_class.form, contextlib.nullcontext)()

    def seed(self, seed: int, is_recorded: bool = True) -> None:
        """Both releases start from the same state, so that they can draw the same numbers.

        A suite says whether its op is random, so there Python's own generator is left to show that one is.
        """
        if is_recorded:
            random.seed(seed)
            numpy.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)
        if self.tensor_device == "cuda":
            torch.cuda.manual_seed(seed)

    def synchronise(self) -> None:
        if self.tensor_device == "cuda":
            torch.cuda.synchronize()

    def needs_restart(self) -> bool:
        """Whether a fault has ended the CUDA context, after which every call fails."""
        try:
            self.synchronise()
        except RuntimeError:
            return True
        return False

    def owns(self, file: str) -> bool:
        return file.startswith(self._top)

    @functools.cached_property
    def _top(self) -> str:
        return os.path.join(self.root, self.module.split(".")[0])

    @contextlib.contextmanager
    def tracing(self, options: OptionWatch | None = None) -> Iterator[None]:
        """Notes which of the release's functions and lines run, or else what they compare."""
        observer = CallObserver(self.owns, self.device == "cuda", options)
        try:
            with (
                torch.autograd.set_multithreading_enabled(False),  # An observer sees one thread.
                (TRACE.comparisons or COVERAGE).active(),
                tracing.observing(observer.on_call),
            ):
                yield
        finally:
            if TRACE.kept_eager:
                torch.compiler.set_stance("default")

    def ran(self) -> list[str]:
        """The release's functions that the last call ran, as `file::name`."""
        root = os.path.join(self.root, "")
        COVERAGE.collect_native()
        in_python = {f"{file.removeprefix(root)}::{name}" for file, name in TRACE.ran if self.owns(file)}
        return sorted(in_python | TRACE.ran_natively)
