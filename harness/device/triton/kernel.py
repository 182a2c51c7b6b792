"""What Triton gets in place of a compiled kernel."""

import contextlib
import functools
import os
import re
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import triton
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.backends.compiler import GPUTarget
from triton.compiler.compiler import ASTSource, LazyDict, make_backend
from triton.compiler.compiler import compile as compile_for_gpu
from triton.runtime import _allocation
from triton.runtime.errors import OutOfResources

from harness.device.backend import graphs
from harness.device.backend.library import TouchedRange
from harness.device.cards import Card
from harness.device.faults import CannotExecute, KernelError, Line, Site
from harness.device.monitor import Monitor
from harness.device.triton import execution, frontend, ir, rewrites, shared_memory
from harness.device.triton.arguments import bind, checked_grid
from harness.device.triton.basic_blocks import LoweredFunction
from harness.device.triton.kernel_source import KernelSource
from harness.device.triton.launch import KernelCode, Launch
from harness.device.triton.lowering import lower_kernel
from harness.device.triton.operations.products import is_tf32

_DEVICE = os.path.dirname(os.path.dirname(__file__))
_MOST_THREADS = 1024
_ROUNDINGS = ("arith.truncf", "tt.fp_to_fp")
_BAD_ARGUMENT = (TypeError, ValueError, OverflowError)
_FROM_OUTSIDE = (MemoryError, TimeoutError, BrokenPipeError, Warning)
"""From the machine, a program's alarm, its closed output or its filter of warnings, and not from a bug."""


@contextlib.contextmanager
def _untraced() -> Iterator[None]:
    """A trace function would be called for every step of the compiler and of the device."""
    tracer = sys.gettrace()
    sys.settrace(None)
    try:
        yield
    finally:
        sys.settrace(tracer)


@dataclass(frozen=True)
class _Prepared:
    """What specialisations with the same IR share."""

    program: LoweredFunction
    with_loops_skipped: Callable[[], LoweredFunction]
    functions: list[int]
    """Those of the kernel's sources that it runs."""
    sites: frozenset[Site]
    uses_tf32: bool
    rounds_to: frozenset[str]
    """The float types that it converts wider values to, as MLIR writes them."""
    makes_descriptors: bool
    mixes_cache_hints: bool
    """Whether an access has a cache modifier and an eviction policy. The assembler refuses most pairs."""
    memory: shared_memory.MemoryBound


class TritonMonitor(Monitor):
    def launched(self, kernel: "Kernel", traffic: execution.Traffic | None) -> None:
        """`traffic` is None if the grid was empty or the launch failed."""


@dataclass
class TritonDevice:
    card: Card
    monitor: TritonMonitor
    _prepared: dict[str, _Prepared] = field(default_factory=dict)

    @property
    def target(self) -> Any:
        return GPUTarget("cuda", self.card.capability, 32)

    @_untraced()
    def compile(
        self, src: Any, target: Any = None, options: dict[str, Any] | None = None, **rest: Any
    ) -> Any:
        """Takes the place of `triton.compile`, whose parameters it has."""
        target = target or self.target
        if not isinstance(src, ASTSource) or target != self.target:
            return compile_for_gpu(src, target, options, **rest)  # It can be inspected, and not launched.
        parsed = make_backend(target).parse_options(dict(options or {}))
        with self.owning_errors(src.name, lambda error: _compiler_agrees(error, src, target, parsed)):
            if src.fn.is_gluon():
                raise CannotExecute("a Gluon kernel")
            sources = frontend.sources_of(src)
            key = frontend.key_of(src, sources, parsed)
            if key not in self._prepared or not sources.is_complete:
                functions = frontend.functions_of(src, sources, key, target, parsed)
                self._prepared[key] = _prepare(rewrites.as_compiled(functions, parsed))
        kernel = Kernel(self, src, sources, target, parsed, self._prepared[key])
        if self._prepared[key].mixes_cache_hints:
            _ = kernel.for_gpu  # Raises PTXASError, which the autotuner takes for a configuration to drop.
        return kernel

    @contextlib.contextmanager
    def owning_errors(self, kernel: str, is_as_on_a_gpu: Callable[[Exception], bool]) -> Iterator[None]:
        """Turns each error that a GPU would not have raised into a refusal, so that nobody else is blamed."""
        try:
            yield
        except CannotExecute as error:
            raise self.refusal(kernel, error) from None
        except Exception as error:
            if isinstance(error, _FROM_OUTSIDE) or is_as_on_a_gpu(error):
                raise
            bug = CannotExecute(
                f"the CPU device cannot execute {kernel} because of a bug in kernel-harness "
                f"({_summary(error)}); run on a GPU"
            )
            self.monitor.cannot_execute(bug)
            raise bug from error

    def refusal(self, kernel: str, error: Exception) -> CannotExecute:
        refusal = CannotExecute(f"the CPU device cannot execute {error}, in {kernel}; run on a GPU")
        self.monitor.cannot_execute(refusal)
        return refusal


