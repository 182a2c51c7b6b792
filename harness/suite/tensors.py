"""Descriptions of tensors. A case holds these, not tensors, so that it stays plain data."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any


def _sizes(owner: str, shape: Sequence[int]) -> tuple[int, ...]:
    if not isinstance(shape, Sequence) or not all(isinstance(size, int) and size >= 0 for size in shape):
        raise ValueError(f"{owner}(shape={shape!r}): give a sequence of sizes, such as (4, 16)")
    return tuple(shape)


@dataclass(frozen=True)
class Floats:
    """A floating-point tensor. The engine chooses its values, its dtype and its memory layout."""

    shape: Sequence[int]
    _: KW_ONLY
    grad: bool = True
    """Whether the op is differentiable in it."""
    mean: float = 0.0
    std: float = 1.0
    positive: bool = False
    """Take absolute values, as for a variance."""
    extremes: bool = True
    """Whether it takes part in the value classes (large, tiny, ties, ...)."""
    strided: bool = True
    """Whether it takes part in the memory layouts (transposed, sliced, ...)."""
    dtype: str | None = None
    """A dtype that it keeps whatever the case's is, as for fp32 statistics."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", _sizes("Floats", self.shape))


@dataclass(frozen=True)
class Ints:
    """A tensor of integers drawn evenly from `among`: a count `n` for `range(n)`, or a list."""

    shape: Sequence[int]
    among: int | Sequence[int]
    _: KW_ONLY
    dtype: str = "int64"
    strided: bool = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", _sizes("Ints", self.shape))
        if not isinstance(self.among, int):
            object.__setattr__(self, "among", tuple(self.among))
        if not self.among:
            raise ValueError(f"Ints(among={self.among!r}): give a positive count or a list of values")


@dataclass(frozen=True)
class Data:
    """A contiguous tensor with exactly these values (nested lists), such as a sparsity layout."""

    values: Any
    dtype: str = "int64"
    _: KW_ONLY
    shape: Sequence[int] | None = None
    """Needed only where the lists cannot show it, as for (0, 2, 2)."""

    def __post_init__(self) -> None:
        if self.shape is not None:
            object.__setattr__(self, "shape", _sizes("Data", self.shape))


@dataclass(frozen=True, kw_only=True)
class _FromACall:
    """What a tensor of a recorded call has besides. `harness.cases.samples` explains the fields."""

    sample: str
    strides: Sequence[tuple[int, int]] | None = None
    offset: int = 0
    properties: Sequence[str] = ()


@dataclass(frozen=True)
class RecordedFloats(_FromACall, Floats):
    pass


@dataclass(frozen=True)
class RecordedInts(_FromACall, Ints):
    """Of any dtype that is not varied. `among` is one more than its largest integer may be."""


Recorded = RecordedFloats | RecordedInts
TensorSpec = Floats | Ints | Data
