"""What no recorded card's result covers: Blackwell's operations, the launch's options, and what is refused."""

import inspect
import math
import re

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import libdevice
from triton.tools.tensor_descriptor import TensorDescriptor

from harness.device import numbers
from harness.device.faults import CannotExecute, FaultKind, KernelError
from harness.device.triton.operations import external

E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]


def given(values, dtype=torch.float32):
    return torch.as_tensor(values, dtype=dtype).to("cuda")


def zeros(*shape, dtype=torch.float32):
    return torch.zeros(*shape, dtype=dtype, device="cuda")


@triton.jit
def residual_and_root(x):
    tl.store(x, tl.load(x) * tl.load(x) - tl.load(x + 1))
    tl.store(x + 2, tl.sqrt(tl.load(x + 2)))


@pytest.mark.parametrize("is_on", [True, False])
def test_the_options_of_a_launch_turn_fusing_and_flushing_off(is_on):
    x = given([1 + 2**-12, 1 + 2**-11, 2.0**-140])
    residual_and_root[(1,)](x, enable_fp_fusion=is_on, enable_reflect_ftz=is_on)
    assert x[::2].tolist() == ([2**-24, 0] if is_on else [0, 2**-70])


@triton.jit
def copy(x, out, N: tl.constexpr):
    tl.store(out + tl.arange(0, N), tl.load(x + tl.arange(0, N)))


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2], ids=str
)
def test_a_copy_keeps_every_bit_pattern(dtype):
    count = 256**dtype.itemsize
    bits = torch.arange(count).to(torch.int16 if dtype.itemsize == 2 else torch.int8).to("cuda")
    out = torch.zeros_like(bits)
    copy[(1,)](bits.view(dtype), out.view(dtype), count)
    assert torch.equal(out, bits)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_large_tiles_round_to_float16_as_numpy_does(dtype):
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(dtype)
    ties = (halves[1:] + halves[:-1]) / 2
    values = np.concatenate([halves, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), ties * 2**-30])
    values = np.concatenate([values, -values])
    assert numbers.rounder("f16")(values).tobytes() == values.astype(np.float16).astype(np.float32).tobytes()


@triton.jit
def masked_copy(x, out):
    tl.store(out + tl.arange(0, 4), tl.load(x + tl.arange(0, 4), tl.arange(0, 4) < 2) + 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32], ids=str)
def test_a_masked_load_without_other_gives_zeros_and_is_reported(faults, dtype):
    out = zeros(4, dtype=dtype)
    masked_copy[(1,)](given([5, 6, 7, 8], dtype), out)
    assert out.tolist() == [6, 7, 1, 1]
    assert [fault.kind for fault in faults()] == [FaultKind.UNINITIALISED]


def test_every_function_of_libdevice_is_known():
    symbols = re.findall(r'"__nv_(\w+)",\s*core.dtype\("(\w+)"\)', inspect.getsource(libdevice))
    types = {"fp32": "f32", "fp64": "f64"}
    assert len(symbols) > 300
    assert [
        name for name, result in symbols if not external.function_named(name, types.get(result, "i32"))
    ] == []


@triton.jit
def counted(x, out):
    tl.store(out + tl.arange(0, 32), tl.histogram(tl.load(x + tl.arange(0, 4)), 32))


def test_a_histogram_wraps_what_is_out_of_range_before_triton_3_8():
    out = zeros(32, dtype=torch.int32)
    counted[(1,)](given([1, 33, -1, 31], torch.int32), out)
    wraps = triton.__version__.startswith(("3.6", "3.7"))
    assert out[[1, 31]].tolist() == ([2, 2] if wraps else [1, 1])


@triton.jit
def tile(x, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    return x + tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def nvfp4_product(a, scales, b, out):
    scale = tl.load(tile(scales, 32, 4))
    left, right = tl.load(tile(a, 32, 32)), tl.load(tile(b, 32, 32))
    tl.store(
        tile(out, 32, 32),
        tl.dot_scaled(left, scale, "e2m1", right.T, scale, "e2m1", tl.full((32, 32), 1, tl.float32)),
    )


def unpacked(pairs):
    return torch.tensor(E2M1)[torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2).long()]


