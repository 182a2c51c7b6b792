"""Chooses which of a program's calls to keep, and writes those to a journal."""

import collections
import contextlib
import math
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec
import torch

from harness.device.faults import CannotExecute
from harness.recording import file, names, results, signatures
from harness.recording.attributes import attribute_uses
from harness.recording.calls import capture_call
from harness.recording.capture import (
    Capture,
    Unrecordable,
    sample_of,
)
from harness.recording.construction import Construction, construction_of, remember
from harness.recording.interception import Callee, Function
from harness.recording.journal import Journal
from harness.recording.line_trace import LineTrace
from harness.recording.model import Call, Sample, Unrecorded, Use, invocation_of, with_invocation
from harness.recording.optimizers import OptimizerRun
from harness.recording.signatures import Signature
from harness.suite.op import Args

_MOST_WITHOUT_NEW_CODE = 24
"""Calls of one op. Past this many, only one that runs new code is kept."""
_MOST_CALLS = 64
_MOST_SIGNATURES = 20_000
_MOST_NOTES = 5_000
_MOST_SAMPLE_BYTES = file.MOST_BYTES * 3 // 4
_current_backward_pass = torch._C._current_graph_task_id


class _Depth(threading.local):
    is_inside = False


@dataclass
class _Tally:
    """Of calls that are likely to run the same code: those of one signature with rough sizes."""

    count: int = 0
    next_capture: int = 0
    """They are captured ever more rarely, in case a later one runs new code."""
    is_recordable: bool = True
    elements: int = 0


@dataclass
class _Kept:
    """The calls of one op that are in the recording."""

    code: set[object] = field(default_factory=set)
    sizes: dict[Signature, list[Signature]] = field(default_factory=dict)
    """Their signatures with rough sizes, by the same without sizes."""
    count: int = 0

    def wants(self, signature: Signature, code: set[object]) -> bool:
        """Any call that runs new code, and two that differ only in their sizes if those are far apart."""
        if code - self.code:
            return self.count < _MOST_CALLS
        alike = self.sizes.get(signatures.without_sizes(signature), [])
        is_new = len(alike) < 2 and signatures.with_rough_sizes(signature) not in alike
        return is_new and self.count < _MOST_WITHOUT_NEW_CODE

    def add(self, signature: Signature, code: set[object]) -> None:
        alike = self.sizes.setdefault(signatures.without_sizes(signature), [])
        alike.append(signatures.with_rough_sizes(signature))
        self.code |= code
        self.count += 1


