"""What Triton's launcher takes and refuses on a card, the device takes and refuses too."""

import pytest
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.runtime.errors import PTXASError

from harness.device.faults import CannotExecute


def zeros(count, dtype=torch.float32):
    return torch.zeros(count, dtype=dtype, device="cuda")


@triton.jit
def fill(x, value, SIZE: tl.constexpr):
    tl.store(x + tl.arange(0, SIZE), value)


def source_of_fill():
    signature = {"x": "*fp32", "value": "fp32", "SIZE": "constexpr"}
    return triton.compiler.ASTSource(fill, signature, {"SIZE": 4})


@pytest.mark.parametrize("module", [triton, triton.compiler, triton.compiler.compiler])
def test_a_kernel_that_is_compiled_ahead_runs(module):
    x = zeros(4)
    module.compile(source_of_fill())[1, 1, 1](x, 2.5, 4)
    assert x.tolist() == [2.5] * 4


def test_compiling_takes_a_target_and_options():
    target = triton.runtime.driver.active.get_current_target()
    kernel = triton.compile(src=source_of_fill(), target=target, options={"num_warps": 2})
    assert kernel.metadata.num_warps == 2
    assert kernel.kernel == kernel.asm["cubin"]
    with pytest.raises(TypeError, match="3 arguments"):
        kernel[1, 1, 1](zeros(4), 2.5)


def test_a_warmed_up_kernel_has_its_resources_and_runs():
    x = zeros(4)
    kernel = fill.warmup(x, 1.0, 4, grid=(1,))
    kernel._init_handles()
    assert (kernel.n_regs > 0, kernel.metadata.shared, x.any().item()) == (True, 0, False)
    kernel.run(1, 1, 1, 0, kernel.function, kernel.packed_metadata, None, None, None, x, 3.0, 4)
    assert x.tolist() == [3] * 4


def test_other_cards_and_files_of_ir_compile_and_are_not_launched(tmp_path):
    for_a100 = triton.compile(source_of_fill(), GPUTarget("cuda", 80, 32))
    assert ".target sm_80" in for_a100.asm["ptx"]
    (tmp_path / "fill.ttir").write_text(for_a100.asm["ttir"])
    for kernel in (for_a100, triton.compile(str(tmp_path / "fill.ttir"))):
        with pytest.raises(CannotExecute, match="file of IR or for another card"):
            kernel[1, 1, 1]


def test_a_benchmark_runs():
    x = zeros(4)
    assert triton.testing.do_bench(lambda: fill[(1,)](x, 1.0, 4), warmup=1, rep=1) > 0


@pytest.fixture
def hook(monkeypatch):
    return lambda name, function: monkeypatch.setattr(
        getattr(triton.knobs.runtime, name), "calls", [function]
    )


@pytest.mark.parametrize("is_compiled_ahead", [False, True])
def test_launch_hooks_come_before_and_after(hook, is_compiled_ahead):
    x = zeros(4)
    seen = []
    for name in ("launch_enter_hook", "launch_exit_hook"):
        hook(name, lambda described: seen.append((described.get()["name"], x[0].item())))
    (triton.compile(source_of_fill()) if is_compiled_ahead else fill)[1, 1, 1](x, 7.0, 4)
    assert seen == [("fill", 0), ("fill", 7)]


def test_a_kernel_describes_its_launch_only_to_a_hook(hook):
    def describe(grid, metadata, arguments):
        return {"work": (grid[0], metadata.num_warps, arguments["SIZE"])}

    described = triton.jit(fill.fn, launch_metadata=describe)
    assert "for_gpu" not in vars(described[(1,)](zeros(8), 0.0, 8))
    seen = []
    hook("launch_enter_hook", lambda launch: seen.append(launch.get()["work"]))
    described[(3,)](zeros(8), 0.0, 8)
    assert seen == [(3, 4, 8)]


def test_a_load_hook_is_called_once(hook):
    names = []
    hook("kernel_load_end_hook", lambda module, function, name, files, key: names.append(name))
    fresh = triton.jit(fill.fn)
    for _ in range(2):
        fresh[(1,)](zeros(4), 0.0, 4)
    assert names == ["fill"]


@triton.jit
def count_programs(x):
    tl.extra.cuda.gdc_wait()
    tl.atomic_add(x, 1)
    tl.store(x + 1, tl.num_programs(0))
    tl.extra.cuda.gdc_launch_dependents()


@pytest.mark.parametrize(
    ("programs", "options"),
    [
        (0, {}),
        (5, {"num_ctas": 2}),
        (5, {"launch_pdl": True}),
        (5, {"launch_cooperative_grid": True}),
        (132 * 16, {"launch_cooperative_grid": True}),
    ],
)
def test_launch_options_leave_the_grid_as_it_is(programs, options):
    x = zeros(2, torch.int32)
    count_programs[(programs,)](x, **options)
    assert x.tolist() == [programs] * 2


def test_a_grid_may_be_a_tensor_or_negative():
    x = zeros(2, torch.int32)
    count_programs[(-1,)](x)
    count_programs[(torch.tensor(3, device="cuda"),)](x)
    assert x.tolist() == [3, 3]


@pytest.mark.parametrize(
    ("grid", "options", "words"),
    [
        ((1, 1, 65536), {}, "invalid argument"),
        ((132 * 16 + 1,), {"launch_cooperative_grid": True}, "too many blocks"),
        ((132 * 2 + 1,), {"launch_cooperative_grid": True, "num_warps": 32}, "too many blocks"),
    ],
)
def test_cuda_refuses_a_grid_with_a_plain_runtime_error(grid, options, words):
    with pytest.raises(RuntimeError, match=words) as refused:
        count_programs[grid](zeros(2, torch.int32), **options)
    assert refused.type is RuntimeError


@triton.jit
def widen(x, brain: tl.bfloat16, half: tl.float16, plain, double: tl.float64):
    tl.store(x, brain)
    tl.store(x + 1, half)
    tl.store(x + 2, plain)
    tl.store(x + 3, double)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_bfloat16_argument_is_truncated_and_other_floats_are_rounded(sign):
    x = zeros(4, torch.float64)
    value = sign * (2 - 2**-12 - 2**-30)
    widen[(1,)](x, value, value, value, value)
    assert x.tolist() == [sign * (2 - 2**-7), sign * 2, sign * (2 - 2**-12), value]


@triton.jit
def hinted_increment(x, MODIFIER: tl.constexpr, POLICY: tl.constexpr):
    at = x + tl.arange(0, 8)
    tl.store(at, 1 + tl.load(at, cache_modifier=MODIFIER, eviction_policy=POLICY))


@pytest.mark.parametrize("hints", [(".cg", ""), (".cv", ""), ("", "evict_last")])
def test_one_cache_hint_needs_no_compilation(hints):
    x = zeros(8)
    assert "for_gpu" not in vars(hinted_increment[(1,)](x, *hints))
    assert x.tolist() == [1] * 8


@pytest.mark.parametrize("hints", [(".cg", "evict_first"), (".ca", "evict_last")])
def test_the_assembler_refuses_two_cache_hints_together(hints):
    with pytest.raises(PTXASError):
        hinted_increment[(1,)](zeros(8), *hints)


def test_autotuning_passes_over_what_the_assembler_refuses():
    configs = [triton.Config({"POLICY": policy}) for policy in ("evict_first", "")]
    tuned = triton.autotune(configs, key=[])(hinted_increment)
    tuned[(1,)](zeros(8), ".cg")
    assert tuned.best_config.kwargs == {"POLICY": ""}
