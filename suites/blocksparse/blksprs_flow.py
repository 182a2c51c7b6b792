"""How blksprs spells the ops that move blocks. Signatures decide, never version numbers."""

import inspect
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from harness import Binding, Unsupported, lookup

Call = Callable[[], Any]

binding = Binding("blksprs", default=True)


def public(name: str, *modules: str) -> Any:
    """An op under the path that users import, or else in one of the `modules` that have defined it."""
    homes = ["ops", "ops.misc", "misc", "layouting", "layout", *modules]
    try:
        return lookup(f"blksprs.{name}", *(f"blksprs.{home}.{name}" for home in homes))
    except Unsupported:
        raise Unsupported(f"it has no {name}") from None


def takes(function: Callable[..., Any], parameter: str) -> bool:
    return parameter in inspect.signature(function).parameters


def cache(function: Callable[..., Any]) -> dict[str, Any]:
    """The release's own layout cache, if it has one: the first call fills it and timed calls reuse it."""
    return {name: {} for name in ("lut", "layout_cache") if takes(function, name)}


def option(function: Callable[..., Any], parameter: str, value: Any) -> dict[str, Any]:
    """An optional argument, left out when it is None."""
    if value is None:
        return {}
    if not takes(function, parameter):
        raise Unsupported(f"its {function.__name__} has no {parameter}")
    return {parameter: value}


@binding.op("to_sparse")
def to_sparse(x: Tensor, layout: Tensor, block: int) -> Call:
    function = public("to_sparse", "ops.conversion")
    options = cache(function)
    return lambda: function(x, layout, block, **options)


@binding.op("to_dense")
def to_dense(x: Tensor, layout: Tensor, block: int, fill: float | None = None) -> Call:
    function = public("to_dense", "ops.conversion")
    options = cache(function) | option(function, "fill_value", fill)
    return lambda: function(x, layout, block, **options)


def repeating(function: Any, arguments: Sequence[Any], keep: Tensor | None, caching: str) -> Call:
    options = option(function, "sparsity_layout_output", keep)
    cached = {} if caching == "off" else cache(function)
    if caching == "reused":
        function(*arguments, **options, **cached)

    def call() -> Any:
        try:
            return function(*arguments, **options, **cached)
        except UnboundLocalError:
            # Some releases fail so on a filled cache. The "reused" cases report it; timing goes on without.
            if caching == "reused" or not cached:
                raise
            cached.clear()
            return function(*arguments, **options)

    return call


@binding.op("repeat")
def repeat(
    x: Tensor,
    layout: Tensor,
    block: int,
    repeats: Sequence[int],
    keep: Tensor | None = None,
    caching: str = "",
) -> Call:
    return repeating(public("repeat", "ops.repeat"), (x, layout, tuple(repeats), block), keep, caching)


@binding.op("repeat_interleave")
def repeat_interleave(
    x: Tensor, layout: Tensor, block: int, repeats: int, keep: Tensor | None = None, caching: str = ""
) -> Call:
    function = public("repeat_interleave", "misc.repeat_interleave")
    return repeating(function, (x, layout, repeats, block), keep, caching)


@binding.op("split")
def split(x: Tensor, layout: Tensor, block: int, partitions: int, dim: int) -> Call:
    function = public("split")
    where, options = [dim] if takes(function, "dim") else [], cache(function)
    return lambda: function(x, layout, partitions, *where, block, **options)


@binding.op("merge")
def merge(x: Tensor, layout: Tensor, block: int, partitions: int, dim: int) -> Call:
    function = public("merge")
    where, options = [dim] if takes(function, "dim") else [], cache(function)
    return lambda: function(x, layout, partitions, *where, block, **options)


@binding.op("transpose")
def transpose(x: Tensor, layout: Tensor, block: int) -> Call:
    function = public("transpose", "ops.transpose")
    options = cache(function)
    return lambda: function(x, layout, block, **options)


def flow_call(function: Any, x: Tensor, layout: Tensor, table: Tensor, block: int, count: int) -> Call:
    arguments = [x, layout, layout.nonzero().contiguous(), table.flatten(), block, count]
    if takes(function, "ctx"):
        arguments = [SimpleNamespace(), *arguments, None]
    return lambda: function(*arguments)


@binding.op("flow_pull")
def flow_pull(x: Tensor, layout: Tensor, table: Tensor, block: int) -> Call:
    function = lookup(
        "blksprs.ops.flow.flow_pull_forward",
        "blksprs.ops.flow.flow_forward_pull",
        "blksprs.ops.flow.flow_forward",
        "blksprs.ops.repeat.forward_flow",
    )
    return flow_call(function, x, layout, table, block, int(layout.sum()))


@binding.op("flow_push")
def flow_push(x: Tensor, layout: Tensor, table: Tensor, block: int, count: int) -> Call:
    try:
        function = lookup("blksprs.ops.flow.flow_push_forward", "blksprs.ops.flow.flow_forward_push")
    except Unsupported:
        return push_inside_repeat(x, layout, table, block, count)
    return flow_call(function, x, layout, table, block, count)


def push_inside_repeat(x: Tensor, layout: Tensor, table: Tensor, block: int, count: int) -> Call:
    """Before the push had a function of its own, it was the body of `repeat`'s backward."""
    backward = lookup("blksprs.ops.repeat._BlocksparseRepeat.backward")
    context = SimpleNamespace(
        saved_tensors=(layout.new_ones(count, 1, 1), layout, layout.nonzero().contiguous(), table.flatten()),
        x_size=(count, block, block),
        x_stride=(block * block, block, 1),
        sparsity_block_size=block,
        triton_block_size=None,
    )
    return lambda: backward(context, x)[0]


@binding.op("stride")
def stride(x: Tensor) -> Call:
    function = lookup("blksprs.utils.tools.stride")
    return lambda: function(x)
