r"""Kernels whose results show how the card rounds, so most of them must agree with it bit for bit.

    python -m benchmarks.agreement.arithmetic tests/fixtures/gpu-arithmetic.npz \
        harness/device/triton/operations/reciprocal_errors.gz

That records a Hopper card's results for the tests, and the errors of its reciprocal for the device. It needs only
torch, Triton and numpy.
"""

import gzip
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import triton
import triton.language as tl

from benchmarks.agreement import operations
from benchmarks.agreement.operations import table


def _assembly(text: str, constraints: str, arguments: str, dtype: str = "a.dtype", pack: int = 1) -> str:
    return f"tl.inline_asm_elementwise({text!r}, {constraints!r}, [{arguments}], {dtype}, True, {pack})"


def _instructions(names: str, constraints: str, dtype: str = "a.dtype", pack: int = 1) -> dict[str, str]:
    """A kernel for each instruction, on as many of `a`, `b` and a third vector as it has sources."""
    count = constraints.count(",")
    registers = ", ".join(f"${number}" for number in range(count + 1))
    arguments = ", ".join(["a", "b", "tl.load(y + start + 255 - i)"][:count])
    return {
        "ptx_" + name.replace(".", "_"): _assembly(
            f"{name} {registers};", constraints, arguments, dtype, pack
        )
        for name in names.split()
    }


def _matrix(pointer: str, rows: int, columns: int, step: int) -> str:
    return f"tl.load({pointer} + (tl.arange(0, {rows})[:, None] * {step} + tl.arange(0, {columns})[None, :] + start) % 509)"


def _first_rows(product: str) -> str:
    """Four rows of a 64 x 64 result, as `r`."""
    return f"m = tl.arange(0, 64)\ntl.store(out + start + m[:, None] * 64 + m[None, :], {product}, m[:, None] < 4)\nr = a\nif start >= 0:\n    return"


def _fp8_product(dtype: str, options: str = "") -> str:
    left, right = (f"{_matrix(*each)}.to(tl.{dtype})" for each in (("x", 64, 128, 7), ("y", 128, 64, 11)))
    return _first_rows(f"tl.dot({left}, {right}, {_matrix('x', 64, 64, 3)} * 64{options})")


def _scaled_product(left: str, right: str, scale: str = "(S & 7) + 124") -> str:
    def operand(pointer: str, kind: str, rows: int, columns: int) -> str:
        values = _matrix(pointer, rows, columns, 7)
        dtype = {"e4m3": "float8e4nv", "e5m2": "float8e5", "bf16": "bfloat16", "fp16": "float16"}.get(kind)
        return f"{values}.to(tl.{dtype})" if dtype else f"{values}.to(tl.int32, bitcast=True).to(tl.uint8)"

    arguments = []
    for pointer, kind in (("x", left), ("y", right)):
        depth = 32 if kind == "e2m1" else 64
        values = operand(pointer, kind, *((64, depth) if pointer == "x" else (depth, 64)))
        arguments.append(
            f"{values}, {'None' if kind.endswith('16') else f'({scale}).to(tl.uint8)'}, '{kind}'"
        )
    return f"S = {_matrix('y', 64, 2, 2)}.to(tl.int32, bitcast=True)\n" + _first_rows(
        f"tl.dot_scaled({', '.join(arguments)})"
    )


def _ragged(access: str, columns: int) -> str:
    return f"tl.make_tensor_descriptor(out + start, [13, {columns}], [16, 1], [16, 16]).{access}([0, 0], A)\nr = a\nif start >= 0:\n    return"


_C = "c = tl.load(y + start + 255 - i)\n"
_DOUBLE = "libdevice.hiloint2double(a, b)"

