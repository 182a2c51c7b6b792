"""Calls into three real extensions. Each yields a name and a function that returns the tensors to compare."""

import functools
import importlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

Call = tuple[str, Callable[[], list[Tensor]]]
_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def _normal(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Drawn on the host, since the two devices draw other numbers."""
    return torch.randn(shape).to("cuda", dtype)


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


def mamba_ssm() -> Iterator[Call]:
    extension: Any = importlib.import_module("selective_scan_cuda")

    def call(dtype: torch.dtype, length: int, varies: bool) -> list[Tensor]:
        u, delta, z, upstream = (_normal(2, 4, length, dtype=dtype) for _ in range(4))
        b, c = (_normal(2, 1, 8, length, dtype=dtype) if varies else _normal(4, 8) for _ in range(2))
        given = (u, delta, -_normal(4, 8).abs() - 0.5, b, c, _normal(4), z, _normal(4))
        out, states, gated = extension.fwd(*given, True)
        gradients = extension.bwd(*given, upstream, states, out, None, True, False)
        return [out, gated, *gradients]

    for options in itertools.product(_DTYPES, (100, 256, 2300), (True, False)):
        yield repr(options), functools.partial(call, *options)


EXTENSIONS: dict[str, Callable[[], Iterator[Call]]] = {
    "inplace-abn==1.1.0": inplace_abn,
    "causal-conv1d==1.6.1": causal_conv1d,
    "mamba-ssm==2.3.1": mamba_ssm,
}
