"""One launch of a CUDA kernel: the checks that a card's driver makes, the run, and the report of it."""

import contextlib
import ctypes
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from harness.device.backend import graphs
from harness.device.backend.library import CARD, DeviceLibrary, FreshMemory, Shape, TouchedRange
from harness.device.cards import REGISTERS, Card
from harness.device.faults import CannotExecute, KernelError
from harness.device.memory.footprint import BytesMoved
from harness.device.monitor import Monitor
from harness.device.numbers import Array
from harness.device.ptx.binding import Encoded, NativeExecutor, RawRequest
from harness.device.ptx.findings import Sizes, Wording
from harness.device.ptx.kernel import CudaKernel, ProjectFiles, demangled
from harness.device.ptx.printing import formatted
from harness.device.ptx.syntax import Module, Unreadable, Variable, bits_of, number

BLOCK_LIMITS = (1024, 1024, 64)
GRID_LIMITS = (2**31 - 1, 65535, 65535)
USUAL_SHARED_BYTES = 48 * 1024
"""A kernel has to ask for more."""
_MOST_REGISTERS = 255


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """For the device's own use of torch, which is not the program's."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        yield


@dataclass(frozen=True)
class CudaLaunch:
    """What one launch of a CUDA kernel did."""

    kernel: CudaKernel
    shared_bytes: int
    """The dynamic ones."""
    first_runs: Array | None = None
    """For each operation: whether it ran, and its first operands. None if the launch was refused."""
    moved: Sequence[tuple[torch.UntypedStorage, BytesMoved]] = ()


class CudaMonitor(Monitor):
    def launched_cuda(self, launch: CudaLaunch) -> None:
        """Also for a launch that was refused."""


@dataclass
class LoadedKernel:
    """A kernel that is ready to run."""

    kernel: CudaKernel
    encoded: Encoded
    allowed_shared_bytes: int
    """Dynamic ones."""


@dataclass
class CudaDevice:
    card: Card
    monitor: CudaMonitor
    library: DeviceLibrary
    cache: Path
    sources: ProjectFiles = field(default_factory=ProjectFiles)
    _variables: dict[tuple[Module, str], torch.Tensor] = field(default_factory=dict)

    @functools.cached_property
    def _executor(self) -> NativeExecutor:
        return NativeExecutor(self.cache)

    def refusal(self, what: str) -> CannotExecute:
        error = CannotExecute(f"the CPU device cannot execute {what}; run on a GPU")
        self.monitor.cannot_execute(error)
        return error

    def load(self, module: Module, symbol: str) -> LoadedKernel:
        if symbol not in module.functions:
            raise self.refusal(f"{demangled(symbol)[:100]}, whose binary holds no PTX")
        try:
            kernel = CudaKernel(
                module, symbol, self.sources, lambda each: self.variable(module, each).data_ptr()
            )
        except Unreadable as error:
            raise self.refusal(f"{demangled(symbol)[:100]}, for {error}") from None
        for each in kernel.lowered.operations:
            if each.name not in self._executor.operations:  # A type that its instruction does not have.
                each.name, each.note, each.results = "stop", f"the instruction `{each.opcode[:80]}`", ()
        return LoadedKernel(
            kernel, self._executor.encode(kernel.lowered), USUAL_SHARED_BYTES - kernel.static_shared_bytes
        )

    def variable(self, module: Module, variable: Variable) -> torch.Tensor:
        """The memory of a `__device__` or `__constant__` variable."""
        key = (module, variable.name)
        if key not in self._variables:
            if variable.is_extern:
                raise Unreadable(f"the external variable {variable.name[:60]}")
            with unobserved(), self.library.filling(FreshMemory.UNTOUCHED_ZEROS):
                memory = self._variables[key] = torch.empty(variable.size, dtype=torch.uint8, device=CARD)
            width = bits_of(variable.type) // 8
            values = (self._initial(module, text, variable.type) % 256**width for text in variable.initial)
            content = b"".join(value.to_bytes(width, "little") for value in values)
            ctypes.memmove(memory.data_ptr(), content, len(content))
        return self._variables[key]

    def _initial(self, module: Module, text: str, kind: str) -> int:
        value = number(text, kind)
        if value is not None:
            return value
        name, _, offset = text.partition("+")
        other = module.variable(name.strip())
        if other is None:
            raise Unreadable(f"the address of {name[:60]}")
        return self.variable(module, other).data_ptr() + (number(offset, "u64") or 0)

    def launch(
        self,
        loaded: LoadedKernel,
        grid: Sizes,
        block: Sizes,
        shared_bytes: int,
        arguments: int,
        stream: int = 0,
    ) -> None:
        """`arguments` is the address of an array of their addresses."""
        kernel = loaded.kernel
        lowered = kernel.lowered
        refused = _refusal(loaded, grid, block, shared_bytes)
        if refused:
            self.monitor.launched_cuda(CudaLaunch(kernel, shared_bytes))
            lines = [each for each in map(kernel.line_of, range(len(lowered.operations))) if each][:1]
            place = "".join(f", {each.file}:{each.number}" for each in lines)
            raise KernelError(f"CUDA error: a card refuses this launch of {kernel.name}{place}: {refused}")

        parameters = ctypes.create_string_buffer(sum(lowered.parameters[-1]) if lowered.parameters else 0)
        addresses: Sequence[int] = (ctypes.c_uint64 * len(lowered.parameters)).from_address(arguments)[:]
        for (offset, size), address in zip(lowered.parameters, addresses, strict=True):
            ctypes.memmove(ctypes.byref(parameters, offset), address, size)

        def addresses_given() -> list[int]:
            return list(memoryview(parameters.raw[: len(parameters) // 8 * 8]).cast("Q"))

        work = functools.partial(self._run, loaded, grid, block, shared_bytes, parameters)
        graphs.submit(stream, kernel.name, work, addresses_given)

    def _run(
        self,
        loaded: LoadedKernel,
        grid: Sizes,
        block: Sizes,
        shared_bytes: int,
        parameters: ctypes.Array[ctypes.c_char],
    ) -> list[TouchedRange]:
        kernel = loaded.kernel
        lowered = kernel.lowered
        sizes = [shared_bytes, *(each.size for each in lowered.shared)]
        shared_sizes = (ctypes.c_uint64 * len(sizes))(*sizes)
        request = RawRequest(
            shared_sizes=ctypes.addressof(shared_sizes),
            parameters=ctypes.addressof(parameters),
            find_block=ctypes.cast(self.library.find_block, ctypes.c_void_p),
            register_count=lowered.registers,
            shared_count=len(sizes),
            parameter_bytes=len(parameters),
            local_bytes=lowered.local_bytes,
            grid=grid,
            block=block,
            resident_blocks=self.resident_blocks(kernel, math.prod(block), shared_bytes),
            runs_corners_only=self.monitor.runs_corners_only,
            counts_bytes=self.monitor.counts_bytes or graphs.has_side_streams(),
            work_left=self.monitor.work_left,
        )
        result = self._executor.execute(loaded.encoded, request)
        self.monitor.work_left = request.work_left
        if request.work_left < 0:
            raise self.refusal("a call this large in good time")

        for each in result.printed:
            print(formatted(each.format, bytes(each.arguments)), end="")
        storage_of: Any = torch._C._construct_storage_from_data_pointer
        moved = [
            (
                storage_of(each.start, CARD, each.size),
                BytesMoved(each.loaded, each.stored, each.accumulated, each.itemsize),
            )
            for each in result.moved
            if self.monitor.counts_bytes
        ]
        self.monitor.launched_cuda(CudaLaunch(kernel, shared_bytes, result.first_runs, moved))
        wording = Wording(kernel, grid, block, parameters.raw)
        for finding in result.findings:
            if error := wording.error(finding):
                if isinstance(error, CannotExecute):
                    self.monitor.cannot_execute(error)
                raise error
            if fault := wording.fault(finding):
                self.monitor.fault(fault)
        return [
            TouchedRange(
                each.start, each.size, Shape.DENSE if count == each.size else Shape.SOMEWHERE, is_write
            )
            for each in result.moved
            for count, is_write in ((each.loaded, False), (each.stored, True))
            if count
        ]

    def resident_blocks(self, kernel: CudaKernel, threads: int, shared_bytes: int) -> int:
        """As if it needed few registers."""
        return self.card.resident_programs_of(
            -(-threads // 32), 32, shared_bytes + kernel.static_shared_bytes
        )


def _refusal(loaded: LoadedKernel, grid: Sizes, block: Sizes, shared_bytes: int) -> str:
    """Why a card would not start it. Empty if it would."""
    kernel = loaded.kernel
    threads = math.prod(block)
    if threads > kernel.most_threads:
        return f"a block of {threads} threads, where it may have {kernel.most_threads}"
    for name, sizes, limits in (("grid", grid, GRID_LIMITS), ("block", block, BLOCK_LIMITS)):
        if not all(0 < size <= limit for size, limit in zip(sizes, limits, strict=True)):
            return f"a {name} of {sizes}, where each size must be from 1 to {limits}"
    if shared_bytes > loaded.allowed_shared_bytes:
        return (
            f"{shared_bytes} bytes of dynamic shared memory, where it may have {loaded.allowed_shared_bytes}"
        )
    room = REGISTERS // (-(-threads // 128) * 128) // 8 * 8
    # ptxas keeps within a bound on the threads. It is slow, so it is asked only if the estimate comes near.
    if not kernel.launch_bound and room < min(2 * kernel.live_registers, _MOST_REGISTERS):
        registers = kernel.resources["registers"]
        if registers > room:
            return f"too many resources: {threads} threads of {registers} registers each"
    return ""
