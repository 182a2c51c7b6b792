"""Chooses which of a program's calls to keep, and writes those to a journal."""

import collections
import contextlib
import math
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import msgspec
import torch

from harness.device.faults import CannotExecute
from harness.recording import file, kinds, names, results
from harness.recording.capture import (
    Capture,
    Unrecordable,
    default_options,
    dtype_name,
    named_arguments,
    sample_of,
)
from harness.recording.construction import Construction, construction_of, remember
from harness.recording.interception import Callee, Function
from harness.recording.journal import Journal
from harness.recording.line_trace import LineTrace
from harness.recording.model import Call, Invocation, Sample, Unrecorded, Use, invocation_of, with_invocation
from harness.recording.optimizers import OptimizerRun
from harness.suite.op import Args

_MOST_SIGNATURES = 24
"""Calls of one op. Past this many, only one that runs new code is kept."""
_MOST_CALLS = 64
_MOST_KEYS = 20_000
_MOST_NOTES = 5_000
_MOST_SAMPLE_BYTES = file.MOST_BYTES * 3 // 4
_current_backward_pass = torch._C._current_graph_task_id


class _Depth(threading.local):
    is_inside = False


@dataclass
class _Kind:
    """Calls that are likely to run the same code."""

    count: int = 0
    next_look: int = 0
    """They are looked at ever more rarely, in case a later one runs new code."""
    is_recordable: bool = True
    elements: int = 0


@dataclass
class _Kept:
    """Of one op."""

    code: set[object] = field(default_factory=set)
    buckets: dict[kinds.Key, list[kinds.Key]] = field(default_factory=dict)
    """By signature."""
    count: int = 0

    def takes(self, key: kinds.Key, code: set[object]) -> bool:
        """Two of each signature, if their sizes are far apart, and any that runs new code."""
        alike = self.buckets.get(kinds.signature(key), [])
        is_new_kind = len(alike) < 2 and kinds.bucket(key) not in alike
        if self.count >= (_MOST_CALLS if code - self.code else _MOST_SIGNATURES * is_new_kind):
            return False
        self.buckets[kinds.signature(key)] = [*alike, kinds.bucket(key)]
        self.code |= code
        self.count += 1
        return True


