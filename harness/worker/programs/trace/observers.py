"""Traces what a script does with results: the values that it reads or saves, and its optimizers' steps.

These catch a difference however it came about, as through a constant, a custom operator or shared memory.
"""

import functools
import statistics
import sys
import time
import traceback
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from harness.recording import names
from harness.worker.programs.trace.calls import CallTracer, TracedCall
from harness.worker.programs.trace.log import Log, digests, shown
from harness.worker.programs.trace.noise import rounding_of
from harness.worker.programs.trace.values import parameters_of, tensors_of
from harness.worker.trace_file import THE_END, VARIABLES, Event, Role

_READS = ("item", "tolist", "numpy", "__repr__", "__format__", "__float__", "__int__", "__array__")


class Observers:
    def __init__(self, log: Log, calls: CallTracer, on_gpu: bool) -> None:
        self._log = log
        self._calls = calls
        self._steps: weakref.WeakKeyDictionary[torch.optim.Optimizer, int] = weakref.WeakKeyDictionary()
        self.meter = Meter() if on_gpu and log.instructions.as_written else None

    def install(self) -> None:
        register_optimizer_step_pre_hook(self._hook(self._before_step))
        register_optimizer_step_post_hook(self._hook(self._after_step))
        for name in _READS:
            self._watch(torch.Tensor, name, "read", lambda args, result: tensors_of(args[0], "value"))
        self._watch(torch, "save", "saved", lambda args, result: tensors_of(args[:1], "", with_numbers=False))
        if not self._log.instructions.as_written:  # Dynamo knows these by their identity.
            self._watch(
                torch.autograd, "grad", "differentiated", lambda args, result: tensors_of(result, "gradient")
            )
            self._watch_modules()

    def observe(self, op: str, aspect: str, place: str, tensors: Mapping[str, torch.Tensor]) -> None:
        log = self._log
        if self.meter:
            self.meter.pause()
        with log.looking():
            event = Event(
                op, aspect, log.next_in_step(op, aspect), Role.OBSERVATION, place, log.step, log.calls
            )
            event.outputs = digests(tensors)
            event.rounding = rounding_of(tensors.values())
            log.write(event, tensors)
        if self.meter:
            self.meter.resume()

    def observe_variables(self, script: str, variables: Mapping[str, Any]) -> None:
        """The script's global tensors as it ends."""
        with self._log.looking():
            public = {name: each for name, each in variables.items() if not name.startswith("_")}
            tensors = {
                name: tensor
                for key, value in public.items()
                for name, tensor in tensors_of(value, key, with_numbers=False).items()
            }
            leaves = {name: each for name, each in tensors.items() if each.is_leaf and each.requires_grad}
            gradients = tensors_of({name: each.grad for name, each in leaves.items()}, "gradient of")
        computed = {name: each for name, each in tensors.items() if each.grad_fn}
        self.observe(THE_END, "computed", script, computed | gradients)
        # Any other may come from `torch.empty`, and hold what was in its memory before.
        self.observe(
            THE_END, VARIABLES, script, {name: tensors[name] for name in tensors if name not in computed}
        )

    def _hook(self, function: Callable[..., None]) -> Callable[..., None]:
        """Dynamo must neither trace it into a graph, nor compile it by itself."""

        def hook(*args: Any) -> None:
            if self._log.can_look:
                is_compiler_on = self._log.instructions.as_written and "torch._dynamo" in sys.modules
                (torch.compiler.disable(function) if is_compiler_on else function)(*args)

        return hook

    def _before_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if _is_inside_another_step():
            return
        with self._log.looking():
            gradients = {
                f"gradient of {name}": torch.zeros(()) if each.grad is None else each.grad
                for name, each in parameters_of(optimizer).items()
            }
            found = tensors_of(gradients, "")
        self.observe(
            f"{type(optimizer).__name__}.step", "gradients", self._log.own_line(names.caller()), found
        )

    def _after_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        log = self._log
        if _is_inside_another_step():
            return
        with log.looking():
            weights = tensors_of(optimizer, "")
        self.observe(
            f"{type(optimizer).__name__}.step", "weights", self._log.own_line(names.caller()), weights
        )
        self._steps[optimizer] = self._steps.get(optimizer, 0) + 1
        if self._steps[optimizer] > log.step:
            log.step += 1
            if self.meter:
                self.meter.end_step()
        if log.step >= log.instructions.steps or time.monotonic() > log.deadline:
            log.stop()

    def _watch(self, owner: Any, name: str, aspect: str, tensors: Callable[[Any, Any], Any]) -> None:
        stock = getattr(owner, name)

        def note(place: names.Place, args: Any, result: Any) -> None:
            module = self._calls.module
            if self._calls.is_in_package or (module and names.is_in_package(module, place.file)):
                return
            with self._log.looking():
                found = tensors(args, result)
            self.observe(shown(place), aspect, self._log.own_line(place), found)

        hook = self._hook(note)

        @functools.wraps(stock)
        def watched(*args: Any, **kwargs: Any) -> Any:
            result = stock(*args, **kwargs)
            if not torch.compiler.is_compiling():
                caller = sys._getframe(1)
                if not caller.f_code.co_filename.startswith(names.PASSED_THROUGH):
                    hook(names.Place(caller.f_code.co_filename, caller.f_lineno), args, result)
            return result

        setattr(owner, name, watched)

    def _watch_modules(self) -> None:
        """With a package, a model's result is observed. With none, the model is the call."""
        stock = torch.nn.Module._call_impl
        calls = self._calls
        depth = [0]

        def call(module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
            if depth[0] or not (calls.is_outermost and calls.can_trace):
                return stock(module, *args, **kwargs)
            place = names.caller()
            op = type(module).__name__
            depth[0] += 1
            try:
                if not calls.module:
                    arguments = {"": module, "input": args, **kwargs}
                    return calls.trace(
                        TracedCall(op, place, arguments, is_container=True),
                        lambda: stock(module, *args, **kwargs),
                    )
                result = stock(module, *args, **kwargs)
            finally:
                depth[0] -= 1
            if not names.defined_in(calls.module, type(module)):
                with self._log.looking():
                    found = tensors_of(result, "result")
                self.observe(op, "model", self._log.own_line(place), found)
            return result

        torch.nn.Module._call_impl = call  # type: ignore[method-assign,assignment]


def _is_inside_another_step() -> bool:
    """A step may call its base class's, or that of an optimizer inside it."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return sum(frame.f_code.co_qualname.startswith("Optimizer.profile_hook_step.") for frame in frames) > 1


class Meter:
    """The time for a step and the peak memory on a GPU, without the harness's own share of either.

    The first step is left out. It holds compiling and autotuning, which only the first run to meet them pays.
    """

    def __init__(self) -> None:
        self._peak = 0
        self._seconds: list[float] = []
        self._this_step = 0.0
        self._resumed = time.perf_counter()

    def pause(self) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
            self._peak = max(self._peak, torch.cuda.max_memory_allocated())
        self._this_step += time.perf_counter() - self._resumed

    def resume(self) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.reset_peak_memory_stats()
        self._resumed = time.perf_counter()

    def end_step(self) -> None:
        self._seconds.append(self._this_step)
        self._this_step = 0.0
        if len(self._seconds) == 1:
            self._peak = 0

    @property
    def step_seconds(self) -> float | None:
        return statistics.median(self._seconds[1:]) if self._seconds[1:] else None

    @property
    def peak_bytes(self) -> int | None:
        return self._peak or None
