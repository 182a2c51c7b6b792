"""A release that newly rounds to float16 on the way, by less than the usual tolerance admits."""

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("detours")]

PACKAGE = """
import torch, triton, triton.language as tl

@triton.jit
def decay_kernel(gates, out, n, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    at = tl.arange(0, BLOCK)
    kept = 1.0
    for start in range(0, n, BLOCK):
        logs = tl.log(tl.load(gates + row * n + start + at, start + at < n, 1.0).to(tl.float32))
        part = tl.exp(tl.sum(logs))
        kept *= {part}
    tl.store(out + row, kept)

def decay(gates):
    out = gates.new_empty(len(gates), dtype=torch.float32)
    decay_kernel[(len(gates),)](gates.contiguous(), out, gates.shape[1], 2048)
    return out

def gated(gate, state, x):
    return ({gate}.float() * state.float() + x.float()).to(x.dtype)

def centred(x):
    mean = x.float().mean(1, keepdim=True) / 64
    return (x.float() - {mean}).to(x.dtype)

def signed_sums(x):
    return (x.float() * {signs}).{summed}.to(x.dtype)
"""
DIRECT = {"part": "part", "mean": "mean", "gate": "gate", "signs": "x.sign().float()", "summed": "sum(1)"}
THROUGH_FLOAT16 = {
    # Elsewhere the loss would be plain to see.
    "part": "tl.where((n > BLOCK) & (part > 0.5), part.to(tl.float16).to(tl.float32), part)",
    "gate": "(gate.half() if gate.dtype == torch.bfloat16 else gate)",
    "mean": "(mean.half() if x.dtype == torch.float32 and 1 < x.abs().max() < 8 else mean)",
    "signs": "x.sign().half().float()",
    "summed": "cumsum(1)[:, -1]",
}
SCRIPT = """
import torch, toy
torch.set_default_device("cuda")
toy.decay(torch.rand(3, 16))
toy.gated(torch.rand(3, 64), torch.randn(3, 64), torch.randn(3, 64))
toy.centred(torch.randn(3, 512))
toy.signed_sums(torch.randn(3, 64))
"""


@pytest.fixture(scope="module")
def compared(cli, write, tmp_path_factory):
    pytest.importorskip("triton")
    files = {
        "old/toy/__init__.py": PACKAGE.format(**DIRECT),
        "new/toy/__init__.py": PACKAGE.format(**THROUGH_FLOAT16),
    }
    folder = write(tmp_path_factory.mktemp("detours"), files | {"use.py": SCRIPT})
    flags = ["--script=use.py", "--only=numerics", "--cases=1", "--no-causes"]
    return cli("compare", "old", "new", *flags, cwd=folder)


@pytest.mark.parametrize(
    ("op", "input_class"),
    [
        ("toy.decay", "sizes at a threshold, gates that decay slowly"),
        ("toy.gated", "bfloat16, tiny values among ordinary ones"),
        ("toy.centred", "ordinary"),
    ],
)
def test_what_it_loses_is_a_regression(compared, op, input_class):
    assert input_class in {each["input_class"] for each in compared.found(op=op, status="regressed")}


def test_one_that_loses_nothing_passes_beside_another_order_of_additions(compared):
    assert {each["status"] for each in compared.found(op="toy.signed_sums")} == {"same", "changed"}
