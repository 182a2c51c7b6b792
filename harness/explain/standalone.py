"""Pieces that are copied into a reproducer, and so use only torch and Triton."""

from collections.abc import Callable
from typing import Any

import torch


def interpret_triton() -> None:
    """Without a GPU: Triton's own interpreter, repaired where it departs from the compiler."""
    import ast
    import functools
    import os

    os.environ["TRITON_INTERPRET"] = "1"
    import triton.language as tl
    from triton.language.extra import libdevice
    from triton.runtime import autotuner, interpreter

    def launch(kernel: Any, *args: Any, grid: Any, **kwargs: Any) -> Any:
        named = {**dict(zip(kernel.arg_names, args, strict=False)), **kwargs}
        return stock_launch(kernel, *args, grid=tuple(grid(named) if callable(grid) else grid), **kwargs)

    def patch_tensor(tensor: Any, scope: Any) -> None:
        stock_patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda scalar: int(scalar.handle.data.item()))

    def elementwise(rewriter: Any, node: ast.BoolOp) -> ast.expr:
        operator = ast.BitAnd() if isinstance(node.op, ast.And) else ast.BitOr()
        return functools.reduce(lambda a, b: ast.BinOp(a, operator, b), map(rewriter.visit, node.values))

    def assignment(rewriter: Any, node: ast.Assign) -> Any:
        return stock_assignment(rewriter, rewriter.generic_visit(node))

    stock_launch, interpreter.InterpretedFunction.run = interpreter.InterpretedFunction.run, launch
    stock_patch, interpreter._patch_lang_tensor = interpreter._patch_lang_tensor, patch_tensor
    stock_assignment, interpreter.ASTTransformer.visit_Assign = (
        interpreter.ASTTransformer.visit_Assign,
        assignment,
    )
    interpreter.ASTTransformer.visit_BoolOp = elementwise
    autotuner.Autotuner.do_bench = staticmethod(lambda call, **_: call() or [0.0])
    libdevice.rsqrt = lambda x: tl.rsqrt(x)
    torch.cuda.device.__init__ = lambda self, _: vars(self).update(idx=-1)  # type: ignore[method-assign, assignment]


def normal(shape: list[int], seed: int) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def padded(t: torch.Tensor, fill: float) -> torch.Tensor:
    """The same strides, with `fill` all around, so that a stray read finds it and a stray write spoils it."""
    size, margin = t.untyped_storage().nbytes() // t.element_size(), max(t.numel(), 1024) // 128 * 128 + 128
    whole = t.new_full((size + 2 * margin,), fill if t.is_floating_point() else 0)
    whole[margin:-margin] = t.as_strided([size], [1], 0)
    return whole.as_strided(t.shape, t.stride(), margin + t.storage_offset())


def made(result: Callable[[], Any] | Any) -> Any:
    return result() if callable(result) else result


def plain(value: Any) -> Any:
    if value is None or isinstance(value, str):
        return value
    return torch.as_tensor(value, dtype=torch.float64).detach().cpu()
