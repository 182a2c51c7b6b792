"""A training script on a package of Triton kernels: on the GPU if there is one, and else on the emulator."""

import pytest
import torch

pytestmark = [pytest.mark.slow, pytest.mark.extended]
pytest.importorskip("triton")

PACKAGE = """
    import triton, triton.language as tl

    @triton.jit
    def _silu(x, y, n):
        i = tl.program_id(0) * 1024 + tl.arange(0, 1024)
        v = tl.load(x + i, i < n, 0.0).to(tl.float32)
        tl.store(y + i, v * tl.sigmoid(v), i < n)

    @triton.jit
    def _silu_backward(x, g, y, n):
        i = tl.program_id(0) * 1024 + tl.arange(0, 1024)
        v = tl.load(x + i, i < n, 0.0).to(tl.float32)
        s = tl.sigmoid(v)
        tl.store(y + i, tl.load(g + i, i < n, 0.0) * (s + v * s * (1 - s)), i < n)

    class _Silu(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            x = x.contiguous()
            ctx.save_for_backward(x)
            y = torch.empty_like(x)
            _silu[(triton.cdiv(x.numel(), 1024),)](x, y, x.numel())
            return y

        @staticmethod
        def backward(ctx, g):
            (x,) = ctx.saved_tensors
            y = torch.empty_like(x)
            _silu_backward[(triton.cdiv(x.numel(), 1024),)](x, g.contiguous(), y, x.numel())
            return y

    def silu(x):
        return _Silu.apply(x)
"""
SCRIPT = """
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.down = torch.nn.Linear(64, 4200), torch.nn.Linear(4200, 8)
        def forward(self, x):
            return self.down(toy.silu(self.up(x)))
    model = {}(Model().cuda())
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    for step in range(8):
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(torch.randn(64, 64, device="cuda")).float().square().mean()
        loss.backward()
        optimizer.step(); optimizer.zero_grad()
        print(loss.item())
    torch.save(model.state_dict(), "model.pt")
"""


@pytest.mark.parametrize("wrapper", ["", "torch.compile"])
def test_another_rounding_is_safe(gate, wrapper):
    edits = {"v * tl.sigmoid(v)": "v * tl.sigmoid(v).to(x.dtype.element_ty)"}
    done = gate(PACKAGE, edits, SCRIPT.format(wrapper))
    print(done.out, done.err)
    assert (done.status, done.out.split()[0]) == (0, "SAFE")
    (run,) = done.report["program"]["runs"]
    assert [len(run[name]) for name in ("step_seconds", "peak_bytes")] == [2 * torch.cuda.is_available()] * 2


def test_a_gradient_that_is_slightly_off_is_found_with_its_hunk(gate):
    done = gate(PACKAGE, {"(s + v * s * (1 - s))": "(s + v * s * (1 - s)) * 1.02"}, SCRIPT.format(""))
    print(done.out, done.err)
    (finding,) = done.found(input_class="in train.py")
    assert [finding[key] for key in ("status", "op", "aspect", "step")] == [
        "regressed",
        "toy.silu",
        "backward",
        1,
    ]
    assert [cause["symbol"] for cause in finding["cause"] if cause["proven"]] == ["_silu_backward"]
