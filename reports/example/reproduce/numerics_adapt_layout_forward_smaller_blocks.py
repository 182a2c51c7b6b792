# blksprs 1.10.2
# adapt_layout, forward, smaller blocks: `output.0` has shape [1, 16, 16], not [4, 16, 16] in both
from typing import Any
import blksprs
import importlib
import inspect
import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def test():
    actual = run(call)['output.0']
    expected = run(oracle, 'cpu', torch.float64)['output.0']
    assert actual.shape == expected.shape, (actual.shape, expected.shape)


def run(function, device=DEVICE, wide=None, fill=None):
    inputs = {
        'x': padded(normal([1, 32, 32], seed=501786808).to(torch.float32).to(device, wide), fill).requires_grad_(),
        'layout': torch.tensor([[[True]]], dtype=torch.bool).to(device),
    }
    args = {'x': inputs['x'], 'layout': inputs['layout'], 'block': 32, 'block_to': 16}
    before = {name: each.detach().clone() for name, each in inputs.items() if name not in []}
    result = made(function(**args))
    found = dict(leaves(result if isinstance(result, dict) else {'output': result}))
    found['overwritten'] = any(not torch.equal(inputs[name], value) for name, value in before.items())
    return {name: plain(value) for name, value in found.items()}


def unpack(x, layout, block, fill=0.0):
    """The dense tensor that has the blocks `x` where `layout` is set, and `fill` elsewhere."""
    batches, rows, columns = layout.shape
    tiles = x.new_full((batches, rows, columns, block, block), fill)
    tiles[layout.bool()] = x
    return tiles.transpose(2, 3).reshape(batches, rows * block, columns * block)


def covered(x, layout, block, block_to):
    """The dense tensor, with zeros added up to a multiple of the new block size."""
    dense = unpack(x, layout, block)
    return torch.nn.functional.pad(dense, (0, -dense.shape[2] % block_to, 0, -dense.shape[1] % block_to))


def occupied(x, block):
    batches, height, width = x.shape
    return (x != 0).reshape(batches, height // block, block, width // block, block).any(dim=4).any(dim=2)


def pack(x, layout, block):
    """The blocks of the dense tensor `x` where `layout` is set."""
    batches, rows, columns = layout.shape
    return x.reshape(batches, rows, block, columns, block).transpose(2, 3)[layout.bool()]


def oracle(x, layout, block, block_to, target=None):
    dense = covered(x, layout, block, block_to)
    result = occupied(dense, block_to) if target is None else target
    return (pack(dense, result, block_to), result)


class Unsupported(Exception):
    """Raised by a binding when this release lacks the op, or cannot express these arguments."""


_ABSENT = set()


def lookup(*paths):
    """The first of these dotted paths that the release has; `Unsupported` if it has none."""
    for path in paths:
        parts = path.split('.')
        package: Any = None
        for split in range(1, len(parts) + 1):
            module = '.'.join(parts[:split])
            if package and (package, module) in _ABSENT:
                break
            try:
                package = importlib.import_module(module)
            except ModuleNotFoundError as error:
                if error.name != module:
                    raise
                _ABSENT.add((package, module))
                break
            found = package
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


def takes(function, parameter):
    return parameter in inspect.signature(function).parameters


def call(x, layout, block, block_to, target=None):
    function = public('adapt_layout', 'ops.conversion')
    if takes(function, 'sparsity_layout_to'):
        return lambda: function(x, layout, block, block_to, target)
    if target is not None:
        return lambda: (function(x, layout, block, block_to, {'sparsity_layout_to': target}), target)
    build = public('build_sparsity_layout_adaption', 'layouting.sparsity_layout')
    result = build(x.detach().contiguous(), layout, block, block_to)
    return lambda: (function(x, layout, block, block_to), result)


def normal(shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def padded(t, fill):
    """The same strides, with `fill` all around, so that a stray read finds it and a stray write spoils it."""
    if fill is None:
        return t
    size = t.untyped_storage().nbytes() // t.element_size()
    margin = max(t.numel(), 1024) // 128 * 128 + 128
    whole = t.new_full((size + 2 * margin,), fill)
    whole[margin:-margin] = t.as_strided([size], [1], 0)
    return whole.as_strided(t.shape, t.stride(), margin + t.storage_offset())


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
    if isinstance(value, torch.Tensor) and value.is_complex():
        value = torch.view_as_real(value.resolve_conj())
    return torch.as_tensor(value, dtype=torch.float64).detach().cpu()


if __name__ == "__main__":
    test()
    print("passed")
