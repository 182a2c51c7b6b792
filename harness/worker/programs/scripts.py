"""One run of a user's script in a worker: isolated from the user's files, seeded, and traced."""

import ast
import atexit
import contextlib
import ctypes
import importlib.util
import os
import random
import signal
import sys
import threading
import types
from collections.abc import Callable
from multiprocessing.util import _exit_function  # type: ignore[attr-defined]
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import numpy
import torch

from harness.device import children
from harness.device.faults import CannotExecute
from harness.recording.interception import intercept
from harness.recording.journal import Journal
from harness.recording.recorder import Recorder
from harness.recording.scripts import ScriptFailure, failure_of, files_imported_since
from harness.worker.call_trace import TRACE
from harness.worker.failures import HAS_TRITON, sendable
from harness.worker.line_coverage import COVERAGE
from harness.worker.messages import Done, RunScript
from harness.worker.programs.isolation.entering import isolate
from harness.worker.programs.trace.calls import CallTracer
from harness.worker.programs.trace.log import Log
from harness.worker.programs.trace.noise import InTorch, rounding_of
from harness.worker.programs.trace.observers import Observers
from harness.worker.programs.trace.values import memory_of
from harness.worker.script_messages import End, Ending, Instructions, save_ending
from harness.worker.session import Session

if TYPE_CHECKING:
    from harness.worker.programs.trace.launches import LaunchTracer

_FILL_NEW_MEMORY = -6
"""glibc's `M_PERTURB`."""


def run_script(session: Session, request: RunScript) -> Done:
    """How the script ended is saved with its trace. The process is of no use afterwards."""
    instructions = request.instructions
    sys.dont_write_bytecode = True
    os.environ["PYTHONDONTWRITEBYTECODE"] = "1"
    record = request.record
    recorder = (
        Recorder(session.module, Journal(Path(record.journal)), record.first_number) if record else None
    )
    script = isolate(request.scratch, request.command[0], recorder.note_write if recorder else lambda: None)
    if request.source is not None:
        Path(script).write_text(request.source, encoding="utf-8")
    if recorder:
        recorder.note_names(script)
    tracing = _Tracing(instructions, session.device == "cuda", recorder, is_main=True)
    children.call_with_torch(
        f"{__name__}:_trace_child", msgspec.msgpack.encode(instructions).hex(), session.device == "cuda"
    )
    if recorder:
        earlier = set(sys.modules)
        tracing.at_the_end = lambda: recorder.note_attributes(
            [script, *files_imported_since(earlier, session.module)]
        )
    session.seed(0)
    sys.argv = [os.path.relpath(script), *request.command[1:]]
    sys.path.insert(0, os.path.dirname(script))  # The release's own names are served ahead of any path.
    main = types.ModuleType("__main__")
    vars(main).update({"__file__": script}, **({} if request.source is None else {"display": print}))
    sys.modules["__main__"] = main
    atexit._clear()
    with contextlib.nullcontext() if instructions.as_written else COVERAGE.active():  # Those runs are timed.
        failure = failure_of(lambda: exec(_compiled(script, tracing.ignores_checks), vars(main)), script)
    if os.getpid() != tracing.pid:  # A child of a bare fork comes this way too.
        os._exit(failure.status if failure else 0)
    if not failure:
        threading._shutdown()  # type: ignore[attr-defined]
        _exit_function()  # As Python would, it waits for the threads and processes that the script started.
        tracing.observers.observe_variables(os.path.basename(script), vars(main))
    tracing.end(End.FINISHED, failure)
    return Done()


def _trace_child(instructions: str, on_gpu: bool) -> None:
    _Tracing(
        msgspec.msgpack.decode(bytes.fromhex(instructions), type=Instructions), on_gpu, None, is_main=False
    )
    random.seed(0)
    numpy.random.seed(0)
    torch.manual_seed(0)


