"""What an op with a state returns."""

from typing import NamedTuple

from torch import Tensor


class Result(NamedTuple):
    output: Tensor
    final_state: Tensor
    """The `initial_state` of a call that goes on where this one ended."""
    final_key_sum: Tensor | None = None
    """Its `initial_key_sum`, in normalised linear attention."""
