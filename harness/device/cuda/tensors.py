"""Makes torch's functions treat some CPU tensors as CUDA tensors, and the rest as the host's."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils._device import _device_constructors

from harness.device import allocations
from harness.device.cuda.placement import is_on_host, is_pinned, place_on_host

CUDA = torch.device("cuda", 0)
CPU = torch.device("cpu")
_FACTORIES = {*_device_constructors(), torch.normal, torch.frombuffer}
_UNINITIALISED = {
    torch.empty,
    torch.empty_like,
    torch.empty_strided,
    Tensor.new_empty,
    Tensor.new_empty_strided,
}
# These take tensors from both sides. Each result is where the first argument is.
_MAY_MIX = {
    "__getitem__", "__setitem__", "copy_", "index_put", "index_put_", "view_as", "expand_as", "reshape_as",
    "__set__", "_has_compatible_shallow_copy_type", "backward", "grad", "is_set_to", "_foreach_copy_",
    "_pack_padded_sequence", "ctc_loss", "result_type", "is_same_size", "tensor_split", "resize_as_", "set_",
}  # fmt: skip
_PRODUCTS = {torch.mm, torch.bmm, torch.addmm, torch.baddbmm}
_MIXED = "Expected all tensors to be on the same device, but found at least two devices, cuda:0 and cpu!"

Handler = Callable[..., Any]


class CudaTensors(TorchFunctionMode):
    """While a handler runs, the mode is off: torch's own code sees every tensor as it really is."""

    def __init__(self, poisons: bool) -> None:
        super().__init__()
        self.poisons = poisons
        self.all_on_host = False
        """During the backward pass of a computation that never left the host."""

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        if self in _get_current_function_mode_stack():
            yield
            return
        with self:
            yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        handler = HANDLERS.get(func)
        if handler is not None:
            return handler(self, func, *args, **(kwargs or {}))
        if (kwargs and "device" in kwargs) or func in _FACTORIES:
            return self._create(func, args, dict(kwargs or {}))
        given: list[Tensor] = []
        collect_tensors(args, given)
        if kwargs:
            collect_tensors(kwargs.values(), given)
        on_host = [tensor for tensor in given if is_on_host(tensor)]
        if on_host:
            return self._call_with_host_tensors(func, args, kwargs or {}, given, on_host)
        if kwargs and "out_dtype" in kwargs and func in _PRODUCTS:
            return _product_in(func, *args, **kwargs)
        result = func(*args, **kwargs) if kwargs else func(*args)
        if self.poisons and func in _UNINITIALISED:
            allocations.poison(result)
        return result

    def _call_with_host_tensors(
        self, func: Any, args: Any, kwargs: Any, given: list[Tensor], on_host: list[Tensor]
    ) -> Any:
        stays_on_host = len(on_host) == len(given)
        if not stays_on_host and not self.all_on_host:
            if getattr(func, "__name__", "") in _MAY_MIX:
                stays_on_host = given[0] is on_host[0]
            # A host tensor of no dimensions counts as a number, and a custom operator makes its own rules.
            elif any(tensor.dim() for tensor in on_host) and not _is_operator(func):
                raise RuntimeError(_MIXED)
        result = func(*args, **kwargs)
        if (stays_on_host or self.all_on_host) and not _is_operator(func):
            made: list[Tensor] = []
            collect_tensors([result], made)
            for tensor in made:
                place_on_host(tensor)
        return result

    def _create(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """For a call that says where its result goes, or that makes one from nothing."""
        given: list[Tensor] = []
        collect_tensors(args, given)
        device = kwargs.get("device")
        if device is None:
            # Factories read tensors as numbers. Only these few follow them.
            follows = func not in _FACTORIES or func in (
                torch.as_tensor,
                torch.asarray,
                torch.tensor,
                torch.normal,
            )
            kind = "cuda" if given and follows and not is_on_host(given[0]) else _default_device[0].type
            kind = "cpu" if given and follows and is_on_host(given[0]) else kind
        else:
            kind = parsed_device(device).type
        if kind not in ("cpu", "cuda"):
            return func(*args, **kwargs | {"device": device or _default_device[0]})
        if device is not None:
            kwargs["device"] = CPU
        pinned = bool(kwargs.pop("pin_memory", False))
        result = func(*args, **kwargs)
        if not isinstance(result, Tensor):
            return result
        if given and result is given[0]:  # As `torch.as_tensor` returns it.
            return _moved(result, kind == "cpu")
        if kind == "cpu":
            place_on_host(result, pinned)
        elif self.poisons and func in _UNINITIALISED:
            allocations.poison(result)
        return result


_default_device = [CPU]


def set_default_device(device: Any) -> None:
    _default_device[0] = CPU if device is None else parsed_device(device)


def get_default_device() -> torch.device:
    return CUDA if _default_device[0].type == "cuda" else _default_device[0]


def _product_in(func: Any, *tensors: Tensor, out_dtype: torch.dtype, **kwargs: Any) -> Tensor:
    """Only on a GPU does torch multiply matrices of 16 bits into a float32 result."""
    left, right = tensors[-2:]
    if left.dtype != right.dtype:
        raise RuntimeError("input dtypes must be the same")
    if out_dtype != left.dtype and (out_dtype != torch.float32 or left.itemsize != 2):
        raise RuntimeError("out_dtype must be the same as input dtype or fp32 for fp16/bf16 inputs")
    with torch.autocast("cpu", enabled=False):
        return func(*(tensor.to(out_dtype) for tensor in tensors), **kwargs)


def _is_operator(func: Any) -> bool:
    return isinstance(func, torch._ops.OpOverload | torch._ops.OpOverloadPacket) and not str(func).startswith(
        "aten."
    )


def collect_tensors(values: Any, found: list[Tensor]) -> None:
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple) and value and not isinstance(value[0], float):
            collect_tensors(value, found)


