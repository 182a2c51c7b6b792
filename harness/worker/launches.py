"""A digest of all that a call asks of the GPU. Two calls with the same digest take the same device time."""

import contextlib
import hashlib
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_map_only

from harness.worker import gpu
from harness.worker.dispatch import OperatorHook
from harness.worker.failures import HAS_TRITON

_ALIGNMENT = 256
_CHUNK = 2**24
_SOURCE_POSITIONS = re.compile(r"//[^\n]*|^\s*\.(?:loc|file)\s[^\n]*|^\s*\.section\s+\.debug.*", re.M | re.S)


def digest(call: Callable[[], Any]) -> str:
    """Empty if the GPU also ran something that is neither an operator of torch's nor a Triton kernel."""
    log = _Log()
    clock = gpu.DeviceClock()
    with torch.autograd.set_multithreading_enabled(False), log.watching(), _triton_launches(log):
        call()
    torch.cuda.synchronize()
    marked, others = clock.kernel_names()
    if others or not marked:
        return ""
    # The names tell which kernels a library chose, which also depends on torch's global settings.
    return hashlib.sha256(repr([torch.__version__, log.entries, marked]).encode()).hexdigest()


class _Log(OperatorHook):
    def __init__(self) -> None:
        super().__init__("cuda")
        self.entries: list[str] = []
        self._numbers: dict[StorageWeakRef, int] = {}

    def call(self, operator: Any, args: Any, kwargs: Any) -> Any:
        if operator.is_view:  # It launches nothing, and the layout that it makes is logged where it is used.
            return operator(*args, **kwargs)
        with gpu.marked():
            self.note(operator, [args, kwargs])
            return operator(*args, **kwargs)

    def after(self, operator: Any, args: Any, kwargs: Any, result: Any) -> Any:
        if not operator.is_view:
            tree_map_only(torch.Tensor, self._number, result)
        return result

    def note(self, launched: object, arguments: Any) -> None:
        self.entries.append(f"{launched} {tree_map_only(torch.Tensor, self._described, arguments)}")

    def _number(self, tensor: torch.Tensor) -> int:
        """Of its memory, in the order of first use: the same data flow gives the same numbers."""
        return self._numbers.setdefault(StorageWeakRef(tensor.untyped_storage()), len(self._numbers))

    def _described(self, tensor: torch.Tensor) -> str:
        # Indices steer a kernel's work. Those that the call computes follow from what is logged already.
        is_given = StorageWeakRef(tensor.untyped_storage()) not in self._numbers
        steers = not tensor.is_cuda or (is_given and not tensor.is_floating_point())
        layout = (tensor.dtype, tuple(tensor.shape), tensor.stride(), tensor.storage_offset())
        alignment = tensor.data_ptr() % _ALIGNMENT if tensor.is_cuda else None
        return f"{self._number(tensor)} {layout} {alignment} {_checksums(tensor) if steers else ''}"


def _checksums(tensor: torch.Tensor) -> list[int]:
    """Of its whole storage, which a kernel can reach through any view. They depend on the order."""
    content = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
    weights = torch.arange(1, min(len(content), _CHUNK) + 1, device=tensor.device).square_()
    return [int((chunk * weights[: len(chunk)]).sum()) for chunk in content.split(_CHUNK)]


@contextlib.contextmanager
def _triton_launches(log: _Log) -> Iterator[None]:
    if not HAS_TRITON:
        yield
        return
    import triton
    from triton.compiler.compiler import CompiledKernel

    stock = CompiledKernel.run

    def logged(kernel: Any) -> Callable[..., Any]:
        def launch(*arguments: Any) -> Any:
            code = " ".join(_SOURCE_POSITIONS.sub("", kernel.asm.get("ptx", kernel.hash)).split())
            grid = arguments[:3]
            own = arguments[len(arguments) - len(kernel.src.signature) :]
            with gpu.marked(), torch._C._DisableTorchDispatch():
                log.note((triton.__version__, code, kernel.packed_metadata), [grid, own])
                return stock.fget(kernel)(*arguments)

        return launch

    CompiledKernel.run = property(logged)
    try:
        yield
    finally:
        CompiledKernel.run = stock
