"""Whether a case that no strategy drew and no program made is worth running at all."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from harness.cases.case import Case, substitute
from harness.cases.meta import without_importing_dynamo
from harness.judge.reference_source import TORCH_LOCK
from harness.recording import sizes
from harness.suite.op import Op
from harness.trial.prepare import applies, is_complete

_MOST_ORACLE_ELEMENTS = 2**20
_MOST_ORACLE_OPERATORS = 20_000
"""An oracle that loops over a size has small tensors, and would still take minutes."""


def is_affordable(op: Op, case: Case) -> bool:
    if sizes.largest(case.args) > sizes.AFFORDABLE or not applies(op, case):
        return False
    return not op.oracle or (is_complete(op, case) and suits_the_oracle(op, case))


class _Largest(TorchDispatchMode):
    operators = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True would import torch._dynamo, which takes seconds.

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.operators += 1
        if self.operators > _MOST_ORACLE_OPERATORS:
            raise OverflowError
        result = operator(*args, **(kwargs or {}))
        if any(
            isinstance(each, torch.Tensor) and each.numel() > _MOST_ORACLE_ELEMENTS
            for each in tree_leaves(result)
        ):
            raise OverflowError
        return result


def suits_the_oracle(op: Op, case: Case) -> bool:
    """Whether it takes these sizes, and stays small. A dense one can grow with the square of a length."""
    assert op.oracle

    def on_meta(_: str, spec: Any) -> torch.Tensor:
        return torch.empty(tuple(spec.shape), dtype=getattr(torch, spec.dtype or "float64"), device="meta")

    try:
        with TORCH_LOCK, without_importing_dynamo(), torch.device("meta"), _Largest():
            op.oracle(**substitute(case.args, on_meta))
    except Exception:  # Among them that it needs the tensors' values, so that its growth is not known.
        return False
    return True