def _compiler_agrees(error: Exception, source: Any, target: Any, options: Any) -> bool:
    """Triton also refuses kernels with Python's own exceptions, which only a run without us tells apart."""
    if isinstance(error, triton.CompilationError):
        return True
    try:
        compile_for_gpu(source, target, vars(options))
    except Exception as stock_error:
        return type(stock_error) is type(error)
    return False


def _summary(error: Exception) -> str:
    """With the last line of the device that it passed, for a bug report."""
    frames = traceback.extract_tb(error.__traceback__)
    last = [frame for frame in frames if frame.filename.startswith(_DEVICE)][-1]
    said = str(error).strip().partition("\n")[0][:100]
    return f"{type(error).__name__}: {said}, at {os.path.basename(last.filename)}:{last.lineno}"


def _prepare(functions: list[ir.Operation]) -> _Prepared:
    operations = [operation for function in functions for operation in ir.walk(function.regions[0])]
    return _Prepared(
        lower_kernel(functions),
        functools.cache(lambda: lower_kernel(functions, skips_loops=True)),
        functions=sorted({0, *(index for operation in operations for index, _ in operation.sites)}),
        sites=frozenset(site for operation in operations for site in operation.sites),
        uses_tf32=any(op.name == "tt.dot" and is_tf32(op) for op in operations),
        rounds_to=frozenset(op.result_types[0].element for op in operations if op.name in _ROUNDINGS),
        makes_descriptors=any(operation.name == "tt.make_tensor_descriptor" for operation in operations),
        mixes_cache_hints=any(op.cache_modifier and op.eviction_policy for op in operations),
        memory=shared_memory.estimate(operations),
    )


