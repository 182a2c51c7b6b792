"""Watches the Python frames of one case, and notes in its trace which functions ran and what they did."""

import dis
import functools
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

import torch

from harness.common.tracing import Follower
from harness.worker.call_trace import TRACE
from harness.worker.option_watch import OptionWatch

_ENTERS_NO_GRAD = ("no_grad.__enter__", "inference_mode.__enter__")
_DETACHES = ("detach", "detach_")


class CallObserver:
    """An observer for `harness.common.tracing`.

    What the release gave to `torch.compile` runs eagerly. Dynamo would trace the harness's hooks as well, and
    reach its limit of recompilations on the many layouts.
    """

    def __init__(self, owns: Callable[[str], bool], on_gpu: bool, options: OptionWatch | None) -> None:
        self._owns = owns
        self._on_gpu = on_gpu
        self._options = options
        self._settled: dict[int, CodeType] = {}
        """Functions that have been noted and need nothing more, by identity, which is quicker than a hash."""

    def on_call(self, frame: FrameType) -> Follower | None:
        code = frame.f_code
        if id(code) in self._settled:
            return None
        options = self._options
        follower: Follower | None = None
        if self._owns(code.co_filename) and _detaches_from(code):
            follower = _follow_detaches
        if code.co_qualname == "JITFunction.run":
            code = frame.f_locals["self"].fn.__code__
            follower = _follow_launch if self._on_gpu else None
        elif code.co_name == "compile_wrapper" and "_dynamo" in code.co_filename:
            TRACE.kept_eager = True
            torch.compiler.set_stance("force_eager")
        elif code.co_qualname in _ENTERS_NO_GRAD and frame.f_back:
            caller = frame.f_back.f_code
            is_own = self._owns(caller.co_filename) or caller.co_name == "decorate_context"
            TRACE.gradient_stops += is_own and torch.is_grad_enabled()
        elif not follower and not (options and code.co_qualname == options.function):
            self._settled[id(code)] = code
        function = (code.co_filename, code.co_qualname)
        if options and (function not in TRACE.ran or code.co_qualname == options.function):
            options.at_call(frame)
        TRACE.ran.add(function)
        return follower


def _follow_launch(frame: FrameType, event: str, kernel: Any) -> Follower:
    """On a GPU. The emulator reports the same of its own launches."""
    if event == "return" and kernel is not None:
        from harness.device.triton.inspection import rounds_to, uses_tf32

        TRACE.used_tf32 |= uses_tf32(kernel)
        TRACE.rounds_to |= rounds_to(kernel)
    return _follow_launch


def _follow_detaches(frame: FrameType, event: str, _: Any) -> Follower:
    if event == "line" and torch.is_grad_enabled():
        TRACE.gradient_stops += _detaches_from(frame.f_code).get(frame.f_lasti, 0)
    return _follow_detaches


@functools.lru_cache(4096)
def _detaches_from(code: CodeType) -> dict[int, int]:
    """By instruction: how often `detach` is named from there until the line changes.

    It is a function in C, of which a trace function sees no call.
    """
    if not any(name in code.co_names for name in _DETACHES):
        return {}
    found = {}
    count = 0
    line = None
    for instruction in reversed(list(dis.get_instructions(code))):
        own_line = instruction.positions and instruction.positions.lineno
        count = count if own_line == line else 0
        count += instruction.opcode in dis.hasname and instruction.argval in _DETACHES
        found[instruction.offset] = count
        line = own_line
    return found
