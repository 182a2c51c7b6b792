"""Value classes. Each function bends standard normal float64 values `t` for use in `dtype`."""

from collections.abc import Callable

import torch


def large(t: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Large enough that exp() overflows, and small enough that a sum of squares does not."""
    return t * (16 if dtype == torch.float16 else 1e6)


def tiny(t: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return t * (1e-2 if dtype == torch.float16 else 1e-6)


def common_offset(t: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A mean far above the spread, which one-pass variances lose to cancellation."""
    return t + (1000 if dtype.itemsize > 2 else 8)


def negative(t: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Nothing near zero, so a maximum that starts from zero shows."""
    return -1 - t.abs()


def far_negative(t: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Below the -100 or -1e4 that stands in for minus infinity, as far as sums of squares allow."""
    return (-1 - t.abs()) * (8 if dtype == torch.float16 else 1e6)


def zeros(t: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Mostly zero, and wholly zero in the first slice of several."""
    t = t * (t.abs() > 1)
    if t.dim() > 1 and len(t) > 1:
        t[0] = 0
    return t


def ties(t: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return t.round().clamp(-1, 1) + 0.5


def non_finite(t: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return torch.where(t.abs() < 0.05, torch.nan, torch.where(t.abs() > 1.8, t * torch.inf, t))


NON_FINITE = "non-finite values"
VALUE_CLASSES: dict[str, Callable[[torch.Tensor, torch.dtype], torch.Tensor]] = {
    "large values": large,
    "tiny values": tiny,
    "a large common offset": common_offset,
    "all-negative values": negative,
    "large negative values": far_negative,
    "zeros": zeros,
    "ties": ties,
    NON_FINITE: non_finite,
}
