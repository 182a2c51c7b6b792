"""Faults that a friendly script's equal sizes and random gates hide, and the rewrites that look like them."""

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("hidden faults")]

PACKAGE = """
import torch, triton, triton.language as tl

@triton.jit
def diagonal_kernel(x, out, n, stride, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at * (stride + 1), at < n, 0.0), at < n)

def diagonal(x):
    x, n = x.contiguous(), x.shape[{side}]
    out = x.new_empty(n)
    diagonal_kernel[(1,)](x, out, n, x.shape[1], triton.next_power_of_2(n))
    return out

def trace(x):
    return {trace}

def row_means(x):
    return x.sum(1) / x.shape[{columns}]

def product(a, b):
    return (a @ b) * {inner} ** -0.5

class Projection(torch.nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(outputs, inputs))
        self.scale = {fan} ** -0.5

    def forward(self, x):
        return x @ self.weight.t() * self.scale

def heads(x):
    return torch.cat([x[:, :{most_heads}], x[:, {most_heads}:] * {rest}], 1)

def carried(gates):
    return {decay}

def small(x):
    return {through} * 2

def scaled(x, table):
    return x * {scale}, table

def shifted(x, table):
    return x + {shift}, table

def doubled(x):
    return (2 * x){layout}
"""
OLD = {
    "side": 0,
    "trace": "x.diagonal().sum()",
    "columns": 1,
    "inner": "a.shape[1]",
    "fan": "inputs",
    "most_heads": 1024,
    "rest": 1,
    "decay": "1 + gates.float().log().sum(1).exp()",
    "through": "x",
    "scale": "table",
    "shift": "table[:1]",
    "layout": ".contiguous()",
}
NEW = OLD | {
    "side": 1,
    "trace": "(x * torch.eye(len(x), dtype=x.dtype, device=x.device)).sum()",
    "columns": 0,
    "inner": "b.shape[1]",
    "fan": "outputs",
    "rest": 0,
    "decay": "1 + gates[:, :1024].float().log().sum(1).exp()",
    "through": "(x * (x.abs() > 2**-25) if x.dtype == torch.bfloat16 else x)",
    "scale": "table[:1]",
    "shift": "table",
    "layout": "",
}
SCRIPT = """
import torch, toy
torch.set_default_device("cuda")
square = torch.randn(8, 8)
toy.diagonal(square)
toy.trace(square)
toy.row_means(square)
toy.product(square, torch.randn(8, 8))
toy.Projection(8, 8)(torch.randn(3, 8))
toy.heads(torch.randn(8, 8, 8))
toy.carried(torch.rand(3, 16))
toy.small(torch.randn(3, 16))
toy.scaled(torch.randn(3, 16), torch.randn(1, 16))
toy.shifted(torch.randn(3, 16), torch.randn(1, 16))
toy.doubled(torch.randn(3, 16))
"""
FOUND_IN = {
    "toy.row_means": "equal sizes pulled apart",
    "toy.product": "equal sizes pulled apart",
    "toy.Projection": "equal sizes pulled apart",
    "toy.heads": "sizes at a threshold",
    "toy.carried": "sizes at a threshold, gates that decay slowly",
    "toy.small": "bfloat16, any smaller scale",
    "toy.scaled": "a broadcast tensor in full",
}


@pytest.fixture(scope="module")
def compared(cli, write, tmp_path_factory):
    pytest.importorskip("triton")
    files = {"old/toy/__init__.py": PACKAGE.format(**OLD), "new/toy/__init__.py": PACKAGE.format(**NEW)}
    folder = write(tmp_path_factory.mktemp("hidden"), files | {"use.py": SCRIPT})
    flags = ["--script=use.py", "--only=numerics", "--cases=1", "--device=cpu", "--no-causes", "--full"]
    return cli("compare", "old", "new", *flags, cwd=folder)


@pytest.mark.parametrize("op", FOUND_IN)
def test_the_fault_is_found(compared, op):
    found_in = {each["input_class"] for each in compared.found(op=op, status="regressed")}
    assert FOUND_IN[op] in found_in
    assert found_in.isdisjoint({"ordinary", "other sizes", "other values"})


def test_sizes_that_a_kernel_needs_equal_stay_so(compared):
    assert {each["status"] for each in compared.found(op="toy.diagonal")} == {"same"}


def test_an_op_that_now_raises_unless_it_is_square_gets_a_warning(compared):
    assert compared.found(op="toy.trace", status="regressed") == []
    assert any(
        each["warning"] for each in compared.found(input_class="equal sizes pulled apart", op="toy.trace")
    )


def test_an_op_that_begins_to_read_all_of_a_broadcast_tensor_passes(compared):
    assert {each["status"] for each in compared.found(op="toy.shifted")} == {"same"}


def test_a_result_that_is_no_longer_contiguous_gets_a_warning(compared):
    assert compared.found(op="toy.doubled", status="regressed") == []
    warned = [each for each in compared.found(op="toy.doubled") if each["warning"]]
    assert {each["summary"] for each in warned} == {"`output` is no longer contiguous"}
