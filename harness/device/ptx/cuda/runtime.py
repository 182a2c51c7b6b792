"""The functions of CUDA's runtime. Each returns an error code, or None for success."""

import ctypes
import struct
import threading
from dataclasses import dataclass
from typing import Any

import torch

from harness.device.backend import graphs
from harness.device.backend.library import CARD, Shape, TouchedRange
from harness.device.cards import REGISTERS
from harness.device.faults import DeviceFault, FaultKind
from harness.device.ptx.cuda.signatures import Word, put_int, put_word
from harness.device.ptx.cuda.streams import StreamFunctions
from harness.device.ptx.findings import Sizes
from harness.device.ptx.kernel import MOST_THREADS, embedded_module
from harness.device.ptx.launch import (
    BLOCK_LIMITS,
    GRID_LIMITS,
    USUAL_SHARED_BYTES,
    CudaDevice,
    LoadedKernel,
    unobserved,
)
from harness.device.ptx.syntax import Module

_INVALID_VALUE = 1
_OUT_OF_MEMORY = 2
_INVALID_DEVICE = 101
_TOO_MANY_BLOCKS = 720
_ERRORS = {
    0: (b"cudaSuccess", b"no error"),
    _INVALID_VALUE: (b"cudaErrorInvalidValue", b"invalid argument"),
    _OUT_OF_MEMORY: (b"cudaErrorMemoryAllocation", b"out of memory"),
    _INVALID_DEVICE: (b"cudaErrorInvalidDevice", b"invalid device ordinal"),
    _TOO_MANY_BLOCKS: (b"cudaErrorCooperativeLaunchTooLarge", b"too many blocks in cooperative launch"),
}
_UNKNOWN_ERROR = (b"cudaErrorUnknown", b"unknown error")
_DYNAMIC_SHARED_MEMORY = 8
"""Of `cudaFuncAttribute`."""
_HOST_TO_DEVICE, _DEVICE_TO_HOST, _DEVICE_TO_DEVICE = 1, 2, 3
_CLUSTER_DIMENSION = 4
"""Of `cudaLaunchAttributeID`."""
_LAUNCH_ATTRIBUTE_BYTES = 72
_CUDA_VERSION = 13000


@dataclass
class _Symbol:
    """A kernel or a variable, which host code names by the address of its twin on the host."""

    binary: int
    name: str
    loaded: LoadedKernel | None = None


def _sizes(x_and_y: int, z: int) -> Sizes:
    """A `dim3` arrives in two registers."""
    return x_and_y % 2**32, x_and_y >> 32 & 2**32 - 1, z % 2**32


class _Thread(threading.local):
    def __init__(self) -> None:
        self.error = 0
        self.configurations: list[tuple[Sizes, Sizes, int, int]] = []


