"""What is particular to the fused path: its launches, and fp16 statistics.

The CPU device takes over a whole process, so without a GPU one test runs the rest in another.
"""

import copy
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

from impl import dispatch, optim

triton = pytest.importorskip("triton")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CAN_LAUNCH = DEVICE == "cuda" or "tests.support.with_device" in sys.modules


def parameters(*shapes, dtype=torch.float32):
    torch.manual_seed(0)
    return [torch.nn.Parameter(torch.randn(shape).to(DEVICE, dtype)) for shape in shapes]


def train(optimizer, seeds, scale=1.0):
    params = optimizer.param_groups[0]["params"]
    for seed in seeds:
        generator = torch.Generator().manual_seed(seed)
        for param in params:
            param.grad = (torch.randn(param.shape, generator=generator) * scale).to(param)
        optimizer.step()
    return params


def moments(optimizer, param):
    state = optimizer.state[param]
    scales = state.get("scales", (1, 1))
    return [state["exp_avg"].float() * scales[0], state["exp_avg_sq"].float() * scales[1]]


class OnTheKernel:
    @pytest.fixture(autouse=True)
    def kernel(self):
        with dispatch.forced("triton"):
            yield

    @pytest.fixture
    def launches(self, monkeypatch):
        from impl.optim.kernels.adam import adam_kernel

        grids, stock = [], adam_kernel.run

        def run(*args, grid, **kwargs):
            grids.append(grid)
            return stock(*args, grid=grid, **kwargs)

        monkeypatch.setattr(adam_kernel, "run", run)
        return grids

    def test_one_launch_serves_a_group(self, launches):
        train(optim.AdamW(parameters((3,), (2048,), (0,), (65, 64), ())), [0])
        assert launches == [(1 + 1 + 0 + 3 + 1,)]

    def test_each_dtype_and_step_count_gets_its_own_launch(self, launches):
        fused, plain = (
            optim.AdamW([*parameters((3,), (5,)), *parameters((4,), dtype=torch.float16)], 0.1, fused=choice)
            for choice in (True, False)
        )
        for optimizer in (fused, plain):
            first = optimizer.param_groups[0]["params"][0]
            first.grad = torch.ones_like(first)
            optimizer.step()
        assert_close(train(fused, [0]), train(plain, [0]))
        assert len(launches) == 1 + 3

    def test_a_run_can_change_paths(self):
        mixed, plain = (optim.Adam(parameters((3, 4)), 0.1, amsgrad=True, fused=False) for _ in "ab")
        for seed in range(4):
            mixed.param_groups[0]["fused"] = bool(seed % 2)
            assert_close(train(mixed, [seed]), train(plain, [seed]))

    def test_autograd_notices_the_write(self):
        optimizer = optim.Adam(params := parameters((3,)))
        loss = params[0].square().sum()
        train(optimizer, [0])
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()

    def test_a_resized_parameter_is_refused(self):
        (param,) = train(optimizer := optim.Adam(parameters((3,))), [0])
        param.data = torch.zeros(5000, device=DEVICE)
        with pytest.raises(RuntimeError, match="after resizing"):
            train(optimizer, [1])

    @pytest.mark.parametrize("scale", [1e-4, 1.0, 1e6])
    def test_fp16_statistics_follow_float32_ones_at_any_scale(self, scale):
        narrow, wide = (
            optim.FairseqAdam(parameters((2100,), (3, 4)), 0.01, **options)
            for options in ({"fp16_stats": True}, {"fused": False})
        )
        steps = 5
        # Each step rounds each moment by at most 2^-11 of the tensor's largest.
        rounding = steps * 2**-11
        for ours, theirs in zip(*(train(o, range(steps), scale) for o in (narrow, wide)), strict=True):
            assert narrow.state[ours]["exp_avg"].dtype == torch.float16
            assert narrow.state[ours]["exp_avg_sq"].dtype == torch.float16
            for actual, wanted in zip(moments(narrow, ours), moments(wide, theirs), strict=True):
                assert_close(actual, wanted, rtol=0, atol=rounding * wanted.abs().max().item())
            assert_close(ours, theirs, rtol=0, atol=0.01 * steps * rounding)

    def test_each_tensor_has_scales_of_its_own(self):
        optimizer = optim.Adam(params := parameters((2100,), (5,)), betas=(0.5, 0.75), fp16_stats=True)
        for param, peak in zip(params, (-800.0, 2.0), strict=True):
            param.grad = torch.ones_like(param)
            param.grad[-1] = peak
        optimizer.step()
        scales = torch.stack([optimizer.state[param]["scales"] for param in params]).cpu()
        assert_close(scales, 1e-8 + torch.tensor([[400.0, 160000.0], [1.0, 1.0]]) / 65504, rtol=1e-6, atol=0)

    def test_a_second_moment_that_underflows_does_not_blow_up_the_step(self):
        optimizer = optim.Adam(params := parameters((2,)), lr=0.01, fp16_stats=True)
        start = params[0].detach().clone()
        for small in (1e-3, 0.0):
            params[0].grad = torch.tensor([1e4, small], device=DEVICE)
            optimizer.step()
        assert (params[0] - start).abs().max() < 0.021

    def test_fp16_statistics_resume_bit_for_bit(self):
        unbroken = optim.Adam(parameters((3, 4), dtype=torch.float16), fp16_stats=True)
        resumed = optim.Adam(copy.deepcopy(train(unbroken, range(2), 100.0)), fp16_stats=True)
        resumed.load_state_dict(unbroken.state_dict())
        assert_close(train(resumed, [2]), train(unbroken, [2]), rtol=0, atol=0)
        assert_close(resumed.state_dict()["state"], unbroken.state_dict()["state"], rtol=0, atol=0)

    @pytest.mark.parametrize("narrow", [False, True])
    @pytest.mark.parametrize("by_checkpoint", [False, True])
    def test_statistics_change_format(self, narrow, by_checkpoint):
        source = optim.Adam(parameters((3, 4)), 0.1, fp16_stats=not narrow)
        train(source, range(2), 1e4)
        changed = copy.deepcopy(source)
        changed.param_groups[0]["fp16_stats"] = narrow
        if by_checkpoint:
            changed.load_state_dict(source.state_dict())
        (param,) = train(changed, [2], 1e4)
        assert_close([param], train(source, [2], 1e4), rtol=0, atol=0.1 * 2**-9)
        assert changed.state[param]["exp_avg"].dtype == (torch.float16 if narrow else torch.float32)