class _Tracing:
    """Installs everything that traces this process, and writes down how the run ended."""

    def __init__(
        self, instructions: Instructions, on_gpu: bool, recorder: Recorder | None, is_main: bool
    ) -> None:
        self.pid = os.getpid()
        self.at_the_end: Callable[[], None] = lambda: None
        self.ignores_checks = bool(instructions.noise or instructions.launches_from)
        """A perturbed run would fail a script's tighter assertions, and is needed to its end."""
        self._log = Log(instructions, is_main, self._stop)
        self._compiles = self._depends_on_compiling = False
        self._launches: LaunchTracer | None = None
        calls = CallTracer(self._log, recorder)
        self.observers = Observers(self._log, calls, on_gpu)
        self.observers.install()
        if not instructions.as_written or instructions.noise:
            _keep_eager()
        elif not torch.cuda.is_available():  # For a script on the host, Dynamo's graphs run as they are.
            torch._TorchCompileInductorWrapper.__call__ = lambda _, graph, *args, **kwargs: graph.forward  # type: ignore[method-assign]
        if not instructions.as_written:
            self._trace_calls(calls)
        if instructions.noise and instructions.noise.in_torch:
            InTorch(self._perturb).__enter__()
        if self.ignores_checks:
            torch.testing.assert_close = lambda *args, **kwargs: None
        # What `torch.empty` holds on the host is then the same in every run.
        with contextlib.suppress(AttributeError):
            ctypes.CDLL(None).mallopt(_FILL_NEW_MEMORY, 0xBF)
        # Python seeds a forked child from the system.
        os.register_at_fork(after_in_child=lambda: random.seed(0))

    def _trace_calls(self, calls: CallTracer) -> None:
        if calls.module:
            intercept(calls.module, calls)
        if HAS_TRITON:
            from harness.worker.programs.trace.launches import LaunchTracer  # Late, as it brings Triton.

            self._launches = LaunchTracer(calls)
            self._launches.install()
        stock = torch.compile

        def compile_noted(*args: Any, **kwargs: Any) -> Any:
            self._compiles = True
            self._depends_on_compiling |= kwargs.get("fullgraph", False)
            self._depends_on_compiling |= kwargs.get("backend") not in (None, "inductor")
            return stock(*args, **kwargs)

        torch.compile = compile_noted

    def _perturb(self, inputs: list[torch.Tensor], outputs: list[torch.Tensor]) -> None:
        perturber = self._log.perturber(0)
        if perturber and self._log.can_look:
            with self._log.looking():
                rounding = rounding_of([*inputs, *outputs])
                for tensor in outputs:
                    if memory_of(tensor) not in map(memory_of, inputs):
                        perturber.perturb(tensor, rounding)

    def _stop(self) -> None:
        """At once: an exception could be caught, and would not reach the script's other processes."""
        self.end(End.STOPPED, None)
        os.killpg(0, signal.SIGKILL)

    def end(self, end: End, failure: ScriptFailure | None) -> None:
        if os.getpid() == self.pid:
            self.at_the_end()
        meter = self.observers.meter
        ending = Ending(
            end,
            steps=self._log.step,
            launches=self._launches.count if self._launches else 0,
            kernels=self._launches.kernels if self._launches else 0,
            compiles=self._compiles or _has_compiled(),
            depends_on_compiling=self._depends_on_compiling,
            broken_kernels=list(self._launches.broken.values()) if self._launches else [],
            faults=TRACE.faults,
            marks=COVERAGE.take(),
            step_seconds=meter.step_seconds if meter else None,
            peak_bytes=meter.peak_bytes if meter else None,
        )
        if failure:
            ending = msgspec.structs.replace(
                ending,
                end=End.GAP if failure.exception == CannotExecute.__name__ else End.FAILED,
                failure=sendable(failure.text[:2000]),
                place=failure.place,
                exception=failure.exception,
            )
        save_ending(self._log.folder, ending)


def _keep_eager() -> None:
    """Dynamo would trace the harness's own wrappers. A compiled model keeps its attributes and names."""
    if "torch._dynamo" in sys.modules:
        torch.compiler.set_stance("force_eager")
    else:
        children.after_import("torch._dynamo", _keep_eager)


def _has_compiled() -> bool:
    """Whether Dynamo made a graph, for the script or for a package."""
    utilities = sys.modules.get("torch._dynamo.utils")
    return bool(utilities and utilities.counters["stats"]["unique_graphs"])


def _compiled(script: str, ignores_checks: bool) -> types.CodeType:
    tree = ast.parse(importlib.util.decode_source(Path(script).read_bytes()), script)
    return compile(
        _WithoutAssertions().visit(tree) if ignores_checks else tree, script, "exec", dont_inherit=True
    )


class _WithoutAssertions(ast.NodeTransformer):
    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        """The condition is still evaluated, since it may make calls."""
        return ast.copy_location(ast.Expr(node.test), node)