class Runtime(StreamFunctions):
    def __init__(self, device: CudaDevice) -> None:
        super().__init__()
        self._device = device
        self._thread = _Thread()
        self._modules: dict[int, Module] = {}
        self._symbols: dict[int, _Symbol] = {}
        self._allocations: dict[int, torch.Tensor] = {}

    def _failed(self, code: int) -> int:
        self._thread.error = code
        return code

    # What nvcc's own code calls.

    def register_fat_binary(self, wrapper: Word) -> int:
        return wrapper

    def register_function(self, binary: Word, twin: Word, _: Word, name: Word) -> None:
        self._symbols[twin] = _Symbol(binary, ctypes.string_at(name).decode())

    register_var = register_function

    def get_kernel(self, handle: Word, twin: Word) -> None:
        put_word(handle, twin)

    def push_call_configuration(
        self, grid: Word, grid_z: int, block: Word, block_z: int, shared: Word, stream: Word
    ) -> None:
        self._thread.configurations.append((_sizes(grid, grid_z), _sizes(block, block_z), shared, stream))

    def pop_call_configuration(self, grid: Word, block: Word, shared: Word, stream: Word) -> None:
        *sizes, shared_bytes, handle = self._thread.configurations.pop()
        for address, each in zip((grid, block), sizes, strict=True):
            ctypes.memmove(address, struct.pack("3I", *each), 12)
        put_word(shared, shared_bytes)
        put_word(stream, handle)

    # Kernels.

    def _module(self, symbol: _Symbol) -> Module:
        if symbol.binary not in self._modules:
            self._modules[symbol.binary] = embedded_module(symbol.binary)
        return self._modules[symbol.binary]

    def _loaded(self, twin: int) -> LoadedKernel:
        if twin not in self._symbols:
            raise self._device.refusal("a kernel that was not compiled with its extension")
        symbol = self._symbols[twin]
        symbol.loaded = symbol.loaded or self._device.load(self._module(symbol), symbol.name)
        return symbol.loaded

    def launch_kernel(
        self,
        twin: Word,
        grid: Word,
        grid_z: int,
        block: Word,
        block_z: int,
        arguments: Word,
        shared: Word,
        stream: Word,
    ) -> None:
        self._device.launch(
            self._loaded(twin),
            _sizes(grid, grid_z),
            _sizes(block, block_z),
            shared % 2**64,
            arguments,
            stream,
        )

    def launch_cooperative_kernel(
        self,
        twin: Word,
        grid: Word,
        grid_z: int,
        block: Word,
        block_z: int,
        arguments: Word,
        shared: Word,
        stream: Word,
    ) -> int | None:
        blocks, threads = (x * y * z for x, y, z in (_sizes(grid, grid_z), _sizes(block, block_z)))
        if blocks > self._device.resident_blocks(self._loaded(twin).kernel, threads, shared):
            return self._failed(_TOO_MANY_BLOCKS)
        self.launch_kernel(twin, grid, grid_z, block, block_z, arguments, shared, stream)
        return None

    def launch_kernel_ex_c(self, configuration: Word, twin: Word, arguments: Word) -> None:
        *sizes, shared, stream, attributes, count = struct.unpack(
            "6I3QI", ctypes.string_at(configuration, 52)
        )
        for index in range(count):
            kind, *cluster = struct.unpack(
                "I4x3I", ctypes.string_at(attributes + index * _LAUNCH_ATTRIBUTE_BYTES, 20)
            )
            if kind == _CLUSTER_DIMENSION and cluster != [1, 1, 1]:
                raise self._device.refusal("a launch in clusters")
        self._device.launch(self._loaded(twin), tuple(sizes[:3]), tuple(sizes[3:]), shared, arguments, stream)

    def func_set_attribute(self, twin: Word, attribute: int, value: int) -> int | None:
        loaded = self._loaded(twin)
        if attribute == _DYNAMIC_SHARED_MEMORY:
            if not 0 <= value <= self._device.card.shared_memory - loaded.kernel.static_shared_bytes:
                return self._failed(_INVALID_VALUE)
            loaded.allowed_shared_bytes = value
        return None

    def func_get_attributes(self, found: Word, twin: Word) -> None:
        """Only the fields that every version of CUDA has. The registers are nominal."""
        loaded = self._loaded(twin)
        kernel = loaded.kernel
        target = int("".join(filter(str.isdigit, kernel.module.target)))
        sizes = (kernel.static_shared_bytes, 0, kernel.lowered.local_bytes)
        others = (
            kernel.most_threads,
            32,
            target,
            self._device.card.capability,
            0,
            loaded.allowed_shared_bytes,
            -1,
        )
        content = struct.pack("3Q7i", *sizes, *others)
        ctypes.memmove(found, content, len(content))

    def occupancy_max_active_blocks_per_multiprocessor(
        self, found: Word, twin: Word, threads: int, shared: Word
    ) -> None:
        blocks = self._device.resident_blocks(self._loaded(twin).kernel, max(threads, 1), shared)
        put_int(found, blocks // self._device.card.multiprocessors)

    occupancy_max_active_blocks_per_multiprocessor_with_flags = occupancy_max_active_blocks_per_multiprocessor

    # Errors.

    def get_last_error(self) -> int:
        error, self._thread.error = self._thread.error, 0
        return error

    def peek_at_last_error(self) -> int:
        return self._thread.error

    def get_error_name(self, code: int) -> int | None:
        return ctypes.cast(_ERRORS.get(code, _UNKNOWN_ERROR)[0], ctypes.c_void_p).value  # type: ignore[arg-type]

    def get_error_string(self, code: int) -> int | None:
        return ctypes.cast(_ERRORS.get(code, _UNKNOWN_ERROR)[1], ctypes.c_void_p).value  # type: ignore[arg-type]

    # The card.

    def get_device(self, found: Word) -> None:
        put_int(found, 0)

    def get_device_count(self, found: Word) -> None:
        put_int(found, 1)

    def set_device(self, number: int) -> int | None:
        return self._failed(_INVALID_DEVICE) if number else None

    def runtime_get_version(self, found: Word) -> None:
        put_int(found, _CUDA_VERSION)

    driver_get_version = runtime_get_version

    def card_name(self, found: Word) -> None:
        ctypes.memmove(found, self._device.card.name.encode(), len(self._device.card.name))

    def mem_get_info(self, free: Word, total: Word) -> None:
        for address, value in zip((free, total), torch.cuda.mem_get_info(), strict=True):
            put_word(address, value)

    def device_get_attribute(self, found: Word, attribute: int) -> None:
        card = self._device.card
        reserved = 1024 if card.capability >= 80 else 0
        by_number = {  # Of `cudaDeviceAttr`.
            **dict(enumerate((MOST_THREADS, *BLOCK_LIMITS, *GRID_LIMITS, USUAL_SHARED_BYTES, 2**16, 32), 1)),
            **dict.fromkeys((19, 31, 41, 95, 115), 1),
            **dict.fromkeys((12, 82), REGISTERS),
            16: card.multiprocessors,
            38: card.l2_mib * 2**20,
            39: card.threads_per_multiprocessor,
            75: card.capability // 10,
            76: card.capability % 10,
            81: card.shared_memory + reserved,
            97: card.shared_memory,
            106: card.programs_per_multiprocessor,
            111: reserved,
        }
        if attribute not in by_number:
            raise self._device.refusal(f"`cudaDeviceGetAttribute` for attribute {attribute}")
        put_int(found, by_number[attribute])

    # Memory.

    def _allocate(self, found: int, size: int, **options: Any) -> int | None:
        if not 0 <= size <= self._device.card.memory_gib * 2**30:
            return self._failed(_OUT_OF_MEMORY)
        with unobserved():  # Floats are poisoned, so that reading them shows.
            dtype = torch.uint8 if size % 4 else torch.float32
            memory = torch.empty(size // dtype.itemsize, dtype=dtype, **options)
        self._allocations[memory.data_ptr()] = memory
        put_word(found, memory.data_ptr())
        return None

    def malloc(self, found: Word, size: Word) -> int | None:
        return self._allocate(found, size, device=CARD)

    def malloc_host(self, found: Word, size: Word) -> int | None:
        return self._allocate(found, size, device="cpu", pin_memory=True)

    def free(self, address: Word) -> int | None:
        self.device_synchronize()
        return self.free_async(address)

    def free_async(self, address: Word) -> int | None:
        is_known = self._allocations.pop(address, None) is not None
        return self._failed(_INVALID_VALUE) if address and not is_known else None

    malloc_async = malloc_managed = malloc
    host_alloc = malloc_host
    free_host = free

    def _is_inside(self, address: int, size: int, kind: FaultKind, must_be_on_card: bool) -> bool:
        block = self._device.library.block_at(address)
        if block is None or not size:
            return not (must_be_on_card and size)
        if address + size > sum(block):
            detail = f"it touches {size} bytes from byte {address - block[0]} of {block[1]}"
            self._device.monitor.fault(
                DeviceFault(kind, "a copy or a fill", "outside its tensor", detail, ())
            )
        return address + size <= sum(block)

    def memcpy(self, to: Word, source: Word, size: Word, direction: int = 0) -> int | None:
        failure = self.memcpy_async(to, source, size, direction, 0)
        self.stream_synchronize(0)
        return failure

    def memcpy_async(self, to: Word, source: Word, size: Word, direction: int, stream: Word) -> int | None:
        can_write = self._is_inside(
            to, size, FaultKind.STRAY_WRITE, direction in (_HOST_TO_DEVICE, _DEVICE_TO_DEVICE)
        )
        can_read = self._is_inside(
            source, size, FaultKind.STRAY_READ, direction in (_DEVICE_TO_HOST, _DEVICE_TO_DEVICE)
        )
        if size < 0 or not (can_write and can_read):
            return self._failed(_INVALID_VALUE)
        if not size:
            return None
        # The host's own memory may be gone by the time of a replay.
        content = None if self._device.library.block_at(source) else ctypes.string_at(source, size)
        is_to_host = self._device.library.block_at(to) is None
        if is_to_host and graphs.is_capturing(stream):
            raise self._device.refusal("a captured copy to memory that is not pinned")

        def copy() -> list[TouchedRange]:
            ctypes.memmove(to, content or source, size)
            return [TouchedRange(source, size, Shape.DENSE, False), TouchedRange(to, size, Shape.DENSE, True)]

        graphs.submit(stream, "a copy", copy, lambda: [to])
        if is_to_host:
            self.stream_synchronize(stream)
        return None

    def memset(self, to: Word, value: int, size: Word) -> int | None:
        return self.memset_async(to, value, size, 0)

    def memset_async(self, to: Word, value: int, size: Word, stream: Word) -> int | None:
        if size < 0 or not self._is_inside(to, size, FaultKind.STRAY_WRITE, True):
            return self._failed(_INVALID_VALUE)

        def fill() -> list[TouchedRange]:
            ctypes.memset(to, value, size)
            return [TouchedRange(to, size, Shape.DENSE, True)] if size else []

        graphs.submit(stream, "a fill", fill, lambda: [to])
        return None

    def _address_of(self, twin: int) -> int:
        symbol = self._symbols.get(twin)
        variable = self._module(symbol).variable(symbol.name) if symbol else None
        if not (symbol and variable):
            raise self._device.refusal("a copy to or from a symbol that is not in its extension's PTX")
        return self._device.variable(self._module(symbol), variable).data_ptr()

    def get_symbol_address(self, found: Word, twin: Word) -> None:
        put_word(found, self._address_of(twin))

    def memcpy_to_symbol(self, twin: Word, source: Word, size: Word, offset: Word) -> int | None:
        return self.memcpy(self._address_of(twin) + offset, source, size, _HOST_TO_DEVICE)

    def memcpy_from_symbol(self, to: Word, twin: Word, size: Word, offset: Word) -> int | None:
        return self.memcpy(to, self._address_of(twin) + offset, size, _DEVICE_TO_HOST)

    def memcpy_to_symbol_async(
        self, twin: Word, source: Word, size: Word, offset: Word, _: int, stream: Word
    ) -> int | None:
        return self.memcpy_async(self._address_of(twin) + offset, source, size, _HOST_TO_DEVICE, stream)

    def memcpy_from_symbol_async(
        self, to: Word, twin: Word, size: Word, offset: Word, _: int, stream: Word
    ) -> int | None:
        return self.memcpy_async(to, self._address_of(twin) + offset, size, _DEVICE_TO_HOST, stream)

    def _nothing_to_do(self) -> None:
        pass

    register_fat_binary_end = unregister_fat_binary = _nothing_to_do
    func_set_cache_config = device_set_cache_config = _nothing_to_do
