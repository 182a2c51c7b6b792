"""What `torch.cuda` asks of a driver.

Where it can, this replaces the private functions underneath, which a CPU build lacks and packages also call.
torch's public functions then work as they are, with their own checks.
"""

from collections import OrderedDict
from typing import Any

import torch

from harness.device.backend import graphs, identity, streams
from harness.device.backend.library import CARD, DeviceLibrary
from harness.device.cards import Card

_NOTHING_TO_DO = (
    "_cuda_init", "_cuda_emptyCache", "_cuda_ipc_collect", "_cuda_sleep",
    "_cuda_set_sync_debug_mode", "_cuda_setMemoryFraction", "_cuda_resetAccumulatedMemoryStats",
    "_cuda_clearCublasWorkspaces", "_cuda_record_memory_history", "_cuda_record_memory_history_legacy",
    "_accelerator_emptyCache", "_accelerator_resetAccumulatedStats", "_host_emptyCache",
    "_cuda_set_cudnn_benchmark_limit",
)  # fmt: skip
_BYTE_COUNTS = ("allocated_bytes", "reserved_bytes", "active_bytes", "requested_bytes")
_OTHER_COUNTS = ("inactive_split_bytes", "allocation", "active", "segment", "inactive_split")
_LEGACY_TYPES = ("Double", "Float", "Half", "BFloat16", "Long", "Int", "Short", "Char", "Byte", "Bool")


def install(card: Card, library: DeviceLibrary) -> None:
    # One function for each name, since Dynamo tells them apart by identity.
    _replace(torch._C, {name: _constant(None) for name in _NOTHING_TO_DO} | _private_getters(card, library))
    _replace(torch.cuda, _about_the_card(card))
    for module in (torch.cuda, torch.cuda.streams):
        _replace(module, {"Stream": streams.Stream, "Event": streams.Event})
    for module in (torch.cuda, torch.cuda.graphs):
        _replace(module, {"CUDAGraph": graphs.CUDAGraph, "_graph_pool_handle": graphs.pool_handle})
        _replace(module, {"_cuda_isCurrentStreamCapturing": graphs.is_capturing})
    _replace(
        torch.cuda.nvtx,
        {name: _constant(0) for name in ("range_push", "range_pop", "mark", "range_start", "range_end")},
    )
    _replace(
        torch.backends.cudnn,
        {"is_available": _constant(True), "version": _constant(91002), "is_acceptable": _constant(False)},
    )
    _replace(torch.cuda, {f"{name}Tensor": _legacy_type(name) for name in _LEGACY_TYPES})
    _serve_storages(library)
    queued = [call for call, _ in filter(None, torch.cuda._lazy_seed_tracker.get_calls())]
    _replace(torch.cuda, {"_initialized": True, "default_generators": (library.default_generator(),)})
    for seed in queued:
        seed()


def _replace(owner: Any, values: dict[str, Any]) -> None:
    # torch.backends wraps its modules, whose functions call each other through the module inside.
    vars(getattr(owner, "m", owner)).update(values)


def _constant(value: Any) -> Any:
    return lambda *_, **__: value


def _select(index: int) -> int:
    """Returns the device that was selected before, as torch's exchanges do."""
    if index > 0:
        raise torch.AcceleratorError("CUDA error: invalid device ordinal")
    return min(index, 0)


def _about_the_card(card: Card) -> dict[str, Any]:
    total = card.memory_gib * 2**30
    return {
        "is_available": _constant(True),
        "device_count": _constant(1),
        "_cached_device_count": 1,  # For the modules that imported torch's own function, which asks NVML.
        "_is_in_bad_fork": _constant(False),
        "_get_device_properties": _constant(identity.properties(card)),
        "_exchange_device": _select,
        "_maybe_exchange_device": lambda index: _select(index),
        "current_stream": streams.current_stream,
        "default_stream": lambda device=None: streams.numbered(0),
        "mem_get_info": lambda device=None: (max(total - torch.cuda.memory_allocated(), 0), total),
        "utilization": _constant(0),
    }


