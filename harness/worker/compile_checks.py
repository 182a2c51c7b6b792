"""What can go wrong under `torch.compile` while the values stay right. Each is noted as the call's fault."""

import contextlib
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch._logging._internal import set_logs
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from harness.model.states import Fault
from harness.worker.call_trace import TRACE

_HARNESS = Path(__file__).parents[1]
_BREAK = re.compile(r"Graph break in user code at (.+):(\d+)")


class _Breaks(logging.Handler):
    def __init__(self, root: Path) -> None:
        super().__init__()
        self._root = root

    def emit(self, record: logging.LogRecord) -> None:
        found = _BREAK.search(record.getMessage())
        if found is None:
            return
        file = Path(found[1])
        # One in the harness, or in a suite's binding, would be there in both releases, and hide the others.
        if file.is_relative_to(self._root) and not file.is_relative_to(_HARNESS):
            TRACE.faults.setdefault(Fault.GRAPH_BREAK, f"at {file.relative_to(self._root)}:{found[2]}")


@contextlib.contextmanager
def noting_graph_breaks(root: Path) -> Iterator[None]:
    """Those in the code under `root`."""
    logger = logging.getLogger("torch._dynamo")
    handler = _Breaks(root)
    set_logs(graph_breaks=True)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        set_logs()


class FakeCheck(TorchDispatchMode):
    """Holds each custom operator's results to what its fake implementation tells the compiler."""

    supports_higher_order_operators = True

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        promised = None
        if isinstance(operator, torch._ops.OpOverload) and not torch._library.utils.is_builtin(operator):
            # If there is none, or it needs the values, compiling shows that.
            with contextlib.suppress(Exception), FakeTensorMode() as mode:
                fake_args, fake_kwargs = tree_map_only(torch.Tensor, mode.from_tensor, (args, kwargs))
                promised = _described(operator(*fake_args, **fake_kwargs))
        result = operator(*args, **kwargs)
        for fake, real in zip(promised or (), _described(result), strict=False):
            if fake != real:
                TRACE.faults.setdefault(Fault.WRONG_FAKE, f"{operator} promises {fake}, and returns {real}")
        return result


def _described(result: Any) -> list[str]:
    described = []
    for each in (each for each in tree_leaves(result) if isinstance(each, torch.Tensor)):
        # A stride means nothing along an axis of one element, or in an empty tensor.
        strides = [
            step if size > 1 and each.numel() else 0
            for size, step in zip(each.shape, each.stride(), strict=True)
        ]
        described.append(f"{str(each.dtype).removeprefix('torch.')}{list(each.shape)} with strides {strides}")
    return described
