"""Counts the work of a call on the CPU: what a GPU would launch, allocate, load and store."""

from typing import Any

import torch

from harness.cases.case import leaves
from harness.worker.call_trace import TRACE
from harness.worker.dispatch import UNINITIALISED, OperatorHook

_SHAPE_ONLY = ("_like", "new_zeros", "new_ones", "new_full", "zero_", "fill_")
_GATHERS = {"index", "index_select", "gather", "embedding", "take"}


def _tensors(value: Any) -> list[torch.Tensor]:
    return [item for _, item in leaves(value) if isinstance(item, torch.Tensor)]


class Counter(OperatorHook):
    """Adds torch's own operators to the kernels' counts: one launch each, each operand moved once."""

    def after(self, operator: Any, args: Any, kwargs: Any, result: Any) -> Any:
        name = operator.overloadpacket.__name__
        read = _tensors([args, kwargs])
        made = _tensors(result)
        known = {tensor.untyped_storage().data_ptr() for tensor in read}
        fresh = [tensor for tensor in made if tensor.untyped_storage().data_ptr() not in known]
        TRACE.allocations += len(fresh)
        if name in UNINITIALISED or not (fresh or operator._schema.is_mutable) or name == "set_":
            return result
        written = sum(tensor.nbytes for tensor in made)
        if name.endswith(_SHAPE_ONLY):
            read = []
        elif name == "copy_" or name in _GATHERS:
            read = read[1:]
        TRACE.launches += 1
        TRACE.stored += written
        TRACE.loaded += sum(tensor.nbytes for tensor in read) + (written if name in _GATHERS else 0)
        return result
