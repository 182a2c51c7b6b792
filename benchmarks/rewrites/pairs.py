"""Each rewrite: an op as it was, and another right way to write it."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from hypothesis import strategies as st
from torch import Tensor
from torch.nn import functional

from harness import Args, Floats
from harness.strategies import alike, shapes, sizes

Function = Callable[..., Tensor]
ROWS = alike(["x"], shapes(rank=2))
TWO = alike(["x", "y"], shapes(rank=2))
PRODUCT = st.builds(
    lambda m, k, n: {"x": Floats((m, k)), "y": Floats((k, n))}, st.integers(1, 6), sizes(260), sizes(20)
)
ATTENTION = st.builds(
    lambda m, n, d: {"q": Floats((m, d)), "k": Floats((n, d)), "v": Floats((n, d))},
    st.integers(1, 6),
    sizes(70),
    st.sampled_from([4, 16]),
)


@dataclass(frozen=True)
class Rewrite:
    old: Function
    """It is the oracle too, and so works in any dtype."""
    new: Function
    cases: st.SearchStrategy[Args] = ROWS


def in_float32(function: Function) -> Function:
    """As most kernels do: load, compute in float32 or better, and round once."""

    @functools.wraps(function)
    def widened(**args: Any) -> Tensor:
        dtype = next(iter(args.values())).dtype
        wide = torch.promote_types(dtype, torch.float32)
        return function(**{name: tensor.to(wide) for name, tensor in args.items()}).to(dtype)

    return widened


def softmax(x: Tensor) -> Tensor:
    return x.softmax(-1)


def exp_over_sum(x: Tensor) -> Tensor:
    e = (x - x.amax(-1, keepdim=True).detach()).exp()
    return e / e.sum(-1, keepdim=True)


def through_the_maximum(x: Tensor) -> Tensor:
    e = (x - x.amax(-1, keepdim=True)).exp()
    return e / e.sum(-1, keepdim=True)


def exp_times_reciprocal(x: Tensor) -> Tensor:
    e = torch.exp2((x - x.amax(-1, keepdim=True).detach()) * math.log2(math.e))
    return e * e.sum(-1, keepdim=True).reciprocal()


def online_softmax(x: Tensor) -> Tensor:
    top = torch.full_like(x[:, :1], -math.inf)
    total = torch.zeros_like(top)
    for tile in x.split(128, -1):
        higher = torch.maximum(top, tile.amax(-1, keepdim=True).detach())
        total = total * (top - higher).exp() + (tile - higher).exp().sum(-1, keepdim=True)
        top = higher
    return (x - top).exp() / total


def two_pass_layer_norm(x: Tensor) -> Tensor:
    centred = x - x.mean(-1, keepdim=True)
    return centred * (centred.square().mean(-1, keepdim=True) + 1e-5).rsqrt()


def welford_layer_norm(x: Tensor) -> Tensor:
    count = 0
    mean = torch.zeros_like(x[:, :1])
    squares = torch.zeros_like(mean)
    for tile in x.split(128, -1):
        size = tile.shape[-1]
        tile_mean = tile.mean(-1, keepdim=True)
        step = tile_mean - mean
        squares = squares + (tile - tile_mean).square().sum(-1, keepdim=True)
        if count:
            squares = squares + step.square() * (count * size / (count + size))
        mean = mean + step * (size / (count + size))
        count += size
    return (x - mean) / (squares / count + 1e-5).sqrt()


def split_k(x: Tensor, y: Tensor) -> Tensor:
    return torch.stack([a @ b for a, b in zip(x.split(32, 1), y.split(32, 0), strict=True)]).sum(0)


def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return (q @ k.T / math.sqrt(q.shape[1])).softmax(-1) @ v


def attention_normalised_last(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    scores = (q * q.shape[1] ** -0.5) @ k.T
    e = (scores - scores.amax(-1, keepdim=True).detach()).exp()
    return (e @ v) / e.sum(-1, keepdim=True)


def log_softmax(x: Tensor) -> Tensor:
    shifted = x - x.amax(-1, keepdim=True).detach()
    return shifted - shifted.exp().sum(-1, keepdim=True).log()


def first_class_loss(x: Tensor) -> Tensor:
    return -x.log_softmax(-1)[:, 0]


class _SavedLogSumExp(torch.autograd.Function):
    """Fused cross entropies keep one number for each row, and make the probabilities from it again."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        log_sum = x.logsumexp(-1, keepdim=True)
        ctx.save_for_backward(x, log_sum)
        return log_sum[:, 0] - x[:, 0]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        x, log_sum = ctx.saved_tensors
        gradient = (x - log_sum).exp()
        gradient[:, 0] -= 1
        return gradient * upstream[:, None]


def tanh_gelu(x: Tensor) -> Tensor:
    return x * torch.sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))


def wide(old: Function, new: Function, cases: st.SearchStrategy[Args] = ROWS) -> Rewrite:
    return Rewrite(in_float32(old), in_float32(new), cases)


REWRITES = {
    "sum in reverse": Rewrite(lambda x: x.sum(-1), lambda x: x.flip(-1).sum(-1)),
    "sum one by one": wide(lambda x: x.sum(-1), lambda x: x.cumsum(-1)[:, -1]),
    "sum by tiles": wide(
        lambda x: x.sum(-1), lambda x: torch.stack([t.sum(-1) for t in x.split(64, -1)]).sum(0)
    ),
    "mean by a reciprocal": wide(lambda x: x.mean(-1), lambda x: x.sum(-1) * (1 / x.shape[-1])),
    "a reciprocal for a constant": Rewrite(lambda x: x / 3, lambda x: x * (1 / 3)),
    "a reciprocal for a division": wide(
        lambda x, y: x / (1 + y.abs()), lambda x, y: x * (1 + y.abs()).reciprocal(), TWO
    ),
    "softmax as exp over sum": wide(softmax, exp_over_sum),
    "softmax by torch": wide(through_the_maximum, softmax),
    "softmax by exp2 and a reciprocal": wide(softmax, exp_times_reciprocal),
    "online softmax": wide(softmax, online_softmax),
    "cross entropy from a saved log-sum-exp": wide(first_class_loss, lambda x: _SavedLogSumExp.apply(x)),
    "log_softmax by hand": wide(lambda x: x.log_softmax(-1), log_softmax),
    "layer norm by torch": wide(two_pass_layer_norm, lambda x: functional.layer_norm(x, x.shape[-1:])),
    "layer norm by Welford": wide(two_pass_layer_norm, welford_layer_norm),
    "rms norm by rsqrt": wide(
        lambda x: x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt(),
        lambda x: x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt(),
    ),
    "split-K": wide(lambda x, y: x @ y, split_k, PRODUCT),
    "split-K with rounded parts": Rewrite(lambda x, y: x @ y, split_k, PRODUCT),
    "attention normalised last": wide(attention, attention_normalised_last, ATTENTION),
    "swiglu by hand": wide(lambda x, y: functional.silu(x) * y, lambda x, y: x * x.sigmoid() * y, TWO),
    "gelu by a sigmoid": wide(lambda x: functional.gelu(x, approximate="tanh"), tanh_gelu),
    "lerp by hand": Rewrite(lambda x, y: x.lerp(y, 0.3), lambda x, y: 0.7 * x + 0.3 * y, TWO),
}
