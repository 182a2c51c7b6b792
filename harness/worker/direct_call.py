"""Finds the one call into the package that a binding comes down to, so a reproducer needs no binding."""

import contextlib
import inspect
import sys
from types import CodeType, FrameType
from typing import Any

import torch

from harness.cases import modes
from harness.cases.case import Case, leaves
from harness.cases.tensors import Tensors, arranged, input_layouts, input_values, named_outputs
from harness.common import tracing
from harness.suite.binding import lookup
from harness.worker.calls import with_autograd
from harness.worker.messages import DirectCall
from harness.worker.option_watch import OptionWatch
from harness.worker.session import Session

_MOST_LITERAL_ELEMENTS = 64


class _NotPlain(Exception):
    """An argument cannot be written as source."""


def describe_call(session: Session, case: Case) -> DirectCall:
    """Without a `source` unless there is just one call, of something from `lookup`, with plain arguments."""
    if case.input_class.mode == modes.PRODUCTION:
        return DirectCall()  # Only its addresses were ever meant to run. Its values take many gigabytes.
    op = session.suites.ops[case.op]
    laid_out = arranged(input_values(case), input_layouts(op, case))
    passed, _ = with_autograd(
        session, case, {path: t.to(session.tensor_device) for path, t in laid_out.items()}
    )
    watcher = _Watcher(session, passed, OptionWatch(session.owns, case.input_class.option))
    result = None
    # That it raises may be the very thing to show.
    with contextlib.suppress(Exception), tracing.observing(watcher.on_call):
        result = session.prepare(case, passed)()
    if len(watcher.calls) != 1 or watcher.calls[0] is None or op.observe:
        return DirectCall()
    module, source = watcher.calls[0]
    returned = dict(leaves({"result": watcher.returned}))
    outputs = {}
    upstream = {}
    for name, tensor in named_outputs(result).items():
        if tensor.requires_grad:
            upstream[name] = list(tensor.shape)
        for path, value in returned.items():
            if value is tensor and all(part.isdecimal() for part in path.split(".")[1:]):
                outputs[name] = "result" + "".join(f"[{part}]" for part in path.split(".")[1:])
    return DirectCall(module, source, outputs, upstream)


class _Watcher:
    def __init__(self, session: Session, passed: Tensors, options: OptionWatch) -> None:
        self.session = session
        self.options = options
        self.passed = passed
        self.looked_up: dict[CodeType, tuple[str, str, Any]] = {}
        """The module to import, the name to call and the Python function, for what `lookup` has returned."""
        self.calls: list[tuple[str, str] | None] = []
        self.returned: Any = None
        self._is_in_release = False

    def on_call(self, frame: FrameType) -> tracing.Follower | None:
        code = frame.f_code
        if self._is_in_release:
            return None
        if code is lookup.__code__:
            return self._follow_lookup
        if not self.session.owns(code.co_filename):
            return None
        self._is_in_release = True
        if code.co_name != "<module>":
            given = dict(frame.f_locals) | self.options.at_call(frame)
            self.calls.append(self._source(code, given))
        return self._follow_outermost

    def _follow_lookup(self, frame: FrameType, event: str, found: Any) -> tracing.Follower:
        if event == "return" and found is not None:
            self._note_lookup(frame.f_locals["path"], found)
        return self._follow_lookup

    def _follow_outermost(self, frame: FrameType, event: str, returned: Any) -> tracing.Follower:
        if event == "return":
            self.returned = returned
            self._is_in_release = False
        return self._follow_outermost

    def _note_lookup(self, path: str, found: Any) -> None:
        # The innermost module, since a package need not import its submodules.
        module = path.rpartition(".")[0]
        while module not in sys.modules:
            module = module.rpartition(".")[0]
        if isinstance(found, type) and issubclass(found, torch.autograd.Function):
            path += ".apply"
            found = found.forward
        function = inspect.unwrap(found)
        if inspect.isfunction(function):
            self.looked_up[function.__code__] = (module, path, function)

    def _source(self, code: CodeType, given: dict[str, Any]) -> tuple[str, str] | None:
        if code not in self.looked_up:
            return None
        module, path, function = self.looked_up[code]
        parameters = list(inspect.signature(function).parameters.values())
        by_position = path.endswith(".apply")
        if by_position and parameters and parameters[0].name == "ctx":
            del parameters[0]
        while parameters and given[parameters[-1].name] is parameters[-1].default:
            del parameters[-1]
        arguments = []
        try:
            for parameter in parameters:
                value = given[parameter.name]
                if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                    return None
                if by_position or (
                    parameter.default is parameter.empty and parameter.kind is not parameter.KEYWORD_ONLY
                ):
                    arguments.append(self._written(value))
                elif value is not parameter.default:
                    arguments.append(f"{parameter.name}={self._written(value)}")
        except _NotPlain:
            return None
        return module, f"{path}({', '.join(arguments)})"

    def _written(self, value: Any) -> str:
        for path, tensor in self.passed.items():
            if value is tensor:
                return f"inputs[{path!r}]"
        if isinstance(value, torch.Tensor):
            with torch._C.DisableTorchFunction():
                if (
                    value.requires_grad
                    or not value.is_contiguous()
                    or not 0 < value.numel() <= _MOST_LITERAL_ELEMENTS
                ):
                    raise _NotPlain
                return f"torch.tensor({self._written(value.tolist())}, dtype={value.dtype}, device=DEVICE)"
        if type(value) in (list, tuple):
            inside = ", ".join(map(self._written, value))
            if isinstance(value, list):
                return f"[{inside}]"
            return f"({inside},)" if len(value) == 1 else f"({inside})"
        if type(value) is float:
            return repr(value) if value - value == 0 else f"float('{value}')"
        if (
            value is None
            or type(value) in (bool, int, str, torch.dtype)
            or (type(value) is dict and not value)
        ):
            return repr(value)
        raise _NotPlain
