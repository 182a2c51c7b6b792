"""Calls into three real extensions. Each yields a name and a function that returns the tensors to compare."""

import functools
import importlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

Call = tuple[str, Callable[[], list[Tensor]]]
_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def _normal(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """By numpy's legacy generator, which draws the same numbers on any machine."""
    return torch.from_numpy(np.random.randn(*shape)).float().to("cuda", dtype)


def _with_gradients(result: Tensor, *inputs: Tensor) -> list[Tensor]:
    kept = result.detach().clone()
    return [kept, *torch.autograd.grad(result, inputs, _normal(*result.shape, dtype=result.dtype))]


def inplace_abn() -> Iterator[Call]:
    function = importlib.import_module("inplace_abn.functions").inplace_abn

    def call(dtype: torch.dtype, activation: str, shape: tuple[int, ...]) -> list[Tensor]:
        x = _normal(*shape, dtype=dtype).requires_grad_()
        wide = torch.promote_types(dtype, torch.float32)
        weight, bias, mean, variance = (_normal(shape[1], dtype=wide) / 8 + 1 for _ in range(4))
        leaves = [x, weight.requires_grad_(), bias.requires_grad_()]
        result = function(
            x.clone(), weight, bias, mean, variance, activation=activation, activation_param=0.5
        )
        return [*_with_gradients(result, *leaves), mean, variance]

    dtypes = (torch.float32, torch.float16, torch.float64)
    for options in itertools.product(
        dtypes, ("leaky_relu", "elu", "identity"), ((4, 6, 9, 9), (3, 2, 40, 40))
    ):
        yield repr(options), functools.partial(call, *options)


def causal_conv1d() -> Iterator[Call]:
    package: Any = importlib.import_module("causal_conv1d")

    def whole(
        dtype: torch.dtype, weights: torch.dtype, width: int, length: int, channels_last: bool
    ) -> list[Tensor]:
        x = _normal(2, length, 72, dtype=dtype).mT if channels_last else _normal(2, 8, length, dtype=dtype)
        leaves = [x, _normal(x.shape[1], width, dtype=weights), _normal(x.shape[1], dtype=weights)]
        return _with_gradients(
            package.causal_conv1d_fn(*(each.requires_grad_() for each in leaves), activation="silu"), *leaves
        )

    def step(dtype: torch.dtype, weights: torch.dtype, width: int) -> list[Tensor]:
        state = _normal(2, 70, width + 1, dtype=dtype)
        return [
            package.causal_conv1d_update(
                _normal(2, 70, 3, dtype=dtype), state, _normal(70, width, dtype=weights)
            ),
            state,
        ]

    for dtype, width in itertools.product(_DTYPES, (2, 3, 4)):
        for weights in dict.fromkeys((torch.float32, dtype)):
            yield repr((dtype, weights, width)), functools.partial(step, dtype, weights, width)
            for rest in ((151, False), (1280, False), (151, True)):
                yield (
                    repr((dtype, weights, width, rest)),
                    functools.partial(whole, dtype, weights, width, *rest),
                )


def torch_scatter() -> Iterator[Call]:
    package: Any = importlib.import_module("torch_scatter")

    def scattered(dtype: torch.dtype, reduction: str) -> list[Tensor]:
        # Whole numbers, whose sum does not depend on the order of the atomics.
        source = (_normal(90, 7) * 3).round().to(dtype)
        return [
            package.scatter(
                source, torch.from_numpy(np.random.randint(30, size=90)).cuda(), dim=0, reduce=reduction
            )
        ]

    def segments(dtype: torch.dtype, reduction: str, width: int) -> list[Tensor]:
        bounds = torch.tensor([0, 3, 3, 50, 90], device="cuda")
        return [package.segment_csr((_normal(90, width) * 3).to(dtype), bounds, reduce=reduction)]

    for options in itertools.product(
        (torch.float32, torch.float16, torch.int64), ("sum", "mean", "min", "max")
    ):
        yield repr(options), functools.partial(scattered, *options)
        yield from (
            (repr((*options, width)), functools.partial(segments, *options, width)) for width in (1, 7)
        )


EXTENSIONS: dict[str, Callable[[], Iterator[Call]]] = {
    "inplace-abn==1.1.0": inplace_abn,
    "causal-conv1d==1.6.1": causal_conv1d,
    "torch-scatter==2.1.2": torch_scatter,
}
