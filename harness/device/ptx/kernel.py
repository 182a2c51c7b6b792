"""A CUDA kernel, apart from running it: its name, its lines, and what it needs of a card."""

import ctypes
import functools
import hashlib
import itertools
import math
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from harness.device.faults import Line
from harness.device.numbers import Array
from harness.device.ptx.builder import Operation
from harness.device.ptx.instructions.integers import EQUAL, GREATER, LESS, UNORDERED
from harness.device.ptx.lowering import lower
from harness.device.ptx.syntax import Module, Variable

MOST_THREADS = 1024
_COMPARISONS = ("compare", "min", "max")
_POSITIONS = re.compile(r"\.loc\s[^\n]*|(?<=\$L__BB)\d+|(?<=__local_depot)\d+")
_ROUNDINGS = {"f16": "float16", "bf16": "bfloat16"}
_FATBIN_HEADER = 16


@dataclass
class ProjectFiles:
    """Tells a project's own files from CUDA's and torch's. PTX has the paths of its first build."""

    paths: dict[str, str] = field(default_factory=dict)
    """Where each file is now, by its name in the project."""
    ptxas: str = "ptxas"

    def name_of(self, built_as: str) -> str:
        parts = Path(built_as).resolve().parts if "/../" in built_as else built_as.split("/")
        endings = (built_as, *("/".join(parts[start:]) for start in range(1, len(parts))))
        return next((each for each in endings if each in self.paths), "")


class ComparedValues(NamedTuple):
    """Of a comparison, a minimum or a maximum. None stands for one that differed between threads."""

    line: Line
    left: int | float | None
    right: int | float | None
    is_equality: bool
    is_of_floats: bool


def demangled(symbol: str) -> str:
    function = getattr(ctypes.CDLL("libstdc++.so.6"), "__cxa_demangle")
    function.restype = ctypes.c_char_p
    return (function(symbol.encode(), None, None, None) or symbol.encode()).decode()


def embedded_module(wrapper: int) -> Module:
    """From what nvcc gives to `__cudaRegisterFatBinary`. It is empty if the binary holds no plain PTX."""
    start = ctypes.c_uint64.from_address(wrapper + 8).value
    content = ctypes.string_at(start + _FATBIN_HEADER, ctypes.c_uint64.from_address(start + 8).value)
    found = re.search(rb"\.version \d+\.\d+\s+\.target[^\0]*", content)
    return Module(found[0].decode(errors="replace") if found else "")


