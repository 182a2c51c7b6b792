"""Each memory and launch check, beside the correct kernel that is nearest to its fault."""

import linecache

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.errors import OutOfResources

from harness.device.faults import CannotExecute, FaultKind, KernelError


def zeros(count, dtype=torch.float32):
    return torch.zeros(count, dtype=dtype, device="cuda")


def kinds(faults):
    return [fault.kind for fault in faults()]


@triton.jit
def copy(x, out, loaded, stored, BLOCK: tl.constexpr = 16):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + at, at < loaded, 0)
    tl.store(out + at, values, at < stored)


@pytest.mark.parametrize(
    ("loaded", "stored", "kind", "line"),
    [(21, 20, FaultKind.STRAY_READ, "tl.load"), (20, 21, FaultKind.STRAY_WRITE, "tl.store")],
)
def test_one_element_too_far_is_reported_at_its_line(faults, loaded, stored, kind, line):
    copy[(2,)](zeros(20), zeros(20), loaded, stored)
    (fault,) = faults()
    assert (fault.kind, line in linecache.getline(*fault.lines[0])) == (kind, True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_fresh_memory_is_a_fault_only_once_it_reaches_a_store(faults, dtype):
    fresh = torch.empty(32, dtype=dtype, device="cuda")
    fresh[:20] = 1
    copy[(2,)](fresh, zeros(32, dtype), 32, 20)
    assert faults() == []
    copy[(2,)](fresh, zeros(32, dtype), 32, 21)
    assert kinds(faults) == [FaultKind.UNINITIALISED]


@triton.jit
def masked_sum(x, out, n, SELECTS: tl.constexpr):
    at = tl.arange(0, 16)
    values = tl.load(x + at, at < n)
    tl.store(out, tl.sum(tl.where(at < n, values, 0) if SELECTS else values))


@pytest.mark.parametrize(("selects", "found"), [(True, []), (False, [FaultKind.UNINITIALISED])])
def test_masked_lanes_without_other(faults, selects, found):
    out = zeros(1)
    masked_sum[(1,)](zeros(10) + 1, out, 10, selects)
    assert (kinds(faults), out.item()) == (found, 10)


@triton.jit
def hinted(x, start):
    tl.store(x + tl.multiple_of(start + tl.arange(0, 16), 16), 1)


@pytest.mark.parametrize(("start", "found"), [(16, []), (3, [FaultKind.FALSE_HINT])])
def test_alignment_hints(faults, start, found):
    hinted[(1,)](zeros(32), start)
    assert kinds(faults) == found


@triton.jit
def total(out, lock, HOW: tl.constexpr):
    mine = tl.program_id(0) + 1
    if HOW == "atomic":
        tl.atomic_add(out, mine)
    elif HOW == "same value":
        tl.store(out, 5050)
    elif HOW == "last one sums":
        tl.store(out + mine, mine)
        if tl.atomic_add(lock, 1) == tl.num_programs(0) - 1:
            tl.store(out, tl.sum(tl.load(out + 1 + tl.arange(0, 128), tl.arange(0, 128) < 100, 0)))
    elif HOW == "in turn":
        while tl.atomic_add(lock, 0) != 100 - mine:  # The last program goes first.
            pass
        tl.store(out, tl.load(out) + mine)
        tl.atomic_add(lock, 1)
    elif HOW == "unlocked":
        tl.store(out, tl.load(out) + mine)
    else:
        while tl.atomic_cas(lock, 0, 1, sem="relaxed" if HOW == "relaxed lock" else "acquire") == 1:
            pass
        tl.store(out, tl.load(out) + mine)
        if HOW != "never released":
            tl.atomic_xchg(lock, 0, sem="release")


@pytest.mark.parametrize("how", ["atomic", "same value", "last one sums", "in turn", "lock"])
def test_ordered_programs_do_not_race(how):
    out = zeros(101)
    total[(100,)](out, zeros(1, torch.int32), how)
    assert out[0] == 5050


@pytest.mark.parametrize("how", ["unlocked", "relaxed lock"])
def test_a_race(faults, how):
    total[(100,)](zeros(1), zeros(1, torch.int32), how)
    assert kinds(faults) == [FaultKind.RACE]


def test_a_deadlock_is_reported_and_not_waited_for():
    with pytest.raises(KernelError, match="deadlock: 99 of 100 programs"):
        total[(100,)](zeros(1), zeros(1, torch.int32), "never released")


@pytest.mark.parametrize(
    ("grid", "on_host", "options", "error", "words"),
    [
        ((1.5,), False, {}, TypeError, "integer"),
        ((1, 65536), False, {}, RuntimeError, "past the limits"),
        ((1,), True, {}, ValueError, "cpu tensor"),
        ((1,), False, {"num_warps": 64}, OutOfResources, "threads"),
        ((1,), False, {"BLOCK": 24}, triton.CompilationError, "power of 2"),
    ],
)
def test_a_launch_that_a_gpu_refuses(grid, on_host, options, error, words):
    with pytest.raises(error, match=words):
        copy[grid](torch.zeros(16) if on_host else zeros(16), zeros(16), 16, 16, **options)


@triton.jit
def chained_products(x, steps, SIDE: tl.constexpr):
    tile = x + tl.arange(0, SIDE)[:, None] * SIDE + tl.arange(0, SIDE)
    total = tl.zeros((SIDE, SIDE), tl.float32)
    for step in range(steps):
        total += tl.dot(tl.load(tile + step * 16), tl.load(tile + step * 32))
    tl.store(tile, total)


@pytest.mark.parametrize("stages", [1, 3])
def test_shared_memory_is_the_whole_compilers_figure(stages):
    kernel = chained_products[(1,)](zeros(2048, torch.float16), 2, 32, num_stages=stages)
    needed = kernel.needs.shared_bytes
    assert "for_gpu" not in vars(kernel)  # It was not compiled to the end.
    assert needed == kernel.metadata.shared > 0


def test_a_kernel_that_does_not_fit_is_refused():
    with pytest.raises(OutOfResources, match="shared memory"):
        chained_products[(1,)](zeros(2**15), 2, 128, num_stages=4)


@triton.jit
def assembly(x, reached):
    if reached > 2:
        tl.store(x, tl.inline_asm_elementwise("bfind.u32 $0, $1;", "=r,r", [tl.load(x)], tl.int32, True, 1))


def test_unknown_assembly_is_refused_by_name_where_it_is_reached():
    assembly[(1,)](zeros(1, torch.int32), 2)
    with pytest.raises(CannotExecute, match="bfind"):
        assembly[(1,)](zeros(1, torch.int32), 3)


@triton.jit
def in_assembly(x, TEXT: tl.constexpr):
    at = x + tl.arange(0, 4)
    tl.store(at, tl.inline_asm_elementwise(TEXT, "=r,r", [tl.load(at)], tl.float32, True, 1))


@pytest.mark.parametrize(
    "text",
    [
        "{ .reg .pred p; setp.lt.f32 p, $1, 0.; @p mul.f32 $0, $1, -0.5; @!p ex2.approx.ftz.f32 $0, $1; }",
        "{ .reg .f32 a, b; .reg .pred p; mul.f32 a, $1, -0.5; ex2.approx.f32 b, $1; setp.ge.f32 p, $1, 0.0; selp.f32 $0, b, a, p; }",
    ],
)
def test_assembly_may_have_several_statements_and_predicates(text):
    x = torch.tensor([-6.0, -1.0, 0.0, 3.0], device="cuda")
    in_assembly[(1,)](x, text)
    assert x.tolist() == [3, 0.5, 1, 8]


def test_assembly_that_reads_an_unknown_register_is_refused():
    with pytest.raises(CannotExecute, match="clock"):
        in_assembly[(1,)](zeros(4), "mov.f32 $0, %clock;")


def tuned(**options):
    @triton.autotune([triton.Config({"BLOCK": size}) for size in (1024, 8, 16)], key=["n"], **options)
    @triton.jit
    def add_one(x, n, MASKED: tl.constexpr, BLOCK: tl.constexpr):
        tl.static_assert(BLOCK < 1024)
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.atomic_add(x + at, 1, at < n if MASKED else None)

    return add_one[lambda meta: (triton.cdiv(meta["n"], meta["BLOCK"]),)]


@pytest.mark.parametrize(
    ("options", "result"), [({}, 8), ({"restore_value": ["x"]}, 6), ({"reset_to_zero": ["x"]}, 1)]
)
def test_autotuning_drops_what_does_not_compile_and_has_its_side_effects(options, result):
    x = zeros(24) + 5
    tuned(**options)(x, 24, True)
    assert x.tolist() == [result] * 24


def test_a_configuration_that_is_not_chosen_is_checked_too(faults):
    tuned()(zeros(24), 24, False)
    assert kinds(faults) == [FaultKind.STRAY_WRITE]
