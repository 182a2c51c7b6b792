"""Beside a card, real or emulated, what a call does on the host is checked as closely as the rest."""

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("host tensors")]

PACKAGE = """
import torch

def written(x, out):
    out.copy_(x * {factor})
    return x * 3

def seeded(x, generator):
    return x * {factor} + 0 * torch.rand(x.shape, generator=generator)

def flattened(x):
    return x{dense}.as_strided([x.numel()], [1]) * 2

class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient{dense}.as_strided([gradient.numel()], [1]).view(gradient.shape) * 2

def padded(x):
    result = torch.{first}(len(x) + 1, *x.shape[1:])
    result[1:] = x
    return result

def staged(x):
    buffer = torch.empty(x.shape, dtype=x.dtype, pin_memory=True).copy_(x)
    return buffer.cuda() * ({factor} if buffer.is_pinned() else 1)

class Scale(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = torch.nn.Parameter(self.start(width))

    def forward(self, x):
        return x * self.weight

class Dropped(Scale):
    start = torch.{first}

class Mended(Scale):
    start = torch.{second}
"""
SCRIPT = """
import torch, toy
toy.written(torch.randn(4, 8).cuda(), torch.zeros(4, 8))
toy.seeded(torch.randn(4, 8), torch.Generator().manual_seed(1))
toy.flattened(torch.randn(4, 8))
toy.Doubled.apply(torch.randn(4, 8, requires_grad=True)).backward(torch.randn(4, 8))
toy.padded(torch.randn(4, 8))
toy.staged(torch.randn(4, 8))
for kind in (toy.Dropped, toy.Mended):
    layer = kind(8).cuda()
    layer.load_state_dict({"weight": torch.randn(8)})
    with torch.no_grad():
        layer(torch.randn(4, 8).cuda())
"""


@pytest.fixture(scope="module")
def compared(cli, write, tmp_path_factory):
    files = {
        "old/toy/__init__.py": PACKAGE.format(factor=2, dense=".contiguous()", first="zeros", second="empty"),
        "new/toy/__init__.py": PACKAGE.format(factor=4, dense="", first="empty", second="zeros"),
        "use.py": SCRIPT,
    }
    flags = ["--script", "use.py", "--cases", 1, "--only", "numerics", "--no-causes"]
    return cli("gate", "old", "new", *flags, cwd=write(tmp_path_factory.mktemp("host"), files))


@pytest.mark.parametrize(
    ("op", "input_class"),
    [
        ("written", "ordinary"),
        ("seeded", "ordinary"),
        ("flattened", "input sliced"),
        ("Doubled", "gradient sliced"),
        ("padded", "ordinary"),
        ("staged", "ordinary"),
        ("Dropped", "ordinary"),
    ],
)
def test_the_fault_is_found(compared, op, input_class):
    assert input_class in compared.classes(op=f"toy.{op}", status="regressed"), compared.out


def test_a_parameter_that_is_now_initialised_is_no_regression(compared):
    assert compared.found(op="toy.Mended", status="same")
    assert compared.found(op="toy.Mended", status="regressed") == []


@pytest.mark.parametrize("op", ["written", "seeded"])
def test_it_has_a_reproducer(compared, op):
    assert compared.found(id=f"numerics.toy.{op}.forward.ordinary")[0]["reproducer"]
