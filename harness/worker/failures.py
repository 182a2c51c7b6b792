"""Whose doing an exception is: the release's, this machine's, or a suite's."""

import dis
import importlib.util
import traceback
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING

import torch

from harness.common.errors import first_line
from harness.device.faults import CannotExecute
from harness.model.states import State
from harness.suite.binding import Unsupported
from harness.suite.loading import HARNESS, suite_mistake
from harness.worker.moved_dependency import advice_on
from harness.worker.outcome import Failure, Gap

if TYPE_CHECKING:
    from harness.worker.session import Session

HAS_TRITON = importlib.util.find_spec("triton") is not None
NO_TRITON = "it needs Triton, which is not installed here; run on Linux with `pip install triton`"
_REFUSALS = (ValueError, TypeError, NotImplementedError, AssertionError, RuntimeError)
# torch and Triton tell these errors apart only by their text.
_NEEDS_CUDA = (
    "not compiled with CUDA",
    "No CUDA GPUs",
    "no NVIDIA driver",
    "active drivers",
    "from the 'CPU' backend",
    "'torch.cpu' has no attribute",  # From `getattr(torch, device_type)`.
)
_CANNOT_EXECUTE = "the CPU device cannot execute"
_OTHER_GAPS = {
    "storage that is not resizable": "it resizes a storage that has the harness's guard bands",
    "InvalidCxxCompiler": "its torch.compile needs a C++ compiler, and there is none here",
}


def lacks_triton(error: BaseException) -> bool:
    return not HAS_TRITON and isinstance(error, ModuleNotFoundError) and error.name == "triton"


def sendable(text: str) -> str:
    """A lone surrogate, as from a file name that is not UTF-8, cannot be encoded."""
    return text.encode(errors="backslashreplace").decode()


def message_of(error: BaseException) -> str:
    """Without the file that Python adds to a failed import: a report has no paths of this machine."""
    return str(error).replace(f" ({error.path})", "") if isinstance(error, ImportError) else str(error)


def import_failure(error: BaseException, root: Path, module: str) -> Failure:
    """With the release's own line that was reached last, if there is one."""
    name = type(error).__name__
    places = [(each.filename, each.lineno) for each in traceback.extract_tb(error.__traceback__)]
    message = message_of(error).strip()
    if isinstance(error, SyntaxError):
        places.append((error.filename or "", error.lineno))
        message = error.msg
    text = f"{name}: {message}".replace(f"{root}/", "")[:500] + advice_on(error, module)
    own = [(Path(file), line) for file, line in places if Path(file).is_relative_to(root)]
    # A release that is installed in place shares its folder with the harness.
    own = [(file, line) for file, line in own if not file.is_relative_to(HARNESS)]
    if own:
        file, line = own[-1]
        text = f"{file.relative_to(root).as_posix()}:{line}: {text}"
    return Failure(State.RAISED, sendable(text), name)


def classify(error: BaseException, session: "Session") -> Failure:
    """A suite's own mistake is raised, since it is not an outcome."""
    name = type(error).__name__
    if isinstance(error, Unsupported):
        return Failure(State.UNSUPPORTED, sendable(str(error).strip()))
    if isinstance(error, Gap | CannotExecute):
        return Failure(State.GAP, sendable(str(error)))
    if lacks_triton(error):
        return Failure(State.GAP, NO_TRITON)
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return Failure(State.RAISED, f"{name}: out of memory", name, out_of_memory=True)

    message = _one_line(error)
    if _CANNOT_EXECUTE in message:  # From the device's C++, or from another process.
        return Failure(State.GAP, message[message.index(_CANNOT_EXECUTE) :])
    frame, _ = list(traceback.walk_tb(error.__traceback__))[-1]
    module = frame.f_globals.get("__name__", "")
    needs_cuda = module.startswith("torch.cuda") or any(sign in message for sign in _NEEDS_CUDA)
    if session.device == "cpu" and needs_cuda:
        return Failure(State.GAP, f"it asks for a GPU ({message}); run on one, or declare a shim")
    if session.owns(frame.f_code.co_filename):
        if _is_at_raise(frame) and isinstance(error, _REFUSALS):
            return Failure(State.REFUSED, message, name)
        return Failure(State.RAISED, message, name)
    # Anything else in a binding, such as a TypeError, can be a break in the release's API.
    if isinstance(error, NameError) and module.startswith("_suite_"):
        raise suite_mistake(error, session.suites.paths)
    for sign, reason in _OTHER_GAPS.items():
        if sign in message:
            return Failure(State.GAP, reason)
    return Failure(State.RAISED, message, name, out_of_memory="out of memory" in message)


def _is_at_raise(frame: FrameType) -> bool:
    return dis.opname[frame.f_code.co_code[frame.f_lasti]] in ("RAISE_VARARGS", "RERAISE")


def _one_line(error: BaseException) -> str:
    text = message_of(error).strip().removesuffix(":")
    first = ": ".join(filter(None, [type(error).__name__, first_line(text)]))
    # Compilers open with a position or a listing, and give their reason last or as the cause.
    if first.endswith(":"):
        cause = error.__cause__ or getattr(error, "inner_exception", None)
        while cause and cause.__cause__:
            cause = cause.__cause__
        reason = f"{type(cause).__name__}: {cause}" if cause else text
        said = [line.strip() for line in reason.split("\n") if line.strip(" ^")]
        if said:
            first += f" {said[-1]}"
    return sendable(first[:300])
