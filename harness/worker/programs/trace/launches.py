"""Traces the Triton kernels that a script launches itself, and notes every kernel that does not compile."""

import collections
import contextlib
import inspect
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves
from triton.compiler.compiler import CompiledKernel
from triton.compiler.errors import CompilationError
from triton.runtime.jit import JITFunction, KernelInterface

from harness.common.errors import first_line
from harness.device.faults import CannotExecute
from harness.device.triton.inspection import rounds_to, uses_tf32
from harness.device.triton.kernel import Kernel
from harness.recording import names
from harness.worker.programs.trace.calls import CallTracer, TracedCall
from harness.worker.programs.trace.noise import TF32
from harness.worker.programs.trace.values import tensors_of
from harness.worker.script_messages import BrokenKernel, kept_file, load_tensors, save_tensors

_MOST_SAVED_BYTES = 2**28
_COMPILING = ("compile", "_do_compile", "cache_key", "_init_handles")
"""An error that passed through a function of one of these names is the compiler's, not the launch's."""


class LaunchTracer:
    def __init__(self, calls: CallTracer) -> None:
        self.count = 0
        self.broken: dict[tuple[str, str, int], BrokenKernel] = {}
        self._calls = calls
        self._log = calls.log
        self._numbers: collections.Counter[str] = collections.Counter()
        self._roundings: dict[int, tuple[Any, float]] = {}
        self._bytes_left = _MOST_SAVED_BYTES

    @property
    def kernels(self) -> int:
        return len(self._roundings)

    def install(self) -> None:
        stock = KernelInterface.__getitem__

        def with_grid(kernel: Any, grid: Any) -> Callable[..., Any]:
            launch = stock(kernel, grid)
            return lambda *args, **kwargs: self._launch(kernel, launch, args, kwargs)

        KernelInterface.__getitem__ = with_grid

    def _launch(self, kernel: Any, launch: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        while not isinstance(kernel, JITFunction) and hasattr(kernel, "fn"):  # Autotuners and heuristics.
            kernel = kernel.fn
        if not isinstance(kernel, JITFunction):
            return launch(*args, **kwargs)
        self.count += 1
        name = kernel.fn.__qualname__
        place = names.caller()
        arguments = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
        returned = None

        def make() -> None:
            nonlocal returned
            returned = self._run(kernel, lambda: launch(*args, **kwargs), arguments)
            # A package's own wrapper may return more than the compiled kernel, or nothing.
            for each in tree_leaves(returned):
                if isinstance(each, Kernel | CompiledKernel):
                    self._calls.note_rounding(self._rounding(each))

        if self._calls.can_trace:
            self._calls.trace(TracedCall(name, place, arguments, self._calls.role_at(place)), make)
        else:
            make()
        return returned

    def _run(self, kernel: Any, launch: Callable[[], Any], arguments: dict[str, Any]) -> Any:
        instructions = self._log.instructions
        name = kernel.fn.__qualname__
        key = (name, "launch", self._numbers[name])
        self._numbers[name] += 1
        try:
            compiled = launch()
        except Exception as error:
            if isinstance(error, CannotExecute) or not _is_the_compiler_s(error):
                raise
            file, line, reason = _explained(kernel, error)
            self.broken.setdefault((name, file, line), BrokenKernel(name, file, line, reason))
            if not instructions.launches_from:
                raise
            self._load(kept_file(Path(instructions.launches_from), self._log.process, key), arguments)
            return None
        if instructions.saves_launches:
            self._save(kept_file(self._log.folder, self._log.process, key), arguments)
        return compiled

    def _save(self, path: Path, arguments: dict[str, Any]) -> None:
        with self._log.looking():
            tensors = tensors_of(arguments, "", with_numbers=False)
            size = sum(each.numel() * each.element_size() for each in tensors.values())
            if size <= self._bytes_left:
                self._bytes_left -= size
                save_tensors(path, tensors)

    def _load(self, path: Path, arguments: dict[str, Any]) -> None:
        """So that the script goes on to its other kernels with sound values."""
        with self._log.looking():
            saved = load_tensors(path)
            for name, tensor in tensors_of(arguments, "", with_numbers=False).items():
                if name in saved:
                    with contextlib.suppress(RuntimeError):  # An expanded input, which no kernel writes to.
                        tensor.data.copy_(saved[name])

    def _rounding(self, compiled: Any) -> float:
        if id(compiled) not in self._roundings:
            halves = [torch.finfo(getattr(torch, name)).eps for name in rounds_to(compiled)]
            self._roundings[id(compiled)] = (compiled, max([TF32 * uses_tf32(compiled), *halves]))
        return self._roundings[id(compiled)][1]


def _is_the_compiler_s(error: BaseException) -> bool:
    frames = inspect.getinnerframes(error.__traceback__, 0) if error.__traceback__ else []
    return isinstance(error, CompilationError) or any(frame.function in _COMPILING for frame in frames)


def _explained(kernel: Any, error: BaseException) -> tuple[str, int, str]:
    """The innermost line that is not Triton's own, and what the compiler said of it."""
    functions = list(_reachable(kernel, set()))
    function = kernel
    offset = 0
    while True:
        if isinstance(error, CompilationError):
            own = next((each for each in functions if each.src == error.src), None)
            if own:
                function = own
                offset = getattr(error.node, "lineno", 1) - 1
        if error.__cause__ is None:
            break
        error = error.__cause__
    if isinstance(error, AttributeError) and not offset:  # Triton looks names up before it compiles.
        for each in functions:
            used = re.search(rf"\.{re.escape(error.name or '')}\b", each.src)
            if used:
                function = each
                offset = each.src.count("\n", 0, used.start())
                break
    lines, first = inspect.getsourcelines(function.fn)
    definition = next((index for index, line in enumerate(lines) if line.lstrip().startswith("def ")), 0)
    said = getattr(error, "error_message", None) or str(error) or type(error).__name__
    return (
        os.path.realpath(function.fn.__code__.co_filename),
        first + definition + offset,
        first_line(said)[:300],
    )


def _reachable(function: Any, seen: set[int]) -> Iterator[Any]:
    """The kernel, and the jitted functions of its own project that it names."""
    if id(function) in seen or function.fn.__module__.startswith("triton."):
        return
    seen.add(id(function))
    yield function
    known = function.fn.__globals__
    words = set(re.findall(r"\w+", function.src))
    modules = [vars(known[word]) for word in words if inspect.ismodule(known.get(word))]
    for scope in (known, *modules):
        for word in sorted(words):
            if isinstance(scope.get(word), JITFunction):
                yield from _reachable(scope[word], seen)