def test_a_scaled_product_takes_float_scales_for_groups_of_16():
    torch.manual_seed(0)
    a, b = torch.randint(256, (2, 32, 32), dtype=torch.uint8)
    scales = (torch.rand(32, 4) + 0.5).to(torch.float8_e4m3fn)
    out = zeros(32, 32)
    nvfp4_product[(1,)](a.cuda(), scales.cuda(), b.cuda(), out)
    left, right = (unpacked(each) * scales.float().repeat_interleave(16, 1) for each in (a, b))
    torch.testing.assert_close(out.cpu(), left @ right.T + 1)


@triton.jit
def product_packed_along_rows(a, b, out):
    left, right = tl.load(tile(a, 16, 32)), tl.load(tile(b, 32, 16))
    tl.store(
        tile(out, 32, 32),
        tl.dot_scaled(left, None, "e2m1", right, None, "e2m1", lhs_k_pack=False, rhs_k_pack=False),
    )


def test_fp4_may_be_packed_along_the_axes_that_are_not_summed():
    torch.manual_seed(0)
    a, b = torch.randint(256, (2, 32, 16), dtype=torch.uint8)
    out = zeros(32, 32)
    product_packed_along_rows[(1,)](a.T.contiguous().cuda(), b.cuda(), out)
    assert torch.equal(out.cpu(), unpacked(a).T @ unpacked(b))


@triton.jit
def move_rows(source, target, sources, targets):
    at = tl.program_id(0) * 8 + tl.arange(0, 8)
    target.scatter(source.gather(tl.load(sources + at), 4) + 1, tl.load(targets + at), 0)


def test_rows_outside_a_descriptor_are_gathered_as_zeros_and_not_scattered():
    x, out = given(torch.arange(120).view(10, 12)), zeros(15, 16)
    sources = torch.tensor([3, 3, 0, 9, 10, -1, 5, 1] * 2)
    targets = torch.arange(16).flip(0)
    described = (TensorDescriptor.from_tensor(each, [1, 16]) for each in (x, out))
    move_rows[(2,)](*described, given(sources, torch.int32), given(targets, torch.int32))
    padded = torch.nn.functional.pad(x.cpu(), (0, 8, 0, 1))
    assert torch.equal(out.cpu(), padded[sources, 4:].flip(0)[:15] + 1)


@triton.jit
def move_block(source, target, start):
    target.store([0], source.load([start]))


def described(x, **options):
    return TensorDescriptor(x, x.shape, [1], [8], **options)


def test_a_block_that_starts_off_16_bytes_traps():
    move_block[(1,)](described(zeros(16)), described(zeros(8)), -4)
    with pytest.raises(KernelError, match="multiple of 16 bytes"):
        move_block[(1,)](described(zeros(16)), described(zeros(8)), 3)


@triton.jit
def fill_block(target, start):
    target.store([start], tl.full((8,), 1, tl.float32))


def test_a_store_that_starts_before_the_tensor_traps():
    with pytest.raises(KernelError, match="negative index"):
        fill_block[(1,)](described(zeros(16)), -4)


def test_a_store_fills_its_last_16_bytes_and_is_no_fault_at_the_end_of_a_storage():
    longer, exact = zeros(12), zeros(5)
    for target in (longer[:5], exact):
        move_block[(1,)](described(zeros(8) + 1), described(target), 0)
    assert (longer.sum().item(), exact.sum().item()) == (8, 5)


