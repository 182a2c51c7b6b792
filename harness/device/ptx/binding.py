"""Compiles and calls the C++ executor. The structures mirror those of executor/program.h."""

import ctypes
import functools
import itertools
import platform
import re
from ctypes import c_double, c_int64, c_uint64, c_void_p
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import Any

import numpy as np

from harness.device import compiler
from harness.device.numbers import Array
from harness.device.ptx.builder import LANES
from harness.device.ptx.lowering import Lowered

_SOURCES = Path(__file__).with_name("executor")
_LIBRARY = "executor.so"
_NO_GUARD = 2**31 - 1
_FIELDS = (
    "operation",
    "flags",
    "guard",
    "first",
    "results",
    "sources",
    "type",
    "result_type",
    "space",
    "variant",
)
_INSTRUCTION = np.dtype([("immediate", "i8"), *((name, "i4") for name in _FIELDS)])
FIRST_RUN = np.dtype([("has_run", "u8"), ("values", "u8", 2), ("is_uniform", "u8", 2), ("shortcut", "V32")])
_MOST_FINDINGS = 32
_MOST_TENSORS = 1024
_MOST_PRINTS = 1024


class Problem(IntEnum):
    STRAY_READ = 0
    STRAY_WRITE = 1
    UNINITIALISED = 2
    RACE = 3
    SKIPPED_BARRIER = 4
    DIVERGENT = 5
    MISALIGNED = 6
    STOPPED = 7
    NEVER_ENDS = 8
    SHUFFLES_APART = 9


class RawAccess(ctypes.Structure):
    _fields_ = [(name, c_int64) for name in ("instruction", "block", "thread", "touch")]


class RawFinding(ctypes.Structure):
    _fields_ = (
        *[("problem", c_int64), ("party", RawAccess), ("other", RawAccess)],
        *[("start", c_uint64), ("offset", c_int64), ("size", c_uint64)],
    )


class _Moved(ctypes.Structure):
    _fields_ = [(name, c_uint64) for name in ("start", "size", "loaded", "stored", "accumulated", "itemsize")]


class _Printed(ctypes.Structure):
    _fields_ = (("format", c_uint64), ("arguments", ctypes.c_uint8 * 256))


class _Output(ctypes.Structure):
    _fields_ = (("items", c_void_p), ("room", c_int64), ("count", c_int64))


class RawRequest(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("code", "operands", "constants", "shared_sizes", "parameters")),
        *((name, c_void_p) for name in ("first_runs", "find_block", "check_signals")),
        *((name, c_int64) for name in ("constant_count", "register_count", "shared_count")),
        *((name, c_int64) for name in ("parameter_bytes", "local_bytes")),
        *((name, c_int64 * 3) for name in ("grid", "block")),
        *((name, c_int64) for name in ("resident_blocks", "runs_corners_only", "counts_bytes")),
        ("work_left", c_double),
        *((name, _Output) for name in ("findings", "moved", "printed")),
    )


@dataclass(frozen=True)
class Encoded:
    code: Array
    operands: Array
    constants: Array


@dataclass(frozen=True)
class RawResult:
    """Its structures are valid until the next launch."""

    findings: list[RawFinding]
    moved: list[Any]
    printed: list[Any]
    first_runs: Array


class NativeExecutor:
    def __init__(self, cache: Path) -> None:
        folder = compiler.built(cache, "ptx", [_processor()], sorted(_SOURCES.iterdir()), _compile)
        # It keeps the GIL, so that launches take turns and an interruption raises as usual.
        self._c = ctypes.PyDLL(str(folder / _LIBRARY))
        self._c.operation_name.restype = ctypes.c_char_p
        self._c.execute.restype = ctypes.c_bool
        names = (self._c.operation_name(ctypes.c_size_t(number)) for number in itertools.count())
        self.operations = {
            name.decode(): index for index, name in enumerate(itertools.takewhile(bool, names))
        }
        self._outputs: dict[str, ctypes.Array[Any]] = {
            "findings": (RawFinding * _MOST_FINDINGS)(),
            "moved": (_Moved * _MOST_TENSORS)(),
            "printed": (_Printed * _MOST_PRINTS)(),
        }

    def encode(self, lowered: Lowered) -> Encoded:
        rows = []
        operands: list[int] = []
        for each in lowered.operations:
            guard = _NO_GUARD if each.guard is None else each.guard
            head = (each.immediate, self.operations[each.name], each.flags, guard, len(operands))
            counts = (len(each.results), len(each.sources))
            rows.append((*head, *counts, each.type, each.result_type, each.space, each.variant))
            operands += (*each.results, *each.sources)
        constants = np.zeros((len(lowered.constants), len(LANES)), np.uint64)
        for row, values in zip(constants, lowered.constants, strict=True):
            row[:] = values
        return Encoded(np.array(rows, _INSTRUCTION), np.array(operands, np.int32), constants)

    def execute(self, encoded: Encoded, request: RawRequest) -> RawResult:
        first_runs = np.zeros(len(encoded.code), FIRST_RUN)
        request.code = encoded.code.ctypes.data
        request.operands = encoded.operands.ctypes.data
        request.constants = encoded.constants.ctypes.data
        request.constant_count = len(encoded.constants)
        request.first_runs = first_runs.ctypes.data
        request.check_signals = ctypes.cast(ctypes.pythonapi.PyErr_CheckSignals, c_void_p)
        for name, items in self._outputs.items():
            setattr(request, name, _Output(ctypes.addressof(items), len(items), 0))
        if not self._c.execute(ctypes.byref(request)):
            raise MemoryError
        findings, moved, printed = (
            items[: getattr(request, name).count] for name, items in self._outputs.items()
        )
        return RawResult(findings, moved, printed, first_runs)


@functools.cache
def _processor() -> str:
    """Its features. The executor uses them all, and a cache may be restored on another machine."""
    found = re.search(r"^(?:flags|Features)\s*:.*", Path("/proc/cpuinfo").read_text(), re.M)
    return found[0] if found else platform.processor()


def _compile(folder: Path) -> None:
    exact = ["-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math", "-fno-strict-aliasing"]
    flags = ["-O3", "-march=native", "-funroll-loops", "-fvisibility=hidden", *exact]
    compiler.run([*flags, str(_SOURCES / "executor.cpp"), "-o", str(folder / _LIBRARY)])
