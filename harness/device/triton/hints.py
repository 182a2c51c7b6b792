"""Checks `tl.multiple_of` and `tl.max_contiguous`. A GPU's compiler widens accesses on their word.

A hint on rows that are then multiplied by a stride widens nothing. It is false in many correct kernels,
Triton's own tutorials among them, and is left alone.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from harness.device.faults import FaultKind
from harness.device.triton import ir
from harness.device.triton.launch import Launch
from harness.device.triton.values import Pointer, expanded

_DIVISIBILITY = "tt.divisibility"
_CONTIGUITY = "tt.contiguity"
_WIDEST_ACCESS = 16
"""In bytes, and so at most in elements. A promise of more than that is never used."""
_KEEP_CONTIGUITY = {"arith.addi", "arith.extsi", "tt.addptr", "tt.splat", "tt.broadcast", "tt.expand_dims"}
_ACCESSES = {"tt.load", "tt.store", "tt.atomic_rmw"}


def hints_on_addresses(operations: Sequence[ir.Operation]) -> set[int]:
    """The hinted values that the compiler can use."""
    hinted = [op for op in operations if op.results and op.attributes.keys() & {_DIVISIBILITY, _CONTIGUITY}]
    if not hinted:
        return set()
    users = defaultdict(list)
    for operation in operations:
        for value in operation.operands:
            users[value].append(operation)

    def reaches_access(start: int, through: set[str]) -> bool:
        pending = [start]
        seen = set()
        while pending:
            value = pending.pop()
            for user in users[value] if value not in seen else ():
                if user.name in _ACCESSES and user.operands[0] == value and user.operand_types[0].shape:
                    return True
                if user.name in through:
                    pending += user.results
                elif user.name == "scf.for" and value in user.operands[3:]:
                    pending.append(user.regions[0][0].arguments[user.operands.index(value, 3) - 2])
            seen.add(value)
        return False

    scaled = _KEEP_CONTIGUITY | {"arith.muli"}
    return {
        op.results[0]
        for op in hinted
        if reaches_access(op.results[0], _KEEP_CONTIGUITY if op.result_types[0].shape else scaled)
    }


def check(operation: ir.Operation) -> Callable[[Launch, Any], None]:
    shape = operation.result_types[0].shape
    site = operation.sites[0] if operation.sites else None

    def promised(attribute: str) -> int:
        """Along the last axis."""
        return (
            min(operation.integers(attribute)[-1], _WIDEST_ACCESS) if attribute in operation.attributes else 1
        )

    divisor = promised(_DIVISIBILITY)
    run = promised(_CONTIGUITY)

    def verify(launch: Launch, value: Any) -> None:
        step = 1
        if isinstance(value, Pointer):  # Its divisibility is in bytes.
            step = value.itemsize
            value = np.asarray(value.without_origin().offsets) * step
        rows = expanded(value, shape).reshape(-1, shape[-1] if shape else 1)
        continues = np.zeros(rows.shape, bool)
        continues[:, 1:] = np.diff(rows) == step
        # Divisibility is promised of the first value of each contiguous run.
        misaligned = rows[~continues & (rows % divisor != 0)]
        if misaligned.size and (not shape or continues.any()):
            launch.report(
                FaultKind.FALSE_HINT,
                "`tl.multiple_of`",
                f"{misaligned[0] if step == 1 else 'an address'} is no multiple of {divisor}",
                (site,),
            )
        if (~continues & (np.arange(rows.shape[1]) % run != 0)).any():
            launch.report(
                FaultKind.FALSE_HINT,
                "`tl.max_contiguous`",
                f"the values do not come in runs of {run}",
                (site,),
            )

    return verify
