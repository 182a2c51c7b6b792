"""The release as its worker holds it: imported, bound, and ready to be called."""

import contextlib
import dis
import importlib.util
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from harness.cases.case import Case, substitute
from harness.cases.tensors import Tensors
from harness.suite.binding import Unsupported
from harness.suite.loading import Package, Suites, suite_mistake
from harness.worker.outcome import Gap, State
from harness.worker.watch import WATCH

HAS_TRITON = importlib.util.find_spec("triton") is not None
NO_TRITON = "it needs Triton, which is not installed here; run on Linux with `pip install triton`"
_REFUSALS = (ValueError, TypeError, NotImplementedError, AssertionError, RuntimeError)


def lacks_triton(error: BaseException) -> bool:
    return not HAS_TRITON and isinstance(error, ModuleNotFoundError) and error.name == "triton"


@dataclass(frozen=True)
class Session:
    suites: Suites
    package: Package
    root: Path
    module: str
    device: str
    gap: str
    """Why nothing at all can run here, if so."""

    def prepare(self, case: Case, tensors: Tensors) -> Callable[[], Any]:
        """The call that a case stands for. A binding without a set-up stage has then made it once."""
        if self.gap:
            raise Gap(self.gap)
        binding, args = self.package.calls[case.op], substitute(case.args, lambda path, _: tensors[path])
        first = [binding(**args)]
        if callable(first[0]):
            return first[0]
        return lambda: first.pop() if first else binding(**args)

    def form(self, case: Case) -> contextlib.AbstractContextManager[Any]:
        return self.package.forms(case.op).get(case.input_class.form, contextlib.nullcontext)()

    def synchronise(self) -> None:
        if self.device == "cuda":
            torch.cuda.synchronize()

    def spoilt(self) -> bool:
        """Whether a fault has ended the CUDA context, after which every call fails."""
        try:
            self.synchronise()
        except RuntimeError:
            return True
        return False

    def owns(self, file: str) -> bool:
        return file.startswith(os.path.join(self.root, self.module.split(".")[0]))

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """Record which of the release's functions run.

        What it gave to `torch.compile` runs eagerly. Dynamo would trace the harness's hooks as well, and
        reach its limit of recompilations on the many layouts.
        """

        def note(frame: FrameType, event: str, _: Any) -> None:
            if event == "call":
                code = frame.f_code
                if code.co_qualname == "JITFunction.run":
                    code = frame.f_locals["self"].fn.__code__
                elif code.co_name == "compile_wrapper" and "_dynamo" in code.co_filename:
                    WATCH.kept_eager = True
                    torch.compiler.set_stance("force_eager")
                WATCH.ran.add((code.co_filename, code.co_qualname))

        sys.setprofile(note)
        try:
            with torch.autograd.set_multithreading_enabled(False):  # A profile function sees one thread.
                yield
        finally:
            sys.setprofile(None)
            if WATCH.kept_eager:
                torch.compiler.set_stance("default")

    def ran(self) -> list[str]:
        top, cut = os.path.join(self.root, self.module.split(".")[0]), len(os.path.join(self.root, ""))
        return sorted(f"{file[cut:]}::{name}" for file, name in WATCH.ran if file.startswith(top))

    def classify(self, error: BaseException) -> tuple[State, str]:
        """Whose doing an exception is. A suite's own mistake is raised, since it is not an outcome."""
        first, *rest = f"{type(error).__name__}: {error}".strip().removesuffix(":").split("\n")
        # Compilers open with a position or a listing, and give their reason last or as the cause.
        cause = error.__cause__ or getattr(error, "inner_exception", None)
        reason = repr(cause) if cause else rest[-1].strip() if rest else ""
        message = (f"{first} {reason}" if first.endswith(":") else first)[:300]
        if isinstance(error, Unsupported):
            return "unsupported", str(error)
        if isinstance(error, Gap):
            return "gap", str(error)
        if lacks_triton(error):
            return "gap", NO_TRITON
        if isinstance(error, torch.OutOfMemoryError):
            return "raised", "OutOfMemoryError: out of memory"
        frame, _ = list(traceback.walk_tb(error.__traceback__))[-1]
        file = frame.f_code.co_filename
        in_cuda = frame.f_globals.get("__name__", "").startswith("torch.cuda")
        if self.device == "cpu" and (in_cuda or any(sign in message for sign in _NEEDS_CUDA)):
            return "gap", f"it asks for a GPU ({message}); run on one, or declare a shim"
        if self.owns(file):
            deliberate = dis.opname[frame.f_code.co_code[frame.f_lasti]] in ("RAISE_VARARGS", "RERAISE")
            return "refused" if deliberate and isinstance(error, _REFUSALS) else "raised", message
        # Anything else in a binding, such as a TypeError, can be a break in the release's API.
        if isinstance(error, NameError) and frame.f_globals["__name__"].startswith("_suite_"):
            raise suite_mistake(error, self.suites.paths)
        if "storage that is not resizable" in message:
            return "gap", "it resizes a storage that has the harness's guard bands"
        if "InvalidCxxCompiler" in message:
            return "gap", "its torch.compile needs a C++ compiler, and there is none here"
        return "raised", message


_NEEDS_CUDA = (
    "not compiled with CUDA",
    "No CUDA GPUs",
    "no NVIDIA driver",
    "active drivers",
    "from the 'CPU' backend",
    "'torch.cpu' has no attribute",  # From `getattr(torch, device_type)`.
)