class Recorder:
    """An `interception.Listener`. Without a journal it only tells `on_size` of each call's largest tensor."""

    def __init__(self, module: str, journal: Journal | None, first_number: int = 0) -> None:
        self.module = module
        self.journal = journal
        self.on_size: Callable[[int], None] | None = None
        """It may raise, to keep a call from being made. The call is then recorded all the same."""
        self._number = first_number
        self._depth = _Depth()
        self._by_key: dict[kinds.Key, _Kind] = {}
        self._by_bucket: dict[kinds.Key, _Kind] = {}
        self._kept: dict[str, _Kept] = collections.defaultdict(_Kept)
        self._noted: set[object] = set()
        self._digests: set[str] = set()
        self._sample_bytes = 0
        os.register_at_fork(after_in_child=self._stop)  # A data loader's workers.

    def _stop(self) -> None:
        self.journal = None

    def unheard(self, function: Callable[[], Any]) -> Any:
        return self._run(function, (), {}, is_inside=True)

    def _run(self, function: Function, args: Any, kwargs: Any, is_inside: bool) -> Any:
        depth = self._depth
        before = depth.is_inside
        depth.is_inside = is_inside
        try:
            return function(*args, **kwargs)
        finally:
            depth.is_inside = before

    def construct(self, init: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        made, *given = args
        if construction_of(made):  # This is the constructor of a base class.
            self._run(init, args, kwargs, is_inside=True)
            return
        construction = Construction(init, tuple(given), kwargs, names.caller())
        remember(made, construction)
        self._run(init, args, kwargs, is_inside=True)
        self.unheard(lambda: construction.note_state(made))

    def launched(self, kernel: Function) -> None:
        if not self._depth.is_inside and _current_backward_pass() == -1:
            name = f"{kernel.__module__}.{kernel.__qualname__}"
            self.note_unrecorded(
                name, "a kernel that is launched outside any call that can be recorded", names.caller()
            )

    def call(self, callee: Callee, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        depth = self._depth
        if depth.is_inside or _current_backward_pass() != -1:
            return callee.function(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            key = (callee, torch.is_grad_enabled(), torch._C._is_any_autocast_enabled(), *kinds.exact(args))
            if kwargs:
                key += (*kwargs, *kinds.exact(kwargs.values()))
        kind = self._by_key.get(key) or self._kind_of(key)
        kind.count += 1
        if callee.method == "step" and isinstance(args[0], torch.optim.Optimizer):
            return self._step(callee, key, args, kwargs)
        if kind.count > kind.next_look and self.journal:
            return self._look(callee, key, kind, args, kwargs)
        if self.on_size:
            self.on_size(kind.elements)
        depth.is_inside = kind.is_recordable
        try:
            return callee.function(*args, **kwargs)
        finally:
            depth.is_inside = False

    def _kind_of(self, key: kinds.Key) -> _Kind:
        if len(self._by_key) == _MOST_KEYS:
            self._by_key.clear()
        bucket = kinds.bucket(key)
        kind = self._by_bucket.get(bucket)
        if kind is None:
            kind = _Kind(elements=max(map(math.prod, kinds.shapes(key)), default=0))
            if len(self._by_bucket) < _MOST_KEYS:
                self._by_bucket[bucket] = kind
            else:
                kind.next_look = 2**62
                self.note_unrecorded(
                    "further calls", f"it makes over {_MOST_KEYS} kinds of call", names.caller()
                )
        self._by_key[key] = kind
        return kind

    def _look(self, callee: Callee, key: kinds.Key, kind: _Kind, args: Any, kwargs: Any) -> Any:
        """Make the call with its arguments saved and its lines traced, and keep it if it is new."""
        place = names.caller()
        by_package = names.is_in_package(self.module, place.file)
        if by_package and not names.exported_as(self.module, callee.named):
            return callee.function(*args, **kwargs)  # A helper, which the next release is free to change.
        kind.next_look = 4 * kind.count
        capture = Capture(self.module, place.file)
        try:
            op, captured = self.unheard(lambda: self._captured(callee, capture, place, args, kwargs))
        except Unrecordable as reason:
            kind.is_recordable = False
            self._note_uses(capture.uses)
            self.note_unrecorded(self._name_of(callee, place), str(reason), place)
            return callee.function(*args, **kwargs)

        # A function without tensors may be a whole program, whose own calls are the ones to keep.
        kind.is_recordable = bool(capture.tensors)
        trace = LineTrace(self.module)
        kind.elements = max([kind.elements, *(tensor.numel() for tensor in capture.tensors.values())])
        is_made = False
        try:
            if self.on_size:
                self.on_size(kind.elements)
            is_made = True
            with trace.active() if kind.is_recordable else contextlib.nullcontext():
                result = self._run(callee.function, args, kwargs, kind.is_recordable)
        except BaseException as error:
            # A call that raises may be invalid. One that is only too much for this machine is not.
            if (not is_made or isinstance(error, CannotExecute)) and self._kept[op].takes(key, trace.code):
                self.write(op, captured, capture, place, trace.ran)
            raise
        self._note_uses(capture.uses)
        outputs = results.tensors_in(result)
        if not capture.tensors and not outputs:
            if not by_package:
                self.note_unrecorded(op, "it takes and returns no tensor", place, has_tensors=False)
        elif self._kept[op].takes(key, trace.code):
            call = self.write(op, captured, capture, place, trace.ran)
            for name, output in outputs.items():
                if call and output.grad_fn is not None:
                    output.register_hook(self._upstream_hook(call, name))
        return result

    def _name_of(self, callee: Callee, place: names.Place) -> str:
        path = names.path_of(self.module, callee.named, place.file) or getattr(
            getattr(callee.function, "__self__", callee.function), "__qualname__", "a function"
        )
        return (
            path
            if callee.method in ("", "apply", "forward", "step", "__call__")
            else f"{path}.{callee.method}"
        )

    def _captured(
        self, callee: Callee, capture: Capture, place: names.Place, args: Any, kwargs: Any
    ) -> tuple[str, Args]:
        """The op's name, and the call's arguments."""
        captured: Args = {}
        if callee.takes_self:
            made, *args = args
            construction = construction_of(made)
            if not names.defined_in(self.module, type(made)):
                raise Unrecordable(
                    f"it is called on a {type(made).__name__}, which is not the package's class"
                )
            path = op = capture.path_of(type(made), construction.place.file if construction else "")
            if callee.method not in ("forward", "__call__"):
                op = f"{path}.{callee.method}"
            positional = named_arguments(callee.function, args, skip=1)
        elif callee.method == "apply":
            op = capture.path_of(callee.named)
            path = op
            takes_context = callee.named.setup_context is torch.autograd.Function.setup_context
            positional = named_arguments(callee.named.forward, args, skip=takes_context)
        else:
            path = op = capture.path_of(callee.named)
            positional = named_arguments(callee.function, args, skip=0)
        by_package = names.is_in_package(self.module, place.file)
        capture.uses.append(
            Use(path, str(place), (len(args), tuple(kwargs)), callee.method or None, by_package=by_package)
        )

        captured = capture.arguments(dict(zip(positional, args, strict=True)) | kwargs)
        invocation = Invocation(0, path, positional=positional, no_grad=not torch.is_grad_enabled())
        if callee.method != "apply":  # That takes no keywords.
            invocation.defaults = default_options(callee.function, captured)
        if callee.takes_self:
            captured["self"] = capture.value(made, "self")
            invocation.method = callee.method
        elif callee.method:
            invocation.path = f"{path}.{callee.method}"
        for device in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device):
                invocation.autocast = dtype_name(torch.get_autocast_dtype(device))
        return op, capture.finish(captured, invocation)

    def _step(self, callee: Callee, key: kinds.Key, args: Any, kwargs: Any) -> Any:
        """An optimizer's first steps are one call, which grows with each."""
        optimizer, *given = args
        construction = construction_of(optimizer)
        if construction and construction.run is None and self.journal:
            place = names.caller()
            construction.run = False
            try:
                run = self.unheard(lambda: OptimizerRun(self.module, optimizer, construction, place))
                if self._kept[run.op].takes(key, set()):
                    construction.run = run
            except Unrecordable as reason:
                self.note_unrecorded(self._name_of(callee, place), str(reason), place)
        run = construction.run if construction else None
        closure = next(iter([*given, *kwargs.values()]), None)
        is_wanted = bool(run) and not run.is_complete  # type: ignore[union-attr]

        def evaluated() -> Any:
            assert closure
            loss = self._run(closure, (), {}, is_inside=False)  # It is the program's own code.
            if is_wanted:
                run.note_gradients(optimizer)  # type: ignore[union-attr]
            return loss

        if callable(closure):
            args = (optimizer, evaluated)
            kwargs = {}
        if not run or not is_wanted:
            return self._run(callee.function, args, kwargs, is_inside=True)
        run.note_gradients(optimizer)
        with run.trace.active():
            result = self._run(callee.function, args, kwargs, is_inside=True)
        try:
            call = self.write(
                run.op, run.stepped(optimizer), run.capture, run.place, run.trace.ran, run.number
            )
            run.number = call.number if call else None
        except Unrecordable as reason:
            construction.run = False  # type: ignore[union-attr]
            self.note_unrecorded(run.op, str(reason), run.place)
        return result

    def write(
        self,
        op: str,
        args: Args,
        capture: Capture,
        place: names.Place,
        ran: list[str],
        number: int | None = None,
    ) -> Call | None:
        if not self.journal:
            return None
        if self._sample_bytes > _MOST_SAMPLE_BYTES or self._number >= file.MOST_CALLS:
            self.note_unrecorded(op, "the recording is full", place)
            return None
        if number is None:
            number = self._number
            self._number += 1
            for use in capture.uses:
                self.journal.append(msgspec.structs.replace(use, call=number))
        for sample in capture.samples.values():
            self._write_sample(sample)
        call = Call(number, op, file.as_text(with_invocation(args, number=number)), str(place), ran)
        self.journal.append(call)
        return call

    def _write_sample(self, sample: Sample) -> None:
        if self.journal and sample.digest not in self._digests:
            self._digests.add(sample.digest)
            self._sample_bytes += len(sample.content)
            self.journal.append(sample)

    def _upstream_hook(self, call: Call, name: str) -> Callable[[torch.Tensor | None], None]:
        def note(gradient: torch.Tensor | None) -> None:
            args = file.args_of(call)
            upstream = invocation_of(args).upstream
            if gradient is None or gradient.layout != torch.strided or name in upstream or not self.journal:
                return
            sample = sample_of(gradient)
            self._write_sample(sample)
            call.args = file.as_text(with_invocation(args, upstream=upstream | {name: sample.digest}))
            self.journal.append(call)

        return note

    def note_names(self, script: str) -> None:
        """The package's names that a script cannot run without, whether or not it calls them."""
        needed = (each for each in names.mentions(self.module, script) if not each.is_guarded)
        self._note_uses([Use(each.path, str(names.Place(script, each.line))) for each in needed])

    def _note_uses(self, uses: list[Use]) -> None:
        for use in uses:
            self._note((use.path, use.method, use.arguments), use)

    def note_unrecorded(self, op: str, reason: str, place: names.Place, has_tensors: bool = True) -> None:
        self._note((op, reason), Unrecorded(op, reason[:300], str(place), has_tensors))

    def _note(self, key: object, entry: Use | Unrecorded) -> None:
        if self.journal and key not in self._noted and len(self._noted) < _MOST_NOTES:
            self._noted.add(key)
            self.journal.append(entry)
