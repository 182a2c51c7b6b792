# blksprs 1.10.2
# repeat, backward, gradient sliced: reads out of bounds, and its result depends on that (before:
# clean)
import importlib
import inspect
import sys
import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def test():
    first, second = run(call, fill=1000), run(call, fill=-7)
    torch.testing.assert_close(first['gradient of x'], second['gradient of x'], msg="it depends on memory outside its inputs")


def run(function, wide=None, fill=torch.nan):
    t = {}
    t['x'] = padded(normal([1, 16, 16], seed=402037200).to(torch.float32).to(DEVICE, wide), fill).requires_grad_()
    t['layout'] = torch.tensor([[[True]]], dtype=torch.bool).to(DEVICE)
    args = {'x': t['x'], 'layout': t['layout'], 'block': 16, 'repeats': (2, 1, 1)}
    t['upstream output.0'] = padded(sliced(normal([2, 16, 16], seed=1304285851).to(torch.float32).to(DEVICE, wide), fill), fill)
    before = {name: tensor.detach().clone() for name, tensor in t.items()}
    result = made(function(**args))
    found = dict(leaves(result if isinstance(result, dict) else {'output': result}))
    gradients = torch.autograd.grad([found['output.0']], [t[name] for name in ['x']], [t['upstream output.0']], materialize_grads=True)
    found |= dict(zip(['gradient of x'], gradients))
    found['overwritten'] = any(not torch.equal(t[name], value) for name, value in before.items())
    return {name: plain(value) for name, value in found.items()}


def pack(x, layout, block):
    """The blocks of the dense tensor `x` where `layout` is set."""
    batches, rows, columns = layout.shape
    return x.reshape(batches, rows, block, columns, block).transpose(2, 3)[layout.bool()]


def unpack(x, layout, block, fill=0.0):
    """The dense tensor that has the blocks `x` where `layout` is set, and `fill` elsewhere."""
    batches, rows, columns = layout.shape
    tiles = x.new_full((batches, rows, columns, block, block), fill)
    tiles[layout.bool()] = x
    return tiles.transpose(2, 3).reshape(batches, rows * block, columns * block)


def oracle(x, layout, block, repeats, keep=None, caching=''):
    """`caching` is for the binding: "off" forbids a layout cache; "reused" asks for its second use."""
    result = layout.repeat(*repeats)
    if keep is not None:
        result = result & keep
    return (pack(unpack(x, layout, block).repeat(*repeats), result, block), result)


def takes(function, parameter):
    return parameter in inspect.signature(function).parameters


class Unsupported(Exception):
    """Raised by a binding when this release lacks the op, or cannot express these arguments."""


def option(function, parameter, value):
    """An optional argument, left out when it is None."""
    if value is None:
        return {}
    if not takes(function, parameter):
        raise Unsupported(f'its {function.__name__} has no {parameter}')
    return {parameter: value}


def cache(function):
    """The release's own layout cache, if it has one: the first call fills it and timed calls reuse it."""
    return {name: {} for name in ('lut', 'layout_cache') if takes(function, name)}


def repeating(function, arguments, keep, caching):
    options = option(function, 'sparsity_layout_output', keep)
    cached = {} if caching == 'off' else cache(function)
    if caching == 'reused':
        function(*arguments, **options, **cached)

    def call():
        try:
            return function(*arguments, **options, **cached)
        except UnboundLocalError:
            if caching == 'reused' or not cached:
                raise
            cached.clear()
            return function(*arguments, **options)
    return call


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


def public(name, *modules):
    """An op under the path that users import, or else in one of the `modules` that have defined it."""
    homes = ['ops', 'ops.misc', 'misc', 'layouting', 'layout', *modules]
    try:
        return lookup(f'blksprs.{name}', *(f'blksprs.{home}.{name}' for home in homes))
    except Unsupported:
        raise Unsupported(f'it has no {name}') from None


def call(x, layout, block, repeats, keep=None, caching=''):
    return repeating(public('repeat', 'ops.repeat'), (x, layout, tuple(repeats), block), keep, caching)


def normal(shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def padded(t, fill):
    """The same strides, with `fill` all around, so that a stray read finds it and a stray write spoils it."""
    size, margin = (t.untyped_storage().nbytes() // t.element_size(), max(t.numel(), 1024) // 128 * 128 + 128)
    whole = t.new_full((size + 2 * margin,), fill if t.is_floating_point() else 0)
    whole[margin:-margin] = t.as_strided([size], [1], 0)
    return whole.as_strided(t.shape, t.stride(), margin + t.storage_offset())


def sliced(t, fill=0):
    """Every second element of wider rows."""
    return t.new_full((*t.shape[:-1], 2 * t.shape[-1] + 1), fill)[..., :-1:2].copy_(t)


def made(result):
    return result() if callable(result) else result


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
