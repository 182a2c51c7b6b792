"""Tells the call's trace what an extension did: which lines ran, and what its kernels compared.

The emulator says which lines of a kernel ran. On a GPU, all lines of a launched kernel count, and only those
operands are known that are constants. Host code sets a byte for each line in both.
"""

import ctypes
import functools
import linecache
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from harness.changes.cpp.outline import Outline, outline_of
from harness.device.faults import Line
from harness.device.numbers import Array
from harness.device.ptx.cuda import calls
from harness.device.ptx.kernel import CudaKernel, ProjectFiles, embedded_module
from harness.device.ptx.launch import CudaLaunch
from harness.device.ptx.syntax import Unreadable
from harness.targets.extensions.commands import Machine
from harness.targets.extensions.units import Unit
from harness.worker.call_trace import TRACE
from harness.worker.line_coverage import COVERAGE


@dataclass(frozen=True)
class _HostFlags:
    flags: Array
    lines: list[Line]


class Activity:
    def __init__(self) -> None:
        self._sources = ProjectFiles()
        self._host: list[_HostFlags] = []
        self._probes: list[ctypes.CDLL] = []
        self._modules = functools.cache(embedded_module)
        self._on_gpu = functools.cache(self._kernel_on_gpu)
        self._outline = functools.cache(self._outline_of)
        self._function = functools.cache(self._function_at)

    def follow(self, library: ctypes.CDLL, units: Sequence[Unit], folder: Path, machine: Machine) -> None:
        """An extension that has just been loaded."""
        if machine.is_emulated:
            self._sources = calls.device().sources
        else:
            library.harness_take_launch.restype = ctypes.c_bool
            self._probes.append(library)
        self._sources.ptxas = machine.toolkit.ptxas
        self._sources.paths |= {name: str(folder / name) for unit in units for name in unit.files}
        for unit in (each for each in units if each.lines):
            flags = np.ctypeslib.as_array((ctypes.c_uint8 * len(unit.lines)).in_dll(library, unit.symbol))
            flags[:] = 0  # What ran as it was loaded shows no use of anything.
            self._host.append(_HostFlags(flags, [Line(*each) for each in unit.lines]))
        COVERAGE.collect_native = self.collect

    def launched(self, launch: CudaLaunch) -> None:
        """On the emulator."""
        if launch.first_runs is not None:
            self._note_kernel(launch.kernel, launch.first_runs)

    def collect(self) -> None:
        """What host code, and kernels on a GPU, have done since the last time."""
        for each in self._host:
            self._note_lines(each.lines[index] for index in np.flatnonzero(each.flags))
            each.flags[:] = 0
        binary, name = ctypes.c_uint64(), ctypes.c_char_p()
        for probe in self._probes:
            while probe.harness_take_launch(ctypes.byref(binary), ctypes.byref(name)):
                if kernel := self._on_gpu(binary.value, (name.value or b"").decode()):
                    self._note_kernel(kernel, None)

    def _kernel_on_gpu(self, binary: int, symbol: str) -> CudaKernel | None:
        try:
            return CudaKernel(self._modules(binary), symbol, self._sources, lambda _: 0)
        except (Unreadable, KeyError):
            return None

    def _note_kernel(self, kernel: CudaKernel, first_runs: Array | None) -> None:
        TRACE.used_tf32 |= kernel.uses_tf32
        TRACE.rounds_to |= kernel.rounds_to
        self._note_lines(kernel.lines(None if first_runs is None else first_runs["has_run"] != 0))
        if TRACE.comparisons and TRACE.comparisons.may_visit(kernel):
            for line, *operands in kernel.operands(first_runs):
                text = " ".join(linecache.getline(self._sources.paths[line.file], line.number).split())
                TRACE.comparisons.add(self._function(line), line.number, text[:200], *operands)  # type: ignore[arg-type]

    def _note_lines(self, lines: Iterable[Line]) -> None:
        lines = list(lines)
        TRACE.ran_natively.update(map(self._function, lines))
        COVERAGE.note_native(lines)

    def _function_at(self, line: Line) -> str:
        return f"{line.file}::{self._outline(line.file).symbol_at(line.number)}"

    def _outline_of(self, name: str) -> Outline:
        return outline_of(Path(self._sources.paths[name]))


ACTIVITY = Activity()