@pytest.mark.skipif(not hasattr(TensorDescriptor, "round_f32_to_tf32"), reason="it came with Triton 3.7")
def test_a_descriptor_rounds_to_tf32_with_ties_to_even():
    bits = [0x3F801000, 0x3F803000, 0x3F801001, 0x3F800FFF, 0x7F7FFFFF, 0x7F800001, 0x1000, 0x3000]
    on_the_card = [0x3F800000, 0x3F804000, 0x3F802000, 0x3F800000, 0x7F800000, 0x7FFFE000, 0, 0x4000]
    out = zeros(8)
    move_block[(1,)](
        described(given(bits, torch.int32).view(torch.float32), round_f32_to_tf32=True), described(out), 0
    )
    assert out.view(torch.int32).tolist() == on_the_card


@triton.jit
def assembled(x, out, TEXT: tl.constexpr, CONSTRAINTS: tl.constexpr, PACK: tl.constexpr):
    at = tl.program_id(0) * 8 + tl.arange(0, 8)
    tl.store(
        out + at,
        tl.inline_asm_elementwise(TEXT, CONSTRAINTS, [tl.load(x + at)], out.dtype.element_ty, True, PACK),
    )


def through(text, x, dtype, constraints="=r,r", pack=1):
    out = zeros(len(x), dtype=dtype)
    assembled[(len(x) // 8,)](x, out, text, constraints, pack)
    return out


def test_conversions_to_and_from_fp4():
    narrow = "{ .reg .b8 t; cvt.rn.satfinite.e2m1x2.f32 t, $1, -1.0; cvt.u32.u8 $0, t; }"
    pairs = through(narrow, given([0.25, 0.75, 2.5, 5.0, -1.3, 100, -math.inf, math.nan]), torch.int32)
    wide = "{ .reg .b8 t; mov.b32 {t, _, _, _}, $1; cvt.rn.f16x2.e2m1x2 $0, t; }"
    low, high = through(wide, pairs, torch.int32).view(torch.float16).view(-1, 2).T.tolist()
    assert (low, high) == ([-1] * 8, [0, 1, 2, 4, -1.5, 6, -6, 6])


def test_conversion_to_a_power_of_two():
    x = given([0, 1, 1.01, 0.75, 2.0**-127, 3e38, math.inf, math.nan])
    up = through("cvt.rp.satfinite.ue8m0x2.f32 $0, 0.0, $1;", x, torch.int16, "=h,r")
    assert up.tolist() == [0, 127, 128, 127, 0, 254, 254, 255]


def test_pairs_of_float32():
    text = "{ .reg .b64 a; mov.b64 a, { $2, $3 }; fma.rn.f32x2 a, a, a, a; mov.b64 { $1, $0 }, a; }"
    assert through(text, given(range(8)), torch.float32, "=r,=r,r,r", 2).tolist() == [
        2,
        0,
        12,
        6,
        30,
        20,
        56,
        42,
    ]


def test_programs_are_spread_over_the_multiprocessors():
    count = torch.cuda.get_device_properties(0).multi_processor_count
    places = through("mov.u32 $0, %smid;", zeros(8 * 200, dtype=torch.int32), torch.int32)
    assert set(places.tolist()) == set(range(count))


@pytest.mark.parametrize(
    "text",
    [
        "mov.u32 $0, %tid.x;",
        "ld.global.u32 $0, [$1];",
        "{ again: add.s32 $0, $1, 1; bra again; }",
        "add.cc.u32 $0, $1, $1;",
        "prmt.b32.f4e $0, $1, $1, $1;",
        "cvt.rs.f16x2.f32 $0, $1, $1, $1;",
        "shfl.sync.bfly.b32 $0, $1, 1, 31, -1;",
        "{ .reg .b32 t; add.s32 $0, $1, t; }",
        "{ .reg .b32 t; mov.b32 t, $1; }",
        "add.s32 $0, $1;",
        "add.s32 $0, $1, (1 << 4);",
        "mov.b32 $0, {$1, $1, $1};",
        "mov.b32 $0, {};",
    ],
)
def test_what_is_not_known_is_refused(text):
    with pytest.raises(CannotExecute, match="inline assembly"):
        through(text, zeros(8, dtype=torch.int32), torch.int32)