def _private_getters(card: Card, library: DeviceLibrary) -> dict[str, Any]:
    def reset_peak(device: int) -> None:
        library.peak_bytes(resets=True)

    return {
        "_has_cuda": True,
        # Inductor imports these two wherever torch says that it has CUDA.
        "_cuda_CUDAAllocator_AllocatorState": type("AllocatorState", (), {}),
        "_set_cached_tensors_enabled": _constant(None),
        "_cuda_getDeviceCount": _constant(1),
        "_cuda_getDevice": _constant(0),
        "_cuda_setDevice": lambda index: _select(index) and None,
        "_cuda_exchangeDevice": lambda index: _select(index),
        "_cuda_maybeExchangeDevice": lambda index: _select(index),
        "_cuda_isInBadFork": _constant(False),
        "_cuda_getArchFlags": _constant(f"sm_{card.capability}"),
        "_cuda_getAllocatorBackend": _constant("native"),
        "_cuda_get_sync_debug_mode": _constant(0),
        "_cuda_get_cudnn_benchmark_limit": _constant(10),
        "_cuda_getMemoryFraction": _constant(1.0),
        "_cuda_canDeviceAccessPeer": _constant(False),
        "_cuda_isCurrentStreamCapturing": lambda: graphs.is_capturing(),
        "_cuda_synchronize": lambda: torch._C._accelerator_synchronizeDevice(0),
        "_cuda_getCurrentRawStream": lambda index: graphs.current_stream(),
        "_cuda_setStream": streams.set_stream,
        "_cuda_memoryStats": lambda device: _memory_statistics(library),
        "_cuda_resetPeakMemoryStats": reset_peak,
        "_accelerator_isAllocatorInitialized": _constant(True),
        "_accelerator_getDeviceStats": lambda device: _memory_statistics(library),
        "_accelerator_resetPeakStats": lambda device: reset_peak(device),
        "_accelerator_getMemoryInfo": lambda device: torch.cuda.mem_get_info(),
    }


def _memory_statistics(library: DeviceLibrary) -> dict[str, Any]:
    """Nothing is cached, so what is reserved is what is allocated."""
    nothing = dict.fromkeys(("current", "peak", "allocated", "freed"), 0)
    held = nothing | {"current": library.held_bytes(), "peak": library.peak_bytes()}
    statistics: dict[str, Any] = OrderedDict(num_alloc_retries=0, num_ooms=0, max_split_size=-1)
    statistics |= dict.fromkeys(("oversize_allocations", "oversize_segments"), nothing)
    for name in (*_BYTE_COUNTS, *_OTHER_COUNTS):
        counts = held if name in _BYTE_COUNTS else nothing
        statistics[name] = {"all": counts, "large_pool": counts, "small_pool": nothing}
    return statistics


def _legacy_type(name: str) -> type:
    """`torch.cuda.FloatTensor` and its like, which a CPU build refuses to make."""
    on_host = getattr(torch, f"{name}Tensor")

    class Legacy(type):
        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, torch.Tensor) and value.is_cuda and value.dtype == on_host.dtype

        def __call__(cls, *arguments: Any, device: Any = None) -> torch.Tensor:
            return torch.empty(0, dtype=on_host.dtype, device=CARD).new(*arguments)

    # `Tensor.type` goes by the name.
    return Legacy(
        f"torch.cuda.{name}Tensor", (), {"dtype": on_host.dtype, "is_cuda": True, "layout": torch.strided}
    )


def _serve_storages(library: DeviceLibrary) -> None:
    """torch's bindings make and resize a storage with CUDA's own allocator, not the registered one."""
    base: Any = torch._C.StorageBase

    def make(kind: type, *arguments: Any, **options: Any) -> Any:
        device = options.get("device")
        if device is None or torch.device(device).type != "cuda":
            return base.__new__(kind, *arguments, **options)
        if arguments and not isinstance(arguments[0], int):
            return torch.tensor(arguments[0], dtype=torch.uint8, device=device).untyped_storage()
        return torch.empty(
            arguments[0] if arguments else 0, dtype=torch.uint8, device=device
        ).untyped_storage()

    def resize(storage: torch.UntypedStorage, size: int) -> torch.UntypedStorage:
        if storage.device.type != "cuda" or not storage.resizable():
            return base.resize_(storage, size)
        library.resize(storage, size)
        return storage

    for name, method in (("__new__", staticmethod(make)), ("resize_", resize)):
        setattr(torch.UntypedStorage, name, method)
