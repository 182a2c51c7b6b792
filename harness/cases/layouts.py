"""Memory layouts. Each function returns `t`'s values in other memory; gaps hold `fill`."""

from collections.abc import Callable, Sequence

import torch


def transposed(t: torch.Tensor, fill: float = 0) -> torch.Tensor:
    return t.mT.contiguous().mT


def channels_last(t: torch.Tensor, fill: float = 0) -> torch.Tensor:
    return t.movedim(1, -1).contiguous().movedim(-1, 1)


def sliced(t: torch.Tensor, fill: float = 0) -> torch.Tensor:
    """Every second element of wider rows."""
    return t.new_full((*t.shape[:-1], 2 * t.shape[-1] + 1), fill)[..., :-1:2].copy_(t)


def narrowed(t: torch.Tensor, fill: float = 0) -> torch.Tensor:
    """The start of wider rows, as after `chunk`: the last stride is 1, and the tensor is not contiguous."""
    return t.new_full((*t.shape[:-1], t.shape[-1] + 3), fill)[..., :-3].copy_(t)


def offset(t: torch.Tensor, fill: float = 0) -> torch.Tensor:
    """Contiguous, one element into its storage, and so not aligned."""
    return t.new_full((t.numel() + 1,), fill)[1:].view(t.shape).copy_(t)


def expanded(t: torch.Tensor, fill: float = 0) -> torch.Tensor:
    """The first slice, broadcast along dimension 0."""
    return t[:1].clone().expand(t.shape)


def summed(t: torch.Tensor, fill: float = 0) -> torch.Tensor:
    """One element, broadcast everywhere: the gradient that `.sum().backward()` sends."""
    return t.flatten()[0].clone().expand(t.shape)


def with_strides(t: torch.Tensor, fill: float, strides: Sequence[int], start: int) -> torch.Tensor:
    size = 1 + sum((length - 1) * stride for length, stride in zip(t.shape, strides, strict=True))
    result = t.new_full((start + size,), fill).as_strided(t.shape, strides, start)
    first = tuple(slice(None if stride else 1) for stride in strides)  # Of a dimension that is broadcast.
    result[first] = t[first]
    return result


Layout = Callable[[torch.Tensor, float], torch.Tensor]
INPUT_LAYOUTS: dict[str, Layout] = {
    "transposed": transposed,
    "channels-last": channels_last,
    "sliced": sliced,
    "narrowed": narrowed,
    "offset": offset,
    "expanded": expanded,
}
GRADIENT_LAYOUTS: dict[str, Layout] = {**INPUT_LAYOUTS, "expanded": summed}
_LEAST_RANK: dict[Layout, int] = {transposed: 2, channels_last: 4}


def alters(layout: Layout, shape: Sequence[int]) -> bool:
    """Whether a tensor of this shape is anything but ordinary in this layout."""
    if 0 in shape or len(shape) < _LEAST_RANK.get(layout, 1):
        return False
    moved = layout(torch.zeros(tuple(shape), dtype=torch.uint8), 0)
    return not moved.is_contiguous() or moved.storage_offset() > 0