# fmt: off
EXACT = [
    *table("float16 bfloat16 float32 float64", "plain", fused_sum=_C + "r = a * b + c", fused_difference=_C + "r = c - a * b",
           fused_residual="a * b - a * b", fused_first_of_two=_C + "r = a * b - c * b",
           fused_less_used=_C + "r = tl.maximum(a * b + c * b, a * b)", fused_chain=_C + "r = a * b + b * c + c * a",
           fused_in_loop="r = a\nfor k in range(tl.program_id(0) + 2):\n    r = r * b + a"),
    *table("float32", "plain", fused_below_maximum="a * b - tl.max(a * b)",
           product_before_loop="r = b\nfor k in range(tl.program_id(0) + 2):\n    r = tl.abs(r - a * b)",
           product_behind_choice="tl.where(a > -3, a * b, 0.0) - b", quotient_of_integers="(a * 9000).to(tl.int32) / (b * 9000).to(tl.int32)",
           quotient_by_constant="a / 448.0", quotient_by_constants="tl.maximum(a / 7.0, b / 41.0)", modulus_of_large="(a * 1e7) % b",
           flushed_sum="tl.atomic_add(out + start + i, a * 1e-38)\ntl.debug_barrier()\ntl.atomic_add(out + start + i, b * 1e-38)\nr = a\nif start >= 0:\n    return",
           flushed_power="(tl.exp2(a - 126) > 0) + 2 * (tl.exp(a - 88) > 0).to(tl.int32)",
           flushed_roots="(tl.sqrt(tl.abs(a) * 1e-38) > 0) + 2 * (tl.rsqrt(tl.abs(a) * 1e-38) > 1e30).to(tl.int32)",
           ragged_store=_ragged("store", 5), ragged_sum=_ragged("atomic_add", 5),
           ragged_load="tl.make_tensor_descriptor(x, [13, 5], [16, 1], [16, 16]).load([0, 0]).reshape(256)",
           e4m3_product=_fp8_product("float8e4nv"), e5m2_product=_fp8_product("float8e5"),
           e4m3_product_in_parts=_fp8_product("float8e4nv", ", max_num_imprecise_acc=64"),
           e4m3_product_in_one_part=_fp8_product("float8e4nv", ", max_num_imprecise_acc=128")),
    *table("float16", "plain", ragged_store=_ragged("store", 9)),
    *table("float16 bfloat16 float32", "awkward", symmetric_clamp="tl.clamp(a * 3, -2.0, 2.0)", modulus="a % b"),
    *table("float32", "awkward", clamp_by_tensor="tl.clamp(a, -tl.abs(b), tl.abs(b))", clamp_of_new_nan="tl.clamp(a - b, -448.0, 448.0)",
           clamp_with_nan="tl.clamp(a, -2.0, 2.0, tl.PropagateNan.ALL)", exponent="libdevice.ilogb(a)"),
    *table("int32 uint32 int64", "awkward", divide_by_zero="a // (b & 3)", remainder_by_zero="a % (b & 3)"),
    *table("int32 uint32", "awkward", half_sum="libdevice.hadd(a, b)", rounded_half_sum="libdevice.rhadd(a, b)",
           product_of_24_bits="libdevice.mul24(a, b)", distance="libdevice.sad(a, b, i.to(tl.uint32))"),
    *table("int32", "awkward", bytes_permuted="libdevice.byte_perm(a, b, a ^ b)",
           halves_of_double=f"libdevice.double2hiint({_DOUBLE}) - 3 * libdevice.double2loint({_DOUBLE})",
           **_instructions("not.b32 neg.s32 abs.s32 popc.b32 clz.b32 brev.b32 cvt.s32.s8 cvt.u32.u16 cvt.sat.s8.s32 cvt.sat.u8.s32 cvt.rn.f32.s32 cvt.rz.f32.u32", "=r,r"),
           **_instructions("add.s32 sub.u32 mul.lo.s32 mul.hi.s32 mul.hi.u32 min.s32 max.u32 and.b32 or.b32 xor.b32", "=r,r,r"),
           **_instructions("mad.lo.s32 mad.hi.u32 prmt.b32 shf.l.wrap.b32 shf.r.clamp.b32 shf.r.wrap.b32 dp4a.s32.s32 dp4a.u32.s32", "=r,r,r,r"),
           **{f"ptx_{name.replace('.', '_')}": _assembly(f"{name} $0, $1, $2;", "=r,r,r", "a, b & 63") for name in ("shl.b32", "shr.u32", "shr.s32", "shr.b32")},
           **{f"ptx_bfe_{kind}": _assembly(f"bfe.{kind} $0, $1, $2, $3;", "=r,r,r,r", "a, b & 63, (b >> 8) & 63") for kind in ("u32", "s32")},
           ptx_bfi=_assembly("bfi.b32 $0, $1, $2, $3, $4;", "=r,r,r,r,r", "a, b, b & 63, (b >> 8) & 63"),
           ptx_lop3=_assembly("{ .reg .b32 t<2>; lop3.b32 t0, $1, 0x000f000f, 0x64006400, 0xea; lop3.b32 t1, t0, $2, $1, 0x96; and.b32 $0, t1, -2; }", "=r,r,r", "a, b"),
           ptx_wide=_assembly("{ .reg .b64 w; .reg .b32 l, h; mul.wide.s32 w, $1, $2; shr.s64 w, w, 5; mov.b64 {l, h}, w; xor.b32 $0, l, h; }", "=r,r,r", "a, b"),
           ptx_predicates=_assembly("{ .reg .pred p, q; setp.lt.s32 p, $1, $2; setp.hi.and.u32 q, $1, 7, !p; or.pred p, p, q; selp.b32 $0, $1, 0b101, p; @!q add.s32 $0, $0, 1; }", "=r,r,r", "a, b"),
           ptx_scopes=_assembly("{ .reg .b32 t; mov.b32 t, $1; { .reg .b32 t; mov.b32 t, $2; } mov.b32 $0, t; }", "=r,r,r", "a, b"),
           ptx_tied=_assembly("add.s32 $0, $0, $2;", "=r,0,r", "a, b"),
           ptx_in_reduction="a + tl.reduce(b, 0, larger_in_assembly)",
           ptx_program="a + " + _assembly("mov.u32 $0, %ctaid.x;", "=r", "", "tl.int32"),
           ptx_two_results="p, q = " + _assembly("{ .reg .b32 t; add.s32 t, $2, $3; sub.s32 $1, $2, $3; mov.b32 $0, t; }", "=r,=r,r,r", "a, b", "(tl.int32, tl.int32)") + "\nr = p * 3 + q",
           **_instructions("cvt.rn.f16x2.e4m3x2 cvt.rn.f16x2.e5m2x2", "=r,h")),
    *table("int8", "awkward", "int32", ptx_four_bytes=_assembly("{ .reg .b8 t<4>; mov.b32 {t0, t1, t2, t3}, $4; cvt.s32.s8 $0, t0; cvt.s32.s8 $1, t1; cvt.s32.s8 $2, t2; cvt.s32.s8 $3, t3; }", "=r,=r,=r,=r,r", "a", "tl.int32", 4)),
    *table("float32", "awkward",
           **_instructions("neg.ftz.f32 abs.f32 cvt.rni.f32.f32 cvt.rpi.f32.f32 cvt.rmi.ftz.f32.f32 cvt.sat.f32.f32 rcp.rn.f32 sqrt.rn.f32 sqrt.rz.ftz.f32", "=f,f"),
           **_instructions("add.rn.f32 add.rz.f32 sub.rm.f32 mul.rp.f32 mul.ftz.f32 add.sat.f32 div.rn.f32 min.f32 max.NaN.f32 max.NaN.xorsign.abs.f32 min.xorsign.abs.f32 copysign.f32", "=f,f,f"),
           **_instructions("fma.rn.f32 fma.rz.ftz.f32", "=f,f,f,f"),
           ptx_literals=_assembly("fma.rn.f32 $0, $1, 0f3FB8AA3B, -8.;", "=f,f", "a"),
           ptx_float_predicates=_assembly("{ .reg .pred p, q; setp.gtu.f32 p, $1, $2; setp.ne.f32 q, $1, $2; selp.f32 $0, 1.0, 2.0, p; @q add.f32 $0, $0, 4.0; }", "=f,f,f", "a + 0, b")),
    *table("float32", "awkward", "int32",
           **_instructions("cvt.rni.s32.f32 cvt.rzi.u32.f32 cvt.rmi.s32.f32 cvt.rni.sat.s8.f32 cvt.rna.tf32.f32 cvt.rn.tf32.f32", "=r,f", "tl.int32"),
           **_instructions("cvt.rn.f16.f32 cvt.rz.bf16.f32 cvt.rn.satfinite.f16.f32", "=h,f", "tl.int16"),
           **_instructions("cvt.rn.f16x2.f32 cvt.rn.bf16x2.f32 cvt.rn.relu.f16x2.f32", "=r,f,f", "tl.int32"),
           **_instructions("cvt.rn.satfinite.e4m3x2.f32 cvt.rn.satfinite.e5m2x2.f32", "=h,f,f", "tl.int16")),
    *table("float16", "awkward", **_instructions("add.f16x2 sub.f16x2 mul.f16x2 min.f16x2 max.NaN.f16x2 mul.ftz.f16x2", "=r,r,r", pack=2),
           **_instructions("fma.rn.f16x2 fma.rn.relu.f16x2", "=r,r,r,r", pack=2), **_instructions("add.f16", "=h,h,h")),
    *table("bfloat16", "awkward", **_instructions("mul.bf16x2 sub.rn.bf16x2 max.bf16x2", "=r,r,r", pack=2), **_instructions("fma.rn.bf16x2", "=r,r,r,r", pack=2)),
    *table("float16", "plain", "float32", through_e4b15="(a * 0.4).to(tl.float8e4b15).to(tl.float16)"),
]
"""Any NaN equals any other, unless it is stored as an integer."""

