# blksprs 1.10.2
# stride, forward, input transposed: 2 instead of 1 (before: exact)
import importlib
import sys
import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def test():
    actual, truth = run(call), run(oracle, torch.float64)
    torch.testing.assert_close(actual['output.0'], truth['output.0'].to(torch.int64).double(), rtol=0, atol=0, equal_nan=True)


def run(function, wide=None, fill=torch.nan):
    t = {}
    t['x'] = padded(transposed(normal([2, 2], seed=4247475999).to(torch.float32).to(DEVICE, wide), fill), fill)
    args = {'x': t['x']}
    before = {name: tensor.detach().clone() for name, tensor in t.items()}
    result = made(function(**args))
    result = addressing(result, **args)
    found = dict(leaves(result if isinstance(result, dict) else {'output': result}))
    found['overwritten'] = any(not torch.equal(t[name], value) for name, value in before.items())
    return {name: plain(value) for name, value in found.items()}


def oracle(x):
    return x.stride()


class Unsupported(Exception):
    """Raised by a binding when this release lacks the op, or cannot express these arguments."""


def lookup(*paths):
    """The first of these dotted paths that the release has; `Unsupported` if it has none."""
    for path in paths:
        parts = path.split('.')
        for split in range(1, len(parts) + 1):
            module = '.'.join(parts[:split])
            try:
                found = importlib.import_module(module)
            except ModuleNotFoundError as error:
                if error.name != module:
                    raise
                break
            for name in parts[split:]:
                found = getattr(found, name, None)
            if callable(found):
                return found
    raise Unsupported(f'it has no {paths[0]}')


def call(x):
    function = lookup('blksprs.utils.tools.stride')
    return lambda: function(x)


def normal(shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def transposed(t, fill=0):
    return t.mT.contiguous().mT


def padded(t, fill):
    """The same strides, with `fill` all around, so that a stray read finds it and a stray write spoils it."""
    size, margin = (t.untyped_storage().nbytes() // t.element_size(), max(t.numel(), 1024) // 128 * 128 + 128)
    whole = t.new_full((size + 2 * margin,), fill if t.is_floating_point() else 0)
    whole[margin:-margin] = t.as_strided([size], [1], 0)
    return whole.as_strided(t.shape, t.stride(), margin + t.storage_offset())


def made(result):
    return result() if callable(result) else result


def addressing(result, x):
    """The stride of a dimension of size 1 is only ever multiplied by 0, so any value is right."""
    strides = [result] if isinstance(result, int) else result
    if len(strides) != x.dim():
        return tuple(strides)
    return tuple((step if size > 1 else 0 for size, step in zip(x.shape, strides, strict=True)))


def leaves(value, path=''):
    """Everything in nested containers, each with a path such as `steps.2.grad`."""
    if isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, f'{path}.{key}' if path else str(key))
    else:
        yield (path, value)


def plain(value):
    if value is None or isinstance(value, str):
        return value
    return torch.as_tensor(value, dtype=torch.float64).detach().cpu()


def interpret_triton():
    """Without a GPU: Triton's own interpreter, repaired where it departs from the compiler."""
    import ast
    import functools
    import os
    os.environ['TRITON_INTERPRET'] = '1'
    import triton.language as tl
    from triton.language.extra import libdevice
    from triton.runtime import autotuner, interpreter

    def launch(kernel, *args, grid, **kwargs):
        named = {**dict(zip(kernel.arg_names, args, strict=False)), **kwargs}
        return stock_launch(kernel, *args, grid=tuple(grid(named) if callable(grid) else grid), **kwargs)

    def patch_tensor(tensor, scope):
        stock_patch(tensor, scope)
        scope.set_attr(tensor, '__index__', lambda scalar: int(scalar.handle.data.item()))

    def elementwise(rewriter, node):
        operator = ast.BitAnd() if isinstance(node.op, ast.And) else ast.BitOr()
        return functools.reduce(lambda a, b: ast.BinOp(a, operator, b), map(rewriter.visit, node.values))

    def assignment(rewriter, node):
        return stock_assignment(rewriter, rewriter.generic_visit(node))
    stock_launch, interpreter.InterpretedFunction.run = (interpreter.InterpretedFunction.run, launch)
    stock_patch, interpreter._patch_lang_tensor = (interpreter._patch_lang_tensor, patch_tensor)
    stock_assignment, interpreter.ASTTransformer.visit_Assign = (interpreter.ASTTransformer.visit_Assign, assignment)
    interpreter.ASTTransformer.visit_BoolOp = elementwise
    autotuner.Autotuner.do_bench = staticmethod(lambda call, **_: call() or [0.0])
    libdevice.rsqrt = lambda x: tl.rsqrt(x)
    torch.cuda.device.__init__ = lambda self, _: vars(self).update(idx=-1)


def accept_cpu_tensors():
    original = importlib.import_module('blksprs.utils.validation').validate_device

    def validate_device(*tensors):
        try:
            original(*tensors)
        except ValueError as error:
            if 'must be on GPU' not in str(error):
                raise
    for name, module in list(sys.modules.items()):
        if name.partition('.')[0] == 'blksprs' and vars(module).get('validate_device') is original:
            vars(module)['validate_device'] = validate_device


if DEVICE == "cpu":
    interpret_triton()
__import__('blksprs')
if DEVICE == "cpu":
    accept_cpu_tensors()
if __name__ == "__main__":
    test()
    print("passed")