def parsed_device(device: Any) -> torch.device:
    parsed = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if parsed.type == "cuda" and parsed.index:
        raise RuntimeError("CUDA error: invalid device ordinal (the CPU device is one card)")
    return parsed


def _moved(tensor: Tensor, to_host: bool) -> Tensor:
    if is_on_host(tensor) == to_host:
        return tensor
    copy = tensor.clone()
    if to_host:
        place_on_host(copy)
    return copy


def _to(mode: CudaTensors, func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`Tensor.to` and `Tensor.type_as`."""
    to_host = is_on_host(tensor)
    where = kwargs.get("device", args[0] if args else None)
    if isinstance(where, Tensor):
        to_host = is_on_host(where)
    elif isinstance(where, str | int | torch.device):
        kind = parsed_device(where).type
        if kind not in ("cpu", "cuda"):
            return func(tensor, *args, **kwargs)
        to_host = kind == "cpu"
        if "device" in kwargs:
            kwargs["device"] = CPU
        else:
            args = (CPU, *args[1:])
    result = func(tensor, *args, **kwargs)
    if result is tensor:
        return _moved(tensor, to_host)
    if to_host:
        place_on_host(result)
    return result


def _cuda(mode: CudaTensors, func: Any, tensor: Tensor, device: Any = None, *_: Any, **__: Any) -> Tensor:
    if device is not None:
        parsed_device(device)
    return _moved(tensor, to_host=False)


def _is_cuda(mode: CudaTensors, func: Any, tensor: Tensor) -> bool:
    return tensor.is_cpu and not is_on_host(tensor) and not mode.all_on_host


def _device(mode: CudaTensors, func: Any, tensor: Tensor) -> torch.device:
    return CUDA if _is_cuda(mode, func, tensor) else tensor.device


def _type(mode: CudaTensors, func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    result = func(tensor, *args, **kwargs)
    if isinstance(result, str):
        return result.replace("torch.", "torch.cuda.") if _is_cuda(mode, func, tensor) else result
    if is_on_host(tensor):
        place_on_host(result)
    return result


def _numpy(mode: CudaTensors, func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    if _is_cuda(mode, func, tensor) and not kwargs.get("force"):
        raise TypeError(
            "can't convert cuda:0 device type tensor to numpy. "
            "Use Tensor.cpu() to copy the tensor to host memory first."
        )
    return func(tensor, *args, **kwargs)


def _pin_memory(mode: CudaTensors, func: Any, tensor: Tensor, *_: Any) -> Tensor:
    copy = tensor.clone()
    place_on_host(copy, pinned=True)
    return copy


def _repr(mode: CudaTensors, func: Any, tensor: Tensor, **kwargs: Any) -> str:
    text = func(tensor, **kwargs)
    return f"{text[:-1]}, device='cuda:0')" if _is_cuda(mode, func, tensor) else text


def _deep_copy(mode: CudaTensors, func: Any, tensor: Tensor, memo: Any) -> Tensor:
    copy = func(tensor, memo)
    if is_on_host(tensor):
        place_on_host(copy)
    return copy


def _unchanged(mode: CudaTensors, func: Any, *args: Any, **kwargs: Any) -> Any:
    return func(*args, **kwargs)


def _parse_to(mode: CudaTensors, func: Any, *args: Any, **kwargs: Any) -> Any:
    """For `Module.to`."""
    if args and isinstance(args[0], int):
        args = (parsed_device(args[0]), *args[1:])
    device, *rest = func(*args, **kwargs)
    if args and isinstance(args[0], Tensor):
        device = _device(mode, func, args[0])
    return device, *rest


_PROPERTIES: Any = torch._C.TensorBase
_NO_TENSOR_RESULT = (
    "size stride dim numel is_contiguous element_size storage_offset data_ptr "
    "is_floating_point untyped_storage"
)
HANDLERS: dict[Any, Handler] = {
    **dict.fromkeys((getattr(_PROPERTIES, name) for name in _NO_TENSOR_RESULT.split()), _unchanged),
    **dict.fromkeys(
        (getattr(_PROPERTIES, name).__get__ for name in ("shape", "dtype", "ndim", "requires_grad")),
        _unchanged,
    ),
    torch.device: _unchanged,
    _PROPERTIES.device.__get__: _device,
    _PROPERTIES.is_cuda.__get__: _is_cuda,
    _PROPERTIES.is_cpu.__get__: lambda mode, func, tensor: tensor.is_cpu and not _is_cuda(mode, func, tensor),
    Tensor.get_device: lambda mode, func, tensor: 0 if _is_cuda(mode, func, tensor) else -1,
    Tensor.to: _to,
    Tensor.type_as: _to,
    Tensor.type: _type,
    Tensor.cuda: _cuda,
    Tensor.cpu: lambda mode, func, tensor, **_: _moved(tensor, to_host=True),
    Tensor.numpy: _numpy,
    Tensor.__array__: _numpy,
    Tensor.pin_memory: _pin_memory,
    Tensor.is_pinned: lambda mode, func, tensor, *_: is_pinned(tensor),
    Tensor.record_stream: lambda *_: None,
    Tensor.__repr__: _repr,
    Tensor.__deepcopy__: _deep_copy,
    torch._C._nn._parse_to: _parse_to,
}
