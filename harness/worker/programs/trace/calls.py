"""Traces a script's calls into a package: what each takes, returns and changes."""

import collections
import contextlib
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch

from harness.recording import names
from harness.recording.calls import positional_names
from harness.recording.interception import Callee, Function, Listener
from harness.worker.programs.trace.gradients import GraphBefore, trace_backward
from harness.worker.programs.trace.log import Log, digests, generator_state, keeping_generators
from harness.worker.programs.trace.noise import rounding_of
from harness.worker.programs.trace.values import held_in_subclasses, memory_of, parameters_of, tensors_of
from harness.worker.trace_file import Event, Role, written_name

_REMEMBERED_RESULTS = 4
"""Of each op, to see whether a later call hands out the same memory."""


class _Level(Enum):
    SCRIPT = auto()
    CONTAINER = auto()
    """In a call that was given the script's own code, such as a whole model. Calls from there are traced."""
    PACKAGE = auto()


class _Thread(threading.local):
    level = _Level.SCRIPT
    kernel_rounding = 0.0


@dataclass(frozen=True)
class TracedCall:
    op: str
    place: names.Place
    arguments: dict[str, Any]
    role: Role = Role.CALL
    is_container: bool = False


class CallTracer:
    """An `interception.Listener`. It passes each call on to the recorder, if there is one."""

    def __init__(self, log: Log, recorder: Listener | None) -> None:
        self.log = log
        self.module = log.instructions.module
        self._recorder = recorder
        self._thread = _Thread()
        self._names: dict[tuple[Callee, int], list[str]] = {}
        self._ops: dict[tuple[object, ...], str] = {}
        self._results: dict[str, collections.deque[weakref.ref[torch.UntypedStorage]]]
        self._results = collections.defaultdict(lambda: collections.deque(maxlen=_REMEMBERED_RESULTS))

    @property
    def is_in_package(self) -> bool:
        return self._thread.level is _Level.PACKAGE

    @property
    def is_outermost(self) -> bool:
        return self._thread.level is _Level.SCRIPT

    @property
    def can_trace(self) -> bool:
        """Checkpointing makes calls again in the backward pass."""
        return not self.is_in_package and torch._C._current_graph_task_id() == -1 and self.log.can_look

    def note_rounding(self, rounding: float) -> None:
        """Of a kernel that the current call launched."""
        self._thread.kernel_rounding = max(self._thread.kernel_rounding, rounding)

    def unheard(self, function: Callable[[], Any]) -> Any:
        """An import. Whatever random numbers it draws, the script's data must be the same on both sides."""
        with keeping_generators():
            return self._at(
                _Level.PACKAGE, lambda: self._recorder.unheard(function) if self._recorder else function()
            )

    def launched(self, kernel: Function) -> None:
        if self._recorder:
            self._recorder.launched(kernel)

    def call(self, callee: Callee, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        def make() -> Any:
            return (
                self._recorder.call(callee, args, kwargs)
                if self._recorder
                else callee.function(*args, **kwargs)
            )

        if not self.can_trace:
            return make()
        place = names.caller()
        given = args[callee.takes_self :]
        if (callee, len(given)) not in self._names:
            self._names[callee, len(given)] = positional_names(callee, given)
        arguments = dict(zip(self._names[callee, len(given)], given, strict=True)) | kwargs
        is_container = any(map(self._is_foreign_code, (*args, *kwargs.values())))
        if callee.takes_self:
            arguments[""] = args[0]  # Its parameters go by their own names.
            if isinstance(args[0], torch.optim.Optimizer):
                arguments["gradient of"] = {name: each.grad for name, each in parameters_of(args[0]).items()}
        op = self._op(callee, type(args[0]) if callee.takes_self else callee.named, place)
        return self.trace(TracedCall(op, place, arguments, self.role_at(place), is_container), make)

    def construct(self, init: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        def make() -> None:
            self._recorder.construct(init, args, kwargs) if self._recorder else init(*args, **kwargs)

        if not self.can_trace:
            make()
            return
        place = names.caller()
        op = self._op(None, type(args[0]), place)
        with self.log.looking():
            before = generator_state()
        self._at(_Level.PACKAGE, make)
        with self.log.looking():
            made = {} if isinstance(args[0], torch.optim.Optimizer) else tensors_of(args[0], "")
            event = self._event(op, "constructor", self.role_at(place), place)
            made |= held_in_subclasses(args[0], "")
            event.side_effects = digests({f"initial {name}": each for name, each in made.items()})
            event.rounding = rounding_of(made.values())
            event.generators = (before, generator_state())
            self.log.write(event, {})

    def role_at(self, place: names.Place) -> Role:
        is_inner = self.module and not self.is_outermost and names.is_in_package(self.module, place.file)
        return Role.INNER_CALL if is_inner else Role.CALL

    def trace(self, call: TracedCall, make: Callable[[], Any]) -> Any:
        log = self.log
        with log.looking():
            event = self._event(call.op, "forward", call.role, call.place)
            log.calls += 1
            inputs = _inputs(call.arguments)
            event.inputs = digests(inputs)
            event.rounding = rounding_of(inputs.values())
            held_before = _held(call)
            generators = generator_state()
            graph = GraphBefore(inputs)
            perturber = log.perturber(event.start)
            restore = perturber.perturb_for_a_while(inputs.values(), event.rounding) if perturber else None
        self._thread.kernel_rounding = 0.0
        try:
            result = self._at(_Level.CONTAINER if call.is_container else _Level.PACKAGE, make)
        except (Exception, SystemExit) as error:
            with (
                log.looking(),
                contextlib.suppress(RuntimeError),
            ):  # A GPU that has faulted does nothing more.
                event.raised = type(error).__name__
                log.write(event, {})
                if restore:
                    restore()
            raise
        with log.looking():
            if restore:
                restore()
            outputs = tensors_of(result, "result")
            event.rounding = max(event.rounding, rounding_of(outputs.values()), self._thread.kernel_rounding)
            event.aliases = self._aliases(call.op, inputs, outputs)
            for name, tensor in outputs.items():
                if perturber and name not in event.aliases:
                    perturber.perturb(tensor, event.rounding)
            event.generators = (generators, generator_state())
            written = self._note_results(event, call, outputs)
            held = held_in_subclasses(result, "result") | _held(call)
            event.side_effects |= digests(
                {name: each for name, each in held.items() if each is not held_before.get(name)}
            )
            if not call.is_container:
                trace_backward(log, event, graph, outputs)
            log.write(event, outputs | written)
        return result

    def _note_results(
        self, event: Event, call: TracedCall, outputs: dict[str, torch.Tensor]
    ) -> dict[str, torch.Tensor]:
        """Returns the arguments that the call wrote to. Kernels do that without telling autograd."""
        now = _inputs(call.arguments, with_numbers=False)
        after = {name: each for name, each in digests(now).items() if each != event.inputs.get(name)}
        changed = {written_name(name): each for name, each in after.items()}
        event.outputs = digests(outputs)
        if outputs:
            event.side_effects = changed
        else:  # Writing to them is all that it is for.
            event.outputs = changed
        return {written_name(name): now[name] for name in after}

    def _aliases(
        self, op: str, inputs: dict[str, torch.Tensor], outputs: dict[str, torch.Tensor]
    ) -> dict[str, str]:
        earlier = (reference() for reference in self._results[op])
        owners = {storage.data_ptr(): "an earlier result" for storage in earlier if storage is not None}
        owners |= {memory_of(each): f"`{name}`" for name, each in inputs.items()}
        aliases = {}
        for name, tensor in outputs.items():
            memory = memory_of(tensor)
            if memory and memory in owners:
                aliases[name] = owners[memory]
            elif memory:
                owners[memory] = f"`{name}`"
                self._results[op].append(weakref.ref(tensor.untyped_storage()))
        return aliases

    def _event(self, op: str, aspect: str, role: Role, place: names.Place) -> Event:
        log = self.log
        return Event(op, aspect, log.next_number(op, aspect), role, log.own_line(place), log.step, log.calls)

    def _at(self, level: _Level, function: Callable[[], Any]) -> Any:
        before = self._thread.level
        self._thread.level = level
        try:
            return function()
        finally:
            self._thread.level = before

    def _is_foreign_code(self, value: Any) -> bool:
        if isinstance(value, torch.nn.Module):
            return not names.defined_in(self.module, type(value))
        is_function = callable(value) and not isinstance(value, type | torch.Tensor)
        return is_function and not f"{getattr(value, '__module__', '')}.".startswith(
            ("torch.", f"{self.module}.")
        )

    def _op(self, callee: Callee | None, named: Any, place: names.Place) -> str:
        """As the recorder names it. A method that was put on a foreign class goes by its own class."""
        key = (callee, named if isinstance(named, type) else None, place.file)
        if key not in self._ops:
            if callee and callee.takes_self and not names.defined_in(self.module, named):
                named = callee.named
            path = names.path_of(self.module, named, place.file)
            path = (
                path
                or f"{getattr(named, '__module__', self.module)}.{getattr(named, '__qualname__', 'call')}"
            )
            is_plain = not callee or callee.method in ("", "apply", "forward", "__call__")
            is_step = callee and callee.method == "step" and issubclass(named, torch.optim.Optimizer)
            self._ops[key] = path if is_plain or is_step or not callee else f"{path}.{callee.method}"
        return self._ops[key]


def _held(call: TracedCall) -> dict[str, torch.Tensor]:
    return held_in_subclasses(call.arguments, "")


def _inputs(arguments: dict[str, Any], with_numbers: bool = True) -> dict[str, torch.Tensor]:
    found: dict[str, torch.Tensor] = {}
    for name, value in arguments.items():
        found |= tensors_of(value, name, with_numbers)
    return found
