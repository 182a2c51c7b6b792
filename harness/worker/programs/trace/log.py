"""The state of one process's trace: what it has counted, where it writes, and when it is to stop."""

import collections
import contextlib
import functools
import os
import random
import sys
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from multiprocessing import current_process
from pathlib import Path
from types import FrameType

import numpy
import torch

from harness.common import tracing
from harness.recording import names
from harness.recording.overrides import inspecting
from harness.worker import trace_file
from harness.worker.programs.trace.alignment import Counterparts
from harness.worker.programs.trace.digests import digest_of, real_values
from harness.worker.programs.trace.noise import Perturber
from harness.worker.script_messages import Instructions, kept_file, save_tensors
from harness.worker.trace_file import MAIN, Digest, Event, Role, TraceWriter

_MOST_KEPT_EVENTS = 16
_MOST_KEPT_ELEMENTS = 2**25
"""Of one event."""


class _Thread(threading.local):
    is_in_harness = False


class Log:
    def __init__(self, instructions: Instructions, is_main: bool, stop: Callable[[], None]) -> None:
        self.instructions = instructions
        self.folder = Path(instructions.folder)
        self._users_files = str(self.folder.parent)
        """The mirror of them is in there too."""
        self.stop = stop
        """Ends the whole run, and does not return."""
        self.deadline = time.monotonic() + instructions.seconds
        self._thread = _Thread()
        self._reset(is_main)
        os.register_at_fork(after_in_child=lambda: self._reset(is_main=False))

    def _reset(self, is_main: bool) -> None:
        self.step = 0
        self.calls = 0
        self._is_main = is_main
        self._lock = threading.RLock()
        self._counts: collections.Counter[tuple[str, str]] = collections.Counter()
        self._writer: TraceWriter | None = None
        self._perturber: Perturber | None = None
        self._other_run: Counterparts | None = None
        self._kept_ops: set[tuple[str, str]] = set()

    def _open(self) -> TraceWriter:
        """Late, since a new process learns only after it has started which one it is."""
        with self._lock:
            if self._writer is None:
                self._writer = TraceWriter(self.folder, MAIN if self._is_main else _name_of_child())
                name = self._writer.process
                if self.instructions.noise:
                    self._perturber = Perturber(self.instructions.noise, name)
                if self.instructions.keep_where_unlike:
                    self._other_run = Counterparts(
                        trace_file.read(Path(self.instructions.keep_where_unlike), name)
                    )
            return self._writer

    @property
    def process(self) -> str:
        return self._open().process

    def perturber(self, call: int) -> Perturber | None:
        """None if the call with this number is to be left as it is."""
        self._open()
        return self._perturber if self._perturber and call >= self._perturber.first_call else None

    @property
    def can_look(self) -> bool:
        """Not at the harness's own work, nor while tensors stand for values that do not exist yet."""
        return not (
            torch.compiler.is_compiling()
            or self._thread.is_in_harness
            or torch._C._is_tracing()
            or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
        )

    @contextlib.contextmanager
    def looking(self) -> Iterator[None]:
        """Hides the harness's own torch calls from the script's modes, from autograd and from the trace."""
        before = self._thread.is_in_harness
        self._thread.is_in_harness = True
        try:
            with (
                tracing.paused(),
                inspecting(),
                torch._C._DisableTorchDispatch(),
                torch._C._DisableFuncTorch(),
            ):
                yield
        finally:
            self._thread.is_in_harness = before

    def own_line(self, caller: names.Place) -> str:
        """The innermost line of the user's own files that is running. A library's line says little."""
        frame: FrameType | None = sys._getframe(1)
        while frame:
            file = frame.f_code.co_filename
            if file.startswith(self._users_files) and "-packages/" not in file:
                return shown(names.Place(file, frame.f_lineno))
            frame = frame.f_back
        return shown(caller)

    def next_number(self, op: str, aspect: str) -> int:
        with self._lock:
            self._counts[op, aspect] += 1
            return self._counts[op, aspect] - 1

    def next_in_step(self, op: str, aspect: str) -> int:
        """A script may log by the clock. What it reads in one step is never compared with another's."""
        with self._lock:
            self._counts[op, aspect] = max(self._counts[op, aspect], self.step << 32)
            return self.next_number(op, aspect)

    def write(self, event: Event, outputs: Mapping[str, torch.Tensor]) -> None:
        """While `looking`. `outputs` are the tensors behind the event's."""
        with self._lock:
            writer = self._open()
            writer.write(event)
            if (writer.process, event.key) in self.instructions.keep or self._is_first_unlike(event):
                whole = {name: real_values(outputs[name]) for name in event.outputs}
                if sum(each.numel() for each in whole.values()) <= _MOST_KEPT_ELEMENTS:
                    save_tensors(kept_file(self.folder, writer.process, event.key), whole)
        if self.instructions.until == (writer.process, event.key):
            self.stop()

    def _is_first_unlike(self, event: Event) -> bool:
        other = self._other_run.of(event.key) if self._other_run else None
        series = (event.op, event.aspect)
        if other is None or series in self._kept_ops or len(self._kept_ops) == _MOST_KEPT_EVENTS:
            return False
        if event.role is not Role.CALL or other.outputs == event.outputs or other.inputs != event.inputs:
            return False
        self._kept_ops.add(series)
        return True


@functools.lru_cache(maxsize=4096)
def shown(place: names.Place) -> str:
    return str(place)


def digests(tensors: Mapping[str, torch.Tensor]) -> dict[str, Digest]:
    return {name: digest_of(tensor) for name, tensor in tensors.items()}


@contextlib.contextmanager
def keeping_generators() -> Iterator[None]:
    states = (torch.get_rng_state(), numpy.random.get_state(), random.getstate())
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        numpy.random.set_state(states[1])
        random.setstate(states[2])


def generator_state() -> int:
    """A checksum of the generators that a script seeds, which changes when any of them is drawn from."""
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else [])]
    checksum = 0
    for state in states:
        checksum = zlib.crc32(state.numpy().data, checksum)
    _, keys, position, *_ = numpy.random.get_state()
    return hash((checksum, int(keys[0]), position, random.getstate()[1])) % 2**63


def _name_of_child() -> str:
    """The same in every run: by its place among its parent's children, its rank, or its arguments."""
    identity = current_process()._identity
    command = zlib.crc32(os.fsencode(" ".join([os.environ.get("RANK", ""), *sys.argv])))
    return f"process-{'.'.join(map(str, identity))}-{command:08x}"