class Recorder:
    """An `interception.Listener`. Without a journal it only tells `on_size` of each call's largest tensor."""

    def __init__(self, module: str, journal: Journal | None, first_number: int = 0) -> None:
        self.module = module
        self.journal = journal
        self.on_size: Callable[[int], None] | None = None
        """It may raise, to keep a call from being made. The call is then recorded all the same."""
        self._number = first_number
        self._depth = _Depth()
        self._by_signature: dict[Signature, _Tally] = {}
        self._by_rough_sizes: dict[Signature, _Tally] = {}
        self._kept: dict[str, _Kept] = collections.defaultdict(_Kept)
        self._runs: weakref.WeakKeyDictionary[torch.optim.Optimizer, OptimizerRun | None]
        self._runs = weakref.WeakKeyDictionary()
        self._noted: set[object] = set()
        self._called: list[Use] = []
        self._digests: set[str] = set()
        self._sample_bytes = 0
        self._writes = 0
        os.register_at_fork(after_in_child=self._stop)  # A data loader's workers.

    def _stop(self) -> None:
        self.journal = None

    def note_write(self) -> None:
        """A call that changes a file is not kept, since making it again would change the user's own."""
        self._writes += 1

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
            signature = (
                callee,
                torch.is_grad_enabled(),
                torch._C._is_any_autocast_enabled(),
                *signatures.exact(args),
            )
            if kwargs:
                signature += (*kwargs, *signatures.exact(kwargs.values()))
        try:
            known = self._by_signature.get(signature)
        except TypeError:  # A size is symbolic, so torch is only tracing the call, as `opcheck` does.
            return self._run(callee.function, args, kwargs, is_inside=True)
        tally = known or self._tally_of(signature)
        tally.count += 1
        if callee.method == "step" and isinstance(args[0], torch.optim.Optimizer):
            return self._step(callee, signature, args, kwargs)
        if tally.count > tally.next_capture and self.journal:
            return self._capture(callee, signature, tally, args, kwargs)
        if self.on_size:
            self.on_size(tally.elements)
        depth.is_inside = tally.is_recordable
        try:
            return callee.function(*args, **kwargs)
        finally:
            depth.is_inside = False

    def _tally_of(self, signature: Signature) -> _Tally:
        if len(self._by_signature) == _MOST_SIGNATURES:
            self._by_signature.clear()
        rough = signatures.with_rough_sizes(signature)
        tally = self._by_rough_sizes.get(rough)
        if tally is None:
            tally = _Tally(elements=max(map(math.prod, signatures.shapes(signature)), default=0))
            if len(self._by_rough_sizes) < _MOST_SIGNATURES:
                self._by_rough_sizes[rough] = tally
            else:
                tally.next_capture = 2**62
                self.note_unrecorded(
                    "further calls", f"it makes over {_MOST_SIGNATURES} kinds of call", names.caller()
                )
        self._by_signature[signature] = tally
        return tally

    def _capture(self, callee: Callee, signature: Signature, tally: _Tally, args: Any, kwargs: Any) -> Any:
        """Make the call with its arguments saved and its lines traced, and keep it if it is new."""
        place = names.caller()
        by_package = names.is_in_package(self.module, place.file)
        if by_package and not names.exported_as(self.module, callee.named):
            return callee.function(*args, **kwargs)  # A helper, which the next release is free to change.
        tally.next_capture = 4 * tally.count
        capture = Capture(self.module, place.file)
        try:
            op, captured = self.unheard(lambda: capture_call(callee, capture, place, args, kwargs))
        except Unrecordable as reason:
            tally.is_recordable = False
            self._note_uses(capture.uses)
            self.note_unrecorded(self._name_of(callee, place), str(reason), place)
            return callee.function(*args, **kwargs)

        # A function without tensors may be a whole program, whose own calls are the ones to keep.
        tally.is_recordable = bool(capture.tensors)
        trace = LineTrace(self.module)
        tally.elements = max([tally.elements, *(tensor.numel() for tensor in capture.tensors.values())])
        is_made = False
        writes = self._writes
        try:
            if self.on_size:
                self.on_size(tally.elements)
            is_made = True
            with trace.active() if tally.is_recordable else contextlib.nullcontext():
                result = self._run(callee.function, args, kwargs, tally.is_recordable)
        except BaseException as error:
            # A call that raises may be invalid. One that is only too much for this machine is not.
            if (not is_made or isinstance(error, CannotExecute)) and self._keep(op, signature, trace.code):
                self.write(op, captured, capture, place, trace.ran)
            raise
        self._note_uses(capture.uses)
        outputs = results.tensors_in(result)
        if self._writes > writes:
            self.note_unrecorded(op, "it writes a file", place)
        elif not capture.tensors and not outputs:
            if not by_package:
                self.note_unrecorded(op, "it takes and returns no tensor", place, has_tensors=False)
        elif self._keep(op, signature, trace.code):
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

    def _step(self, callee: Callee, signature: Signature, args: Any, kwargs: Any) -> Any:
        """An optimizer's first steps are one call, which grows with each."""
        optimizer, *given = args
        run = self._run_of(callee, signature, optimizer)
        closure = next(iter([*given, *kwargs.values()]), None)

        def evaluated() -> Any:
            assert closure
            loss = self._run(closure, (), {}, is_inside=False)  # It is the program's own code.
            if run:
                run.note_gradients(optimizer)
            return loss

        if callable(closure):
            args = (optimizer, evaluated)
            kwargs = {}
        if run is None:
            return self._run(callee.function, args, kwargs, is_inside=True)
        run.note_gradients(optimizer)
        with run.trace.active():
            result = self._run(callee.function, args, kwargs, is_inside=True)
        try:
            call = self.write(
                run.op, run.stepped(optimizer), run.capture, run.place, run.trace.ran, run.number
            )
            run.number = call.number if call else None
            if run.is_complete:
                self._runs[optimizer] = None
        except Unrecordable as reason:
            self._runs[optimizer] = None
            self.note_unrecorded(run.op, str(reason), run.place)
        return result

    def _run_of(self, callee: Callee, signature: Signature, optimizer: Any) -> OptimizerRun | None:
        """None if this optimizer's steps are not wanted, or no longer."""
        construction = construction_of(optimizer)
        if construction and self.journal and optimizer not in self._runs:
            self._runs[optimizer] = None
            place = names.caller()
            try:
                run = self.unheard(lambda: OptimizerRun(self.module, optimizer, construction, place))
                if self._keep(run.op, signature, set()):
                    self._runs[optimizer] = run
            except Unrecordable as reason:
                self.note_unrecorded(self._name_of(callee, place), str(reason), place)
        return self._runs.get(optimizer)

    def _keep(self, op: str, signature: Signature, code: set[object]) -> bool:
        """Count the call among the op's kept ones, unless it has enough of that kind."""
        is_wanted = self._kept[op].wants(signature, code)
        if is_wanted:
            self._kept[op].add(signature, code)
        return is_wanted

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
                self._called.append(use)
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
            key = (use.path, use.method, use.arguments)
            if use.arguments and key not in self._noted and len(self._called) < _MOST_NOTES:
                self._called.append(use)
            self._note(key, use)

    def note_attributes(self, files: Sequence[str]) -> None:
        """Once a script has ended. `files` are the script and the modules that it imported."""
        for use in attribute_uses(self.module, files, self._called):
            self._note((use.path, use.imports), use)

    def note_unrecorded(self, op: str, reason: str, place: names.Place, has_tensors: bool = True) -> None:
        self._note((op, reason), Unrecorded(op, reason[:300], str(place), has_tensors))

    def _note(self, key: object, entry: Use | Unrecorded) -> None:
        if self.journal and key not in self._noted and len(self._noted) < _MOST_NOTES:
            self._noted.add(key)
            self.journal.append(entry)