WITHIN_ROUNDING = [
    *table("float32", "plain", **{f"scaled_{left}_by_{right}": _scaled_product(left, right) for left, right in
                                  (("e2m1", "bf16"), ("e2m1", "e2m1"), ("e4m3", "e2m1"), ("e4m3", "e5m2"), ("fp16", "e2m1"), ("bf16", "e4m3"))},
           scaled_by_nan=_scaled_product("e2m1", "bf16", "tl.where(S & 3 == 0, 255, 127)"),
           scaled_past_float16=_scaled_product("e2m1", "fp16", "tl.where(S & 3 == 0, 150, 127)"),
           fast_power="libdevice.fast_powf(a, b)", fast_sine="libdevice.fast_sinf(a * 1e5)", fast_cosine="libdevice.fast_cosf(a * 1e5)",
           **_instructions("ex2.approx.f32 rcp.approx.ftz.f32 lg2.approx.f32 rsqrt.approx.f32 sqrt.approx.f32 sin.approx.f32", "=f,f"),
           **_instructions("div.full.f32 div.approx.f32", "=f,f,f")),
    *table("float32", "positive", bessel_j="libdevice.jn(i % 5 - 1, a * 3)", bessel_y="libdevice.yn(i % 4 - 1, a + 1)"),
    *table("float16", "plain", **_instructions("tanh.approx.f16x2 ex2.approx.f16x2", "=r,r", pack=2)),
    *table("bfloat16", "plain", **_instructions("tanh.approx.bf16x2 ex2.approx.ftz.bf16x2", "=r,r", pack=2)),
    *table("float64", "plain", "float32", coarse_reciprocal="libdevice.rcp64h(a)"),
]
"""To the precision of the result's type. The card approximates these, or adds in an order of its own."""
# fmt: on