class Kernel:
    """It has the attributes that Triton and its users read. Machine code is compiled on demand."""

    module = None
    function = None
    packed_metadata = None

    def __init__(
        self,
        device: TritonDevice,
        source: Any,
        sources: KernelSource,
        target: Any,
        options: Any,
        prepared: _Prepared,
    ) -> None:
        self.device = device
        self.src = source
        self.sources = sources
        self.name = source.name
        self._target = target
        self._options = options
        self._prepared = prepared
        self._is_loaded = False

    @property
    def python_functions(self) -> list[Any]:
        return [
            self.sources.functions[index].fn
            for index in self._prepared.functions
            if index < len(self.sources.functions)
        ]

    def lines_of(self, sites: Iterable[Site]) -> set[Line]:
        return {self.sources.line(site) for site in sites if site[0] < len(self.sources.functions)}

    @functools.cached_property
    def source_lines(self) -> set[Line]:
        return self.lines_of(self._prepared.sites)

    @property
    def uses_tf32(self) -> bool:
        return self._prepared.uses_tf32

    @property
    def rounds_to(self) -> frozenset[str]:
        return self._prepared.rounds_to

    @property
    def digest(self) -> str:
        """Of all that its machine code depends on. Empty if that cannot be read off its source."""
        if not self.sources.is_complete:
            return ""
        return repr((frontend.key_of(self.src, self.sources, self._options), self.src.attrs, self._options))

    @functools.cached_property
    @_untraced()
    def for_gpu(self) -> Any:
        """Triton's own compiled kernel, for this card. Making it takes a second or so, and no GPU."""
        return compile_for_gpu(self.src, target=self._target, options=vars(self._options))

    @functools.cached_property
    @_untraced()
    def needs(self) -> shared_memory.MemoryNeeds:
        """By the compiler, which takes a tenth of a second or more."""
        needed = shared_memory.needed(self.src, self.sources, self._target, self._options)
        return needed or shared_memory.MemoryNeeds(self.metadata.shared, self.metadata.tmem_size or 0)

    @functools.cached_property
    def resources(self) -> dict[str, int]:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as binary:
            binary.write(self.for_gpu.asm["cubin"])
            binary.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", binary.name]
            listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        usage = dict(re.findall(r"(\w+):(\d+)", listing))
        return {
            "registers": int(usage["REG"]),
            "spills": int(usage["STACK"]),
            "shared_memory": self.metadata.shared,
        }

    @property
    def metadata(self) -> Any:
        return self.for_gpu.metadata

    @property
    def asm(self) -> Any:
        return self.for_gpu.asm

    @property
    def hash(self) -> str:
        return self.for_gpu.hash

    @property
    def metadata_group(self) -> dict[str, str]:
        return self.for_gpu.metadata_group

    @property
    def kernel(self) -> bytes:
        return self.for_gpu.kernel

    @property
    def n_regs(self) -> int:
        return self.resources["registers"]

    @property
    def n_spills(self) -> int:
        return self.resources["spills"] // 4

    def launch_metadata(self, grid: Sequence[Any], stream: Any, *arguments: Any) -> Any:
        """What the launch hooks are given. The kernel's own part is made only if a hook reads it."""
        described = LazyDict({"name": self.name, "function": self.function, "stream": stream})
        describe = self.src.fn.launch_metadata
        if describe is not None:
            by_name = dict(zip(self.src.fn.arg_names, arguments, strict=False))
            described.add(lambda: describe(grid, self.metadata, by_name), ())
        return described

    def _init_handles(self) -> None:
        """Loads the kernel, once. Raises if it does not fit the card."""
        if self._is_loaded:
            return
        self._require_room()
        self._is_loaded = True
        runtime = triton.knobs.runtime
        for hook in (runtime.kernel_load_start_hook, runtime.kernel_load_end_hook):
            if getattr(hook, "calls", hook):  # An empty chain of hooks is not worth a compilation.
                hook(self.module, self.function, self.name, self.metadata_group, self.hash)

    def _require_room(self) -> None:
        threads = 32 * self._options.num_warps
        if threads > _MOST_THREADS:
            raise OutOfResources(threads, _MOST_THREADS, "threads")
        card = self.device.card
        bound = self._prepared.memory.at_most(self._options.num_stages)
        if bound.shared_bytes > card.shared_memory and self.needs.shared_bytes > card.shared_memory:
            raise OutOfResources(self.needs.shared_bytes, card.shared_memory, "shared memory")
        columns = card.tensor_memory_columns
        if 0 < columns < bound.tensor_columns and self.needs.tensor_columns > columns:
            raise OutOfResources(self.needs.tensor_columns, columns, "tensor memory")

    def _require_all_resident(self, programs: int) -> None:
        """A cooperative launch starts all of its programs at once."""
        card = self.device.card
        blocks = programs * self._options.num_ctas
        if blocks > card.multiprocessors:
            most = card.resident_programs_of(self.metadata.num_warps, self.n_regs, self.metadata.shared)
            if blocks > most:
                raise RuntimeError(
                    f"Triton Error [CUDA]: too many blocks in cooperative launch: {blocks}, where {most} fit"
                )

    def __getitem__(self, grid: Sequence[Any]) -> Callable[..., None]:
        self._init_handles()

        def runner(*arguments: Any, stream: Any = None) -> None:
            stream = graphs.current_stream() if stream is None else stream
            described = self.launch_metadata(grid, stream, *arguments)
            hooks = (triton.knobs.runtime.launch_enter_hook, triton.knobs.runtime.launch_exit_hook)
            self.run(grid[0], grid[1], grid[2], stream, None, None, described, *hooks, *arguments)

        return runner

    def run(self, *all_arguments: Any) -> None:
        """As Triton's launcher is called: the grid, three handles, metadata, two hooks, the arguments."""
        described, enter_hook, exit_hook = all_arguments[6:9]
        try:
            self._init_handles()
        except Exception:
            self.device.monitor.launched(self, None)
            raise
        if enter_hook is not None:
            enter_hook(described)
        self._submit(all_arguments[3] or 0, all_arguments[:3], all_arguments[9:])
        if exit_hook is not None:
            exit_hook(described)

    def _submit(self, stream: int, grid: Sequence[Any], arguments: Sequence[Any]) -> None:
        if graphs.is_capturing(stream):
            arguments = tree_map_only(torch.Tensor, _as_it_is_now, arguments)

        def addresses() -> list[int]:
            given = (getattr(each, "base", each) for each in tree_leaves(arguments))  # A descriptor has one.
            return [
                each.data_ptr() if hasattr(each, "data_ptr") else each for each in given if _is_address(each)
            ]

        graphs.submit(stream, self.name, lambda: self.launch(grid, arguments), addresses)

    @_untraced()
    def launch(self, grid: Sequence[Any], arguments: Sequence[Any]) -> list[TouchedRange]:
        device = self.device
        launch = None
        traffic = None

        def is_the_program_s(error: Exception) -> bool:
            return isinstance(error, KernelError) or bool(launch and launch.is_in_debugger)

        try:
            prepared = self._prepared
            with device.owning_errors(self.name, lambda _: False):
                program = (
                    prepared.with_loops_skipped() if device.monitor.runs_corners_only else prepared.program
                )
            code = KernelCode(self.name, self.sources, program)
            launch = Launch(code, checked_grid(grid), device.card, device.monitor)
            if self._options.launch_cooperative_grid:
                self._require_all_resident(launch.programs)
            if self._prepared.makes_descriptors and device.card.capability >= 90:
                _allocation._allocator.get()(128 * launch.programs, 128, None)  # Raises unless one was set.
            with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
                with device.owning_errors(self.name, lambda error: isinstance(error, _BAD_ARGUMENT)):
                    values = bind(launch, self.src.signature, arguments)
                with device.owning_errors(self.name, is_the_program_s):
                    moved = execution.run(launch, values)
            traffic = moved if launch.programs else None
            return launch.touched
        finally:
            for fault in launch.faults.values() if launch else ():
                device.monitor.fault(fault)
            device.monitor.launched(self, traffic)


def _as_it_is_now(tensor: torch.Tensor) -> torch.Tensor:
    """A graph keeps an address, whatever becomes of the tensor that had it."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        return tensor.detach()


def _is_address(argument: Any) -> bool:
    return hasattr(argument, "data_ptr") or (type(argument) is int and 0 < argument < 2**64)
