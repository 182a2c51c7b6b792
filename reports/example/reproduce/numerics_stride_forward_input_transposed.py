# blksprs 1.10.2
# stride, forward, input transposed: gives 2, expected 1 (before: correct)
from typing import Any
import blksprs
import importlib
import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def test():
    actual = run(call)['output.0']
    expected = run(oracle, 'cpu', torch.float64)['output.0']
    assert actual.shape == expected.shape, (actual.shape, expected.shape)
    expected = expected.to(torch.int64).double()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def run(function, device=DEVICE, wide=None, fill=None):
    inputs = {
        'x': padded(transposed(normal([2, 2], seed=4247475999).to(torch.float32).to(device, wide), fill or 0), fill),
    }
    args = {'x': inputs['x']}
    before = {name: each.detach().clone() for name, each in inputs.items() if name not in []}
    result = made(function(**args))
    result = addressing(result, **args)
    found = dict(leaves(result if isinstance(result, dict) else {'output': result}))
    found['overwritten'] = any(not torch.equal(inputs[name], value) for name, value in before.items())
    return {name: plain(value) for name, value in found.items()}


def oracle(x):
    return x.stride()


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


def call(x):
    function = lookup('blksprs.utils.tools.stride')
    return lambda: function(x)


def normal(shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def transposed(t, fill=0):
    return t.mT.contiguous().mT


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
    if isinstance(value, torch.Tensor) and value.is_complex():
        value = torch.view_as_real(value.resolve_conj())
    return torch.as_tensor(value, dtype=torch.float64).detach().cpu()


if __name__ == "__main__":
    test()
    print("passed")
