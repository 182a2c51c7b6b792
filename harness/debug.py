"""Questions that a program or a debugger can ask of the emulated GPU."""

import torch

from harness.device import running
from harness.device.triton import writes
from harness.device.triton.writes import Write

__all__ = ["Write", "last_write"]


def last_write(tensor: torch.Tensor, *index: int) -> Write | None:
    """The launch, program and line of the Triton kernel that last wrote this element. None if none did."""
    session = running.current()
    if not (session and session.traces_writes):
        raise RuntimeError(
            "Writes are not traced. Pass --trace-writes to `harness run`, or beside --emulate-gpu."
        )
    return writes.last_write(tensor, index)