if CAN_LAUNCH:

    class TestTheKernel(OnTheKernel):
        pass

else:

    @pytest.mark.parametrize(
        ("dtype", "switched_on"),
        [
            ("fp32", "ADAPTIVE"),
            ("bf16", "ADAPTIVE AMSGRAD COUPLED"),
            ("fp16", "FP16_STATS"),
            ("fp16", "FP16_STATS MEASURE"),
        ],
    )
    def test_the_kernel_compiles_for_sm_90_with_vector_loads(dtype, switched_on):
        from triton.backends.compiler import GPUTarget

        from impl.optim.kernels.adam import adam_kernel
        from impl.optim.kernels.launching import WARPS

        constants = {name: name in switched_on.split() for name in adam_kernel.arg_names if name.isupper()}
        constants |= dict.fromkeys(["PARAM_TYPE", "GRAD_TYPE"], triton.language.dtype(dtype))
        signature = dict.fromkeys(adam_kernel.arg_names, "fp32") | dict.fromkeys(constants, "constexpr")
        signature |= {"rows": "*i64", "owners": "*i32", "peaks": "*fp32"}
        source = triton.compiler.ASTSource(adam_kernel, signature, constants)
        compiled = triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": WARPS})
        assert "ld.global.v4" in compiled.asm["ptx"]

    def test_the_kernel_on_the_cpu_device():
        command = [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "--tb=short",
            "-p",
            "tests.support.with_device",
            __file__,
        ]
        done = subprocess.run(command, capture_output=True)
        assert done.returncode == 0, done.stdout.decode() + done.stderr.decode()
