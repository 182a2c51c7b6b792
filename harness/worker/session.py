"""The release as its worker holds it: imported, bound, and ready to be called."""

import contextlib
import functools
import os
import random
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import numpy
import torch

from harness.cases.case import Case, substitute
from harness.cases.tensors import Tensors
from harness.device.backend.library import Library
from harness.suite.loading import Package, Suites
from harness.worker.call_trace import TRACE
from harness.worker.line_coverage import COVERAGE
from harness.worker.options import OptionWatch
from harness.worker.outcome import Gap

_GRADIENT_STOPS = ("no_grad.__enter__", "inference_mode.__enter__")


@dataclass(frozen=True)
class Session:
    suites: Suites
    package: Package
    root: Path
    module: str
    device: str
    gap: str
    """Why nothing at all can run here, if so."""
    emulator: Library | None = None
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
        """Record which of the release's functions run.

        What it gave to `torch.compile` runs eagerly. Dynamo would trace the harness's hooks as well, and
        reach its limit of recompilations on the many layouts.
        """

        # Functions that have been noted and need nothing more, by identity, which is quicker than a hash.
        settled: dict[int, CodeType] = {}
        on_gpu = self.device == "cuda"

        def note(frame: FrameType, event: str, returned: Any) -> None:
            if event == "call":
                code = frame.f_code
                if id(code) in settled:
                    return
                if code.co_qualname == "JITFunction.run":
                    code = frame.f_locals["self"].fn.__code__
                elif code.co_name == "compile_wrapper" and "_dynamo" in code.co_filename:
                    TRACE.kept_eager = True
                    torch.compiler.set_stance("force_eager")
                elif code.co_qualname in _GRADIENT_STOPS and frame.f_back:
                    self._note_gradient_stop(frame.f_back)
                elif not options or code.co_qualname != options.function:
                    settled[id(code)] = code
                function = (code.co_filename, code.co_qualname)
                if options and (function not in TRACE.ran or code.co_qualname == options.function):
                    options.at_call(frame)
                TRACE.ran.add(function)
            elif event == "c_call":
                if returned.__name__ in ("detach", "detach_"):
                    self._note_gradient_stop(frame)
            elif on_gpu and event == "return" and frame.f_code.co_qualname == "JITFunction.run":
                from harness.device.triton.inspection import rounds_to, uses_tf32

                if returned is not None:
                    TRACE.used_tf32 |= uses_tf32(returned)
                    TRACE.rounds_to |= rounds_to(returned)

        sys.setprofile(note)
        try:
            # A profile function sees one thread.
            with torch.autograd.set_multithreading_enabled(False), (TRACE.comparisons or COVERAGE).active():
                yield
        finally:
            sys.setprofile(None)
            if TRACE.kept_eager:
                torch.compiler.set_stance("default")

    def _note_gradient_stop(self, caller: FrameType) -> None:
        is_own = self.owns(caller.f_code.co_filename) or caller.f_code.co_name == "decorate_context"
        TRACE.gradient_stops += is_own and torch.is_grad_enabled()

    def ran(self) -> list[str]:
        """The release's functions that the last call ran, as `file::name`."""
        root = os.path.join(self.root, "")
        COVERAGE.collect_native()
        in_python = {f"{file.removeprefix(root)}::{name}" for file, name in TRACE.ran if self.owns(file)}
        return sorted(in_python | TRACE.ran_natively)