class CudaKernel:
    """One specialisation. Its lines name the project's files as `ProjectFiles.paths` does."""

    def __init__(
        self, module: Module, symbol: str, sources: ProjectFiles, address_of: Callable[[Variable], int]
    ) -> None:
        self.module = module
        self.symbol = symbol
        self.sources = sources
        self.function = module.functions[symbol]
        self.lowered = lower(module, self.function, address_of)
        self._own_lines = functools.cache(self._find_own_lines)
        self._name_of = functools.cache(sources.name_of)

    @functools.cached_property
    def name(self) -> str:
        """As in its source, without namespaces and template arguments."""
        name = demangled(self.symbol).replace("(anonymous namespace)", "")
        return re.split(r"[ :]", re.split(r"[<(]", name)[0])[-1]

    def _find_own_lines(self, lines: tuple[Line, ...]) -> tuple[Line, ...]:
        named = (Line(self._name_of(file), number) for file, number in lines)
        return tuple(each for each in named if each.file and each.number)

    def line_of(self, index: int) -> Line | None:
        """The innermost of the project's own lines that an operation comes from."""
        return next(iter(self._own_lines(self.lowered.operations[index].lines)), None)

    @functools.cached_property
    def _sites(self) -> tuple[list[tuple[tuple[Line, ...], str]], Array]:
        """The distinct pairs of lines and opcode, and each operation's."""
        numbers: dict[tuple[tuple[Line, ...], str], int] = {}
        keys = ((self._own_lines(each.lines), each.opcode) for each in self.lowered.operations)
        by_operation = np.array([numbers.setdefault(key, len(numbers)) for key in keys])
        return list(numbers), by_operation

    def _sites_of(self, has_run: Array | None) -> list[tuple[tuple[Line, ...], str]]:
        sites, by_operation = self._sites
        return sites if has_run is None else [sites[each] for each in np.unique(by_operation[has_run])]

    def lines(self, has_run: Array | None = None) -> set[Line]:
        """Of the operations that ran, or else of all."""
        return set(itertools.chain.from_iterable(lines for lines, _ in self._sites_of(has_run)))

    @functools.cached_property
    def rounds_to(self) -> set[str]:
        """The 16-bit dtypes that it converts wider floats to."""
        found = (
            re.fullmatch(r"cvt\..*\.(b?f16)(?:x2)?\.f(?:32|64)", opcode) for _, opcode in self._sites_of(None)
        )
        return {_ROUNDINGS[each[1]] for each in found if each}

    @functools.cached_property
    def uses_tf32(self) -> bool:
        return any("tf32" in opcode for _, opcode in self._sites_of(None))

    @functools.cached_property
    def _comparisons(self) -> list[tuple[int, Operation, Line]]:
        """Those that the project's own code makes, or a helper such as `min` that it calls directly."""
        return [
            (index, each, own[0])
            for index, each in enumerate(self.lowered.operations)
            if each.name.partition(".")[0] in _COMPARISONS and each.opcode.startswith(("set", "min", "max"))
            if (own := self._own_lines(each.lines[:2]))
        ]

    def operands(self, first_runs: Array | None = None) -> Iterator[ComparedValues]:
        """As each comparison first ran. Without a run, only the operands that are constants are known."""
        for index, each, line in self._comparisons:
            values: Iterable[int | None]
            if first_runs is None:
                constants = (self.lowered.constants[~slot] if slot < 0 else () for slot in each.sources)
                values = (found[0] if len(found) == 1 else None for found in constants)
            elif first_runs[index]["has_run"]:
                pairs = zip(first_runs[index]["values"], first_runs[index]["is_uniform"], strict=True)
                values = (int(value) if is_uniform else None for value, is_uniform in pairs)
            else:
                continue
            left, right = (None if bits is None else _value(each, bits) for bits in values)
            is_equality = each.variant & ~UNORDERED in (EQUAL, LESS | GREATER)
            yield ComparedValues(line, left, right, is_equality, "." in each.name)

    @functools.cached_property
    def launch_bound(self) -> int:
        """The threads of its `__launch_bounds__`, or 0."""
        sizes = self.function.bound("maxntid") or self.function.bound("reqntid")
        return math.prod(sizes) if sizes else 0

    @property
    def most_threads(self) -> int:
        return min(self.launch_bound or MOST_THREADS, MOST_THREADS)

    @functools.cached_property
    def static_shared_bytes(self) -> int:
        return sum(-(-each.size // each.alignment) * each.alignment for each in self.lowered.shared)

    @functools.cached_property
    def live_registers(self) -> int:
        """A rough count of the card's registers that it holds at once."""
        spans: dict[int, list[int]] = {}
        for index, each in enumerate(self.lowered.operations):
            for slot in (*each.results, *each.sources):
                spans.setdefault(slot, [index, index])[1] = index
        steps = np.zeros(len(self.lowered.operations) + 1, int)
        for slot, (first, last) in spans.items():
            words = (self.lowered.widths.get(slot, 0) + 30) // 32
            steps[first] += words
            steps[last] -= words
        return int(steps.cumsum().max())

    @property
    def digest(self) -> str:
        """Of all that its machine code depends on. Empty if it calls other functions."""
        if re.search(r"\bcall\b", self.function.text):
            return ""
        code = _POSITIONS.sub("", self.function.head + self.function.text).split()
        return hashlib.sha256(repr((code, self.static_shared_bytes)).encode()).hexdigest()

    @functools.cached_property
    def resources(self) -> dict[str, int]:
        """By ptxas. The shared memory is the static part."""
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "k.ptx").write_text(self.module.text)
            command = [self.sources.ptxas, "-v", f"-arch={self.module.target}", "-e", self.symbol, "k.ptx"]
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
        if done.returncode:
            said = [line for line in done.stderr.splitlines() if "error" in line]
            raise RuntimeError((said or [done.stderr])[0])
        patterns = {"registers": r"Used (\d+) registers", "spills": r"(\d+) bytes stack frame"}
        patterns["shared_memory"] = r"(\d+) bytes smem"
        return {
            name: max(map(int, re.findall(each, done.stderr)), default=0) for name, each in patterns.items()
        }


def _value(operation: Operation, bits: int) -> int | float:
    if "." in operation.name:
        return float(np.uint64(bits).astype(f"u{operation.type // 8}").view(f"f{operation.type // 8}"))
    width = abs(operation.type)
    return (bits + 2 ** (width - 1)) % 2**width - 2 ** (width - 1)
