"""Sizes that pick a way through the kernels which the suite's cases do not reach, against float64.

Without a GPU the checks run on the CPU device, in a process of their own.
"""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.nn import functional

from impl import norms
from impl.dispatch import forced, has_triton

pytestmark = pytest.mark.slow

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
# One for each plan, ragged and not. An odd number of rows leaves the last element without a 32-bit word.
WIDTHS = [513, 768, 1025, 2049, 5120, 6145, 10001, 12288, 12304, 16383, 20001]
TOLERANCES = {"float32": 2e-5, "float16": 3e-3}


def rows_for(width):
    """Enough for a team of the backward pass to take several, where the CPU can afford that."""
    if ON_GPU:
        return 2501
    return 17 if width < 1024 else 3


def random(*shape, dtype):
    return torch.randn(shape, device=DEVICE).to(getattr(torch, dtype))


def assert_right(function, reference, inputs, dtype):
    def results(call, tensors, upstream):
        leaves = [each.detach().requires_grad_() for each in tensors]
        y = call(*leaves)
        return y.detach(), *torch.autograd.grad(y, leaves, upstream.to(y.dtype))

    upstream = torch.randn_like(inputs[0])
    with forced("triton"):
        actual = results(function, inputs, upstream)
    expected = results(reference, [each.double() for each in inputs], upstream)
    for ours, truth in zip(actual, expected, strict=True):
        assert (ours - truth).abs().max() <= TOLERANCES[dtype] * truth.abs().max()


def check_layer_norm(width, dtype, start=0):
    x = random(rows_for(width) * width + start, dtype=dtype)[start:].view(-1, width)
    inputs = [x, random(width, dtype=dtype), random(width, dtype=dtype)]
    assert_right(norms.layer_norm, lambda x, w, b: functional.layer_norm(x, [width], w, b), inputs, dtype)


def check_unaligned_layer_norm(width, dtype):
    """A view that starts one element in is aligned to neither a vector nor a word."""
    check_layer_norm(width, dtype, start=1)


def check_fused_add_rms_norm(width, dtype):
    def reference(x, residual, weight):
        return functional.rms_norm(x + residual, [width], weight, 1e-6) + (x + residual)

    x, residual = (random(rows_for(width), width, dtype=dtype) for _ in range(2))
    inputs = [x, residual, random(width, dtype=dtype)]
    assert_right(lambda *given: torch.add(*norms.fused_add_rms_norm(*given)), reference, inputs, dtype)


def check_streamed_abn(side, dtype):
    from impl.norms.kernels import streamed

    channels = 512 if ON_GPU else 2
    ours = [torch.zeros(channels, device=DEVICE), torch.ones(channels, device=DEVICE)]
    theirs = [each.double() for each in ours]
    x = random(63, channels, side, side, dtype=dtype) + 3
    assert streamed.fit(x)
    weight, bias = random(channels, dtype="float32").sign() * 0.5, random(channels, dtype="float32") * 0.1

    # ELU has no kink, on whose other side a rounding could put a value.
    def function(x, weight, bias):
        return norms.inplace_abn(x.clone(), weight, bias, *ours, activation="elu")

    def reference(x, weight, bias):
        return functional.elu(functional.batch_norm(x, *theirs, weight.abs() + 1e-5, bias, training=True))

    assert_right(function, reference, [x, weight, bias], dtype)
    torch.testing.assert_close(ours, [each.float() for each in theirs])


CHECKS = {
    "layer_norm": [(check_layer_norm, width, "float16") for width in WIDTHS],
    "layer_norm in float32": [(check_layer_norm, width, "float32") for width in (1025, 12288, 16383)],
    "unaligned layer_norm": [(check_unaligned_layer_norm, width, "float16") for width in (768, 1025)],
    "fused_add_rms_norm": [(check_fused_add_rms_norm, width, "float16") for width in (769, 12288, 16383)],
    "inplace_abn": [
        (check_streamed_abn, 14, "float16"),
        (check_streamed_abn, 28, "float16"),
        (check_streamed_abn, 28, "float32"),
    ],
}


def run(name):
    torch.manual_seed(0)
    for check, size, dtype in CHECKS[name]:
        print(check.__name__, size, dtype)
        check(size, dtype)


@pytest.mark.skipif(not has_triton(), reason="needs Triton")
@pytest.mark.parametrize("name", CHECKS)
def test_kernels(name):
    if ON_GPU:
        run(name)
        return
    code = f"import tests.support.with_device; from tests.suites.norms.test_kernels import run; run({name!r})"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[3])