@triton.jit
def _reciprocals(x: tl.tensor, out: tl.tensor) -> None:
    i = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    value = tl.inline_asm_elementwise(
        "rcp.approx.ftz.f32 $0, $1;", "=f,f", [tl.load(x + i)], tl.float32, True, 1
    )
    tl.store(out + i, value)


def reciprocal_errors() -> torch.Tensor:
    """In units of the last place, for each number from 1 to 2 that has 16 significant bits."""
    x = 1 + torch.arange(2**15, device="cuda") / 2**15
    out = torch.zeros_like(x)
    _reciprocals[(32,)](x, out)
    return (out.view(torch.int32) - (1 / x.double()).float().view(torch.int32)).to(torch.int8).cpu()


def main(path: str, reciprocals_path: str) -> None:
    cases = [*EXACT, *WITHIN_ROUNDING]
    with tempfile.TemporaryDirectory() as folder:
        module = operations.kernels(Path(folder), cases)
        results = {each.name: operations.result(module, each, "cuda").view(torch.uint8) for each in cases}
    np.savez_compressed(path, allow_pickle=False, **{name: each.numpy() for name, each in results.items()})
    Path(reciprocals_path).write_bytes(gzip.compress(reciprocal_errors().numpy().tobytes(), mtime=0))
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}")


if __name__ == "__main__":
    main(*sys.argv[1:])
