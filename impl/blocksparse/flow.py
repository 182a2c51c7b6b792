"""Ops that move whole blocks. Each rearranges the layout's slots once, then follows that route."""

from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from impl.blocksparse.layout import Layout, Route, check_blocks, check_partner
from impl.blocksparse.paths import linear, on_kernels, wide


def fan_out(x: Tensor, route: Route) -> Tensor:
    if not on_kernels(x):
        return x.index_select(0, route.sources)
    from impl.blocksparse.kernels import flow

    return flow.fan_out(x, route)


def fan_in(x: Tensor, route: Route, dtype: torch.dtype) -> Tensor:
    if not on_kernels(x):
        sums = x.new_zeros((route.count, *x.shape[1:]), dtype=wide(x))
        return sums.index_add_(0, route.sources, x.to(sums.dtype)).to(dtype)
    from impl.blocksparse.kernels import flow

    return flow.fan_in(x, route, dtype)


def flow_pull(x: Tensor, route: Route) -> Tensor:
    """`result[i] = x[route.sources[i]]`."""
    _check_routed(x, route, route.count)
    return _pull(x, route)


def flow_push(x: Tensor, route: Route) -> Tensor:
    """`result[route.sources[i]] += x[i]`, from zeros, in a fixed order on the Triton path."""
    _check_routed(x, route, len(route.sources))
    return linear(x, lambda x: fan_in(x, route, x.dtype), lambda gradient: fan_out(gradient, route))


def repeat(
    x: Tensor, layout: Layout, repeats: Sequence[int], keep: Layout | None = None
) -> tuple[Tensor, Layout]:
    """`Tensor.repeat` of the dense tensor, limited to the blocks of `keep` if that is given."""
    repeats = tuple(repeats)
    if len(repeats) != 3 or min(repeats) < 0:
        raise ValueError(f"repeats={repeats}: give three counts, none negative")
    return _rearranged(x, layout, ("repeat", repeats), lambda slots: slots.repeat(repeats), keep)


def repeat_interleave(
    x: Tensor, layout: Layout, repeats: int, keep: Layout | None = None
) -> tuple[Tensor, Layout]:
    """Each batch `repeats` times in a row, limited to the blocks of `keep` if that is given."""
    if repeats < 0:
        raise ValueError(f"repeats={repeats}: the count cannot be negative")
    key = ("repeat_interleave", repeats)
    return _rearranged(x, layout, key, lambda slots: slots.repeat_interleave(repeats, dim=0), keep)


def split(x: Tensor, layout: Layout, partitions: int, dim: int = 2) -> tuple[Tensor, Layout]:
    """Cut each matrix into `partitions` along `dim`; the parts become consecutive batches."""
    axis = _matrix_axis(dim)

    def cut(slots: Tensor) -> Tensor:
        part = _share(slots.shape[axis], partitions, f"blocks along dim {dim}")
        return slots.unflatten(axis, (partitions, part)).movedim(axis, 1).flatten(0, 1)

    return _rearranged(x, layout, ("split", partitions, axis), cut)


def merge(x: Tensor, layout: Layout, partitions: int, dim: int = 2) -> tuple[Tensor, Layout]:
    """Join every `partitions` consecutive batches along `dim`. It undoes `split`."""
    axis = _matrix_axis(dim)

    def join(slots: Tensor) -> Tensor:
        batches = _share(len(slots), partitions, "batches")
        return slots.unflatten(0, (batches, partitions)).movedim(1, axis).flatten(axis, axis + 1)

    return _rearranged(x, layout, ("merge", partitions, axis), join)


def transpose(x: Tensor, layout: Layout) -> tuple[Tensor, Layout]:
    """Transpose each matrix."""
    check_blocks("x", x, layout)
    route, result = layout.derived("transpose", lambda: _plan(layout, layout.slots.mT, None))
    return linear(x, lambda x: fan_out(x.mT, route), lambda g: fan_in(g.mT, route, g.dtype)), result


def _pull(x: Tensor, route: Route) -> Tensor:
    return linear(x, lambda x: fan_out(x, route), lambda gradient: fan_in(gradient, route, gradient.dtype))


def _rearranged(
    x: Tensor, layout: Layout, key: Hashable, move: Callable[[Tensor], Tensor], keep: Layout | None = None
) -> tuple[Tensor, Layout]:
    check_blocks("x", x, layout)
    route, result = layout.derived((key, keep), lambda: _plan(layout, move(layout.slots), keep))
    return _pull(x, route), result


def _plan(layout: Layout, slots: Tensor, keep: Layout | None) -> tuple[Route, Layout]:
    mask = slots >= 0
    if keep is not None:
        check_partner("keep", keep, layout, tuple(mask.shape))
        mask &= keep.mask
    result = Layout(mask, layout.block)
    return Route.trusting(slots[result.coordinates.unbind(1)], layout.count), result


def _check_routed(x: Tensor, route: Route, count: int) -> None:
    if x.dim() != 3 or len(x) != count or x.shape[1] != x.shape[2] or x.shape[1].bit_count() != 1:
        raise ValueError(
            f"x has the shape {tuple(x.shape)}, but the route needs {count} square blocks "
            "whose side is a power of two"
        )
    if x.device != route.sources.device:
        raise ValueError(f"x is on {x.device}, but its route is on {route.sources.device}")


def _matrix_axis(dim: int) -> int:
    if dim not in (1, 2, -2, -1):
        raise ValueError(f"dim={dim}: give 1 or -2 for rows, 2 or -1 for columns")
    return dim % 3


def _share(size: int, partitions: int, what: str) -> int:
    if partitions < 1 or size % partitions:
        raise ValueError(f"partitions={partitions} does not divide the {size} {what}")
    return size // partitions
