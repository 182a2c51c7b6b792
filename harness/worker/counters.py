"""A hook that counts the work of the torch operators that a call runs."""

import math
from collections import defaultdict
from typing import Any

import torch

from harness.cases.case import leaves
from harness.device.memory.footprint import BytesMoved
from harness.worker.dispatch import UNINITIALISED, OperatorHook
from harness.worker.work import WorkLog

_SHAPE_ONLY = ("_like", "new_zeros", "new_ones", "new_full", "zero_", "fill_")
_GATHERS = {"index", "index_select", "gather", "embedding", "take"}


class OperatorCounter(OperatorHook):
    """Logs each of torch's operators as one launch that moves the distinct bytes of its operands."""

    def __init__(self, device: str, log: WorkLog) -> None:
        super().__init__(device)
        self._log = log

    def after(self, operator: Any, args: Any, kwargs: Any, result: Any) -> Any:
        name = operator.overloadpacket.__name__
        known = _by_storage(_tensors([args, kwargs]))
        fresh = [tensor for tensor in _tensors(result) if tensor.untyped_storage() not in known]
        for storage in _by_storage(fresh):
            self._log.allocated(storage)

        read: list[torch.Tensor] = []
        written = fresh
        for index, parameter in enumerate(operator._schema.arguments):
            given = _tensors(args[index] if index < len(args) else kwargs.get(parameter.name))
            if parameter.alias_info and parameter.alias_info.is_write:
                written += given
            if not parameter.is_out:
                read += given
        if name in UNINITIALISED or torch.Tag.inplace_view in operator.tags or not written:
            return result

        if name.endswith(_SHAPE_ONLY):
            read = []
        elif name == "copy_":
            read = read[1:]
        sources, targets = _by_storage(read), _by_storage(written)
        loaded = {storage: _distinct_bytes(views) for storage, views in sources.items()}
        stored = {storage: _distinct_bytes(views) for storage, views in targets.items()}
        if name in _GATHERS:
            table = read[0].untyped_storage()
            loaded[table] = min(loaded[table], sum(stored.values()))
        moved = [
            (storage, BytesMoved(loaded.get(storage, 0), stored.get(storage, 0), itemsize=views[0].itemsize))
            for storage, views in (sources | targets).items()
        ]
        self._log.launched(moved, is_kernel=False)
        return result


def _tensors(value: Any) -> list[torch.Tensor]:
    return [item for _, item in leaves(value) if isinstance(item, torch.Tensor)]


def _by_storage(tensors: list[torch.Tensor]) -> dict[torch.UntypedStorage, list[torch.Tensor]]:
    views = defaultdict(list)
    for tensor in tensors:
        views[tensor.untyped_storage()].append(tensor)
    return dict(views)


def _distinct_bytes(views: list[torch.Tensor]) -> int:
    """Of views of one storage. Expanded axes and repeated views add nothing.

    Views that overlap in other ways, such as sliding windows, count for at most the range that they span.
    """
    layouts = set()
    for view in views:
        if view.numel():
            axes = [(step, size) for step, size in zip(view.stride(), view.shape, strict=True) if size > 1]
            layouts.add((int(view.storage_offset()), view.itemsize, tuple(sorted(a for a in axes if a[0]))))
    total, starts, ends = 0, [], []
    for offset, itemsize, spread in layouts:
        total += math.prod(size for _, size in spread) * itemsize
        starts.append(offset * itemsize)
        ends.append((offset + sum(step * (size - 1) for step, size in spread) + 1) * itemsize)
    return min(total, max(ends, default=0) - min(starts, default=0))
