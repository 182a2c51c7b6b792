"""A kernel for each PTX instruction that the emulator executes, with its inputs.

A kernel is a few lines of PTX. It reads the registers %h0.. (16 bits), %r0.. (32), %l0.. (64) and %p0..
(predicates), which hold its inputs, and whatever it leaves in %H0.., %R0.., %L0.. and %P0.. is its result.
%t is the thread's number, %g points to zeroed global memory, %in to the inputs, and %s is a shared address.
"""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

THREADS = 128
INPUTS = 12
SCRATCH_BYTES = 8192
_WIDTHS = {"h": 16, "r": 32, "l": 64}
_FLOATS = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32, "f64": np.float64}
_FP8 = {"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2}
_SPECIAL = (0.0, -0.0, 1.0, -1.0, 0.5, 1.5, 2.5, -2.5, np.inf, -np.inf, np.nan, 65504.0, 65520.0, 448.0, 465.0, 3e9, -3e9, 1e20, 3e38, 6e-8, 1e-40, -1e-40, 1e-310)  # fmt: skip
Words = NDArray[np.uint64]


@dataclass(frozen=True)
class Kernel:
    code: str
    values: str = "bits"
    """What the inputs hold: `bits`, `small` integers, a float type, or `tame` and a float type."""
    result: str = ""
    """The float type of the results, if they are floats."""
    tolerance: float = 0.0
    """Of the result's size, or of 1 if that is more and the inputs are tame."""

    @property
    def name(self) -> str:
        return " ".join(self.code.split())

    @property
    def results(self) -> list[str]:
        return sorted(set(re.findall(r"%[HRLP]\d", self.code)))

    @property
    def ptx(self) -> str:
        declarations, _, code = self.code.rpartition("---")
        lines = [
            f".reg .b{bits} %{each}<{INPUTS}>;"
            for letter, bits in _WIDTHS.items()
            for each in (letter, letter.upper())
        ]
        lines += [
            f".reg .pred %p<{INPUTS}>, %P<4>, %q;",
            ".reg .b32 %t, %s, %a, %b, %c; .reg .b64 %in, %out, %g, %x, %y;",
        ]
        lines += [".shared .align 128 .b8 tile[4096];", "mov.u32 %t, %tid.x; mov.u32 %s, tile;"]
        lines += [f"ld.param.u64 %{each}, [{each}_at];" for each in ("in", "out", "g")]
        lines.append("mad.wide.u32 %out, %t, 8, %out; mad.wide.u32 %x, %t, 8, %in;")
        for letter, number in sorted(set(re.findall(r"%([hrlp])(\d+)", code))):
            place = f"[%x+{8 * THREADS * int(number)}]"
            is_odd = f"ld.global.b32 %a, {place}; and.b32 %a, %a, 1; setp.ne.u32 %p{number}, %a, 0;"
            lines.append(
                is_odd if letter == "p" else f"ld.global.b{_WIDTHS[letter]} %{letter}{number}, {place};"
            )
        lines.append(f"{code};")
        for index, register in enumerate(self.results):
            place = f"[%out+{8 * THREADS * index}]"
            as_number = f"selp.u32 %a, 1, 0, {register}; st.global.b32 {place}, %a;"
            lines.append(
                as_number
                if register[1] == "P"
                else f"st.global.b{_WIDTHS[register[1].lower()]} {place}, {register};"
            )
        head = ".visible .entry probe(.param .u64 in_at, .param .u64 out_at, .param .u64 g_at)"
        return "\n".join(
            [
                ".version 8.4",
                ".target sm_90",
                ".address_size 64",
                declarations,
                head,
                "{",
                *lines,
                "ret;",
                "}\n",
            ]
        )

    def inputs(self) -> Words:
        """A row for each register. Floats narrower than a word fill all of it."""
        chance = np.random.RandomState(0)
        shape = (INPUTS, THREADS)
        if self.values == "small":
            return chance.randint(0, 70, shape).astype(np.uint64)
        if self.values == "bits":
            edges = np.array(
                [0, 1, 2, 2**64 - 1, *(2**bits - less for bits in (15, 31, 63) for less in (0, 1))], np.uint64
            )
            words = chance.randint(0, 2**64, shape, np.uint64) >> chance.choice(
                [0, 0, 0, 40, 58], shape
            ).astype(np.uint64)
            return np.where(chance.rand(*shape) < 0.3, chance.choice(edges, shape), words)
        dtype = np.dtype((_FLOATS | _FP8)[self.values.split()[-1]])
        shape = (INPUTS, THREADS * 8 // dtype.itemsize)
        values = chance.randn(*shape)
        if not self.values.startswith("tame"):
            values *= chance.choice([1, 1, 1, 1e2, 9.999999999999999e-06, 1e9], shape)
            values = np.where(chance.rand(*shape) < 0.35, chance.choice(_SPECIAL, shape), values)
        with np.errstate(all="ignore"):
            return values.astype(dtype).view(np.uint64)

    def difference(self, found: Words, expected: Words) -> str:
        """Empty if they agree. All NaNs count as the same."""
        differs = found != expected
        if self.result:
            with np.errstate(all="ignore"):
                a, b = (
                    each.view(_FLOATS[self.result]).astype(np.float64).reshape(*found.shape, -1)
                    for each in (found, expected)
                )
                size = np.maximum(np.abs(b), self.values.startswith("tame"))
                is_near = (np.abs(a - b) <= self.tolerance * size) & (self.tolerance > 0) & np.isfinite(b)
            is_same = (a == b) & (np.signbit(a) == np.signbit(b))
            differs = ~(is_same | is_near | (np.isnan(a) & np.isnan(b))).all(-1)
        if not differs.any():
            return ""
        row, thread = np.argwhere(differs)[0]
        given = ", ".join(f"{each:x}" for each in self.inputs()[:3, thread])
        return f"{differs.sum()} results, such as {found[row, thread]:x} for {expected[row, thread]:x} in thread {thread} from {given}"


def _letter(kind: str) -> str:
    bits = int(re.findall(r"\d+", kind)[0]) * (2 if kind.endswith("x2") else 1)
    return {8: "h", 16: "h", 32: "r", 64: "l"}[bits]


def _plain(opcode: str, kind: str, sources: int, result: str = "", source: str = "") -> str:
    operands = [
        f"%{_letter(result or kind).upper()}0",
        *(f"%{_letter(source or kind)}{each}" for each in range(sources)),
    ]
    return f"{opcode}.{kind} {', '.join(operands)}"


def _integers() -> Iterator[Kernel]:
    for kind in ("s16", "u16", "s32", "u32", "s64", "u64"):
        low, high = _letter(kind), _letter(kind).upper()
        yield from (
            Kernel(_plain(name, kind, 2)) for name in ("add", "sub", "mul.lo", "mul.hi", "min", "max")
        )
        yield from (Kernel(_plain(name, kind, 3)) for name in ("mad.lo", "mad.hi", "sad"))
        yield from (
            Kernel(f"or.b{kind[1:]} %{low}1, %{low}1, 2; {_plain(name, kind, 2)}") for name in ("div", "rem")
        )
        yield Kernel(f"and.b32 %r1, %r1, 127; shr.{kind} %{high}0, %{low}0, %r1")
        yield Kernel(
            f"setp.lt.{kind} %P0|%P1, %{low}0, %{low}1; setp.ge.and.{kind} %P2, %{low}0, %{low}1, !%p2"
        )
        if kind[0] == "s":
            yield from (Kernel(_plain(name, kind, 1)) for name in ("abs", "neg"))
        if kind[1:] != "64":
            wide = f"s{2 * int(kind[1:])}"
            yield Kernel(_plain("mul.wide", kind, 2, wide))
            yield Kernel(f"{_plain('mad.wide', kind, 2, wide)}, %{_letter(wide)}2")
        if kind[1:] != "16":
            yield from (Kernel(_plain(name, kind, 1, "u32")) for name in ("bfind", "bfind.shiftamt"))
            yield Kernel(
                f"and.b32 %r1, %r1, 63; and.b32 %r2, %r2, 63; bfe.{kind} %{high}0, %{low}0, %r1, %r2"
            )
    for kind in ("b16", "b32", "b64"):
        low, high = _letter(kind), _letter(kind).upper()
        yield from (Kernel(_plain(name, kind, 2)) for name in ("and", "or", "xor"))
        yield from (Kernel(_plain(name, kind, 1)) for name in ("not", "cnot", "mov"))
        yield Kernel(f"and.b32 %r1, %r1, 127; shl.{kind} %{high}0, %{low}0, %r1")
        yield Kernel(f"selp.{kind} %{high}0, %{low}0, %{low}1, %p2")
        if kind != "b16":
            yield from (Kernel(_plain(name, kind, 1, "u32")) for name in ("popc", "clz"))
            yield Kernel(_plain("brev", kind, 1))
            yield Kernel(
                f"and.b32 %r2, %r2, 63; and.b32 %r3, %r3, 63; bfi.{kind} %{high}0, %{low}0, %{low}1, %r2, %r3"
            )
    for kind, part in itertools.product(("s32", "u32"), ("lo", "hi")):
        yield from (
            Kernel(_plain(f"{name}.{part}", kind, count)) for name, count in (("mul24", 2), ("mad24", 3))
        )
        yield Kernel(_plain(f"dp2a.{part}.{kind}", "s32", 3))
    yield from (Kernel(_plain(f"dp4a.{a}", b, 3)) for a, b in itertools.product(("s32", "u32"), repeat=2))
    yield from (Kernel(_plain(f"shf.{side}.{mode}", "b32", 3)) for side in "lr" for mode in ("wrap", "clamp"))
    yield from (Kernel(_plain(name, "s32", 2)) for name in ("add.sat", "sub.sat"))
    yield Kernel(_plain("prmt", "b32", 3))
    yield Kernel(f"{_plain('lop3', 'b32', 3)}, 0xEA; lop3.b32 %R1, %r0, %r1, %r2, 150")
    yield Kernel("add.cc.u32 %R0, %r0, %r1; addc.cc.u32 %R1, %r2, %r3; addc.u32 %R2, 0, 0")
    yield Kernel("sub.cc.u64 %L0, %l0, %l1; subc.cc.u64 %L1, %l2, %l3; subc.u64 %L2, 0, 0")
    yield Kernel("mad.lo.cc.u32 %R0, %r0, %r1, %r2; madc.hi.cc.u32 %R1, %r0, %r1, %r3; addc.u32 %R2, 0, 0")
    yield Kernel(
        "mov.b64 {%R0, %R1}, %l0; mov.b32 {%H0, %H1}, %r1; mov.b64 %L0, {%h0, %h1, %h2, %h3}; mov.b32 %R2, {%h0, 7}"
    )
    yield Kernel("and.pred %P0, %p0, %p1; or.pred %P1, %p0, %p1; xor.pred %P2, %p0, %p1; not.pred %P3, %p0")
    yield Kernel(
        "set.lo.u32.u32 %R0, %r0, %r1; set.gt.or.f32.s32 %R1, %r0, %r1, %p2; slct.u32.s32 %R2, %r0, %r1, %r2"
    )


def _floats() -> Iterator[Kernel]:
    def exact(opcode: str, kind: str, sources: int) -> Kernel:
        element = kind.removesuffix("x2")
        return Kernel(_plain(opcode, kind, sources), element, element)

    for kind in ("f32", "f64"):
        low = _letter(kind)
        for rounding in ("rn", "rz", "rm", "rp"):
            counts = {"add": 2, "sub": 2, "mul": 2, "div": 2, "fma": 3, "sqrt": 1, "rcp": 1}
            yield from (exact(f"{name}.{rounding}", kind, count) for name, count in counts.items())
        yield from (
            exact(name, kind, count)
            for name, count in (("neg", 1), ("abs", 1), ("min", 2), ("max", 2), ("copysign", 2))
        )
        for tests in (("eq", "ne", "lt", "le"), ("gtu", "geu", "neu", "equ"), ("num", "nan", "gt", "ltu")):
            yield Kernel(
                "; ".join(
                    f"setp.{name}.{kind} %P{index}, %{low}0, %{low}1" for index, name in enumerate(tests)
                ),
                kind,
            )
        classes = ("finite", "infinite", "number", "notanumber")
        yield Kernel(
            "; ".join(f"testp.{name}.{kind} %P{index}, %{low}0" for index, name in enumerate(classes)), kind
        )
    for name, count in (("add.rn.ftz", 2), ("mul.rn.ftz", 2), ("fma.rn.ftz", 3), ("add.rn.sat", 2), ("fma.rn.sat", 3), ("min.NaN", 2), ("max.NaN", 2), ("max.ftz", 2), ("abs.ftz", 1), ("mad.rn", 3)):  # fmt: skip
        yield exact(name, "f32", count)
    yield Kernel(
        "setp.eq.ftz.f32 %P0, %r0, 0f00000000; set.ltu.u32.f32 %R0, %r0, %r1; slct.b32.f32 %R1, %r0, %r1, %r2",
        "f32",
    )
    for name, count in (("ex2", 1), ("rcp", 1), ("sqrt", 1), ("rsqrt", 1), ("div", 2)):
        yield Kernel(_plain(f"{name}.approx.ftz", "f32", count), "f32", "f32", 2.0**-21)
    yield Kernel(_plain("div.full.ftz", "f32", 2), "f32", "f32", 2.0**-21)
    for name, tolerance in (("lg2", 2.0**-21), ("sin", 2.0**-19), ("cos", 2.0**-19), ("tanh", 2.0**-11)):
        yield Kernel(_plain(f"{name}.approx", "f32", 1), "tame f32", "f32", tolerance)
    yield Kernel(_plain("rsqrt.approx", "f64", 1), "tame f64", "f64", 2.0**-50)
    yield from (
        Kernel(_plain(f"{name}.approx.ftz", "f64", 1), "tame f64", "f64", 2.0**-19)
        for name in ("rcp", "rsqrt")
    )
    for kind in ("f16", "f16x2", "bf16", "bf16x2"):
        element, low = kind.removesuffix("x2"), _letter(kind)
        counts = {
            "add.rn": 2,
            "sub.rn": 2,
            "mul.rn": 2,
            "fma.rn": 3,
            "fma.rn.relu": 3,
            "neg": 1,
            "abs": 1,
            "min": 2,
            "max.NaN": 2,
        }
        counts |= {"add.rn.ftz": 2, "fma.rn.sat": 3} if element == "f16" else {}
        yield from (exact(name, kind, count) for name, count in counts.items())
        for name in ("tanh.approx", "ex2.approx" + ".ftz" * (element == "bf16")):
            yield Kernel(
                _plain(name, kind, 1), f"tame {element}", element, 2.0 ** (-9 if element == "f16" else -6)
            )
        yield Kernel(f"setp.lt.{kind} %P0{'|%P1' * (kind != element)}, %{low}0, %{low}1", element)
        yield Kernel(_plain(f"set.geu.{kind}", kind, 2), element)
    yield Kernel("set.gt.u32.f16x2 %R0, %r0, %r1", "f16")


def _conversions() -> Iterator[Kernel]:
    def convert(modifiers: str, to: str, source: str, count: int = 1) -> Kernel:
        values = source if source in _FLOATS else "bits"
        result = to.removesuffix("x2") if to.removesuffix("x2") in _FLOATS else ""
        return Kernel(_plain(f"cvt{modifiers}.{to}", source, count, to), values, result)

    integers = ("s8", "u8", "s16", "u16", "s32", "u32", "s64", "u64")
    for to, source in (
        ("s32", "s8"),
        ("u32", "u8"),
        ("s64", "s32"),
        ("u64", "u32"),
        ("u64", "s16"),
        ("u16", "u64"),
        ("s8", "s32"),
    ):
        yield convert("", to, source)
    yield from (convert(".sat", to, source) for to, source in (("s8", "s32"), ("u8", "s32"), ("u32", "s64"), ("s32", "u64"), ("s64", "u64"), ("u64", "s32")))  # fmt: skip
    for integer, kind in itertools.product(integers[2:], _FLOATS):
        yield from (convert(".rzi", integer, kind), convert(".rn", kind, integer))
    for rounding in ("rn", "rz", "rm", "rp"):
        pairs = (
            ("f32", "f64"),
            ("f16", "f32"),
            ("f16", "f64"),
            ("bf16", "f32"),
            ("f32", "s32"),
            ("f32", "u64"),
            ("f64", "s64"),
        )
        yield from (
            convert(f".{rounding}", *pair) for pair in pairs if rounding != "rn" or pair[1] in _FLOATS
        )
        yield from (convert(f".{rounding}i", kind, kind) for kind in ("f16", "f32", "f64"))
        yield convert(f".{rounding}i.ftz", "s32", "f32")
    yield from (
        convert("", *pair) for pair in (("f64", "f32"), ("f32", "f16"), ("f64", "f16"), ("f32", "bf16"))
    )
    yield from (convert(each, "f32", "f32") for each in (".sat", ".ftz"))
    yield from (
        convert(each, to, "f32", 2)
        for each in (".rn", ".rz.relu", ".rn.satfinite")
        for to in ("f16x2", "bf16x2")
    )
    yield from (Kernel(f"cvt.{each}.tf32.f32 %R0, %r0", "f32", "f32") for each in ("rna", "rn", "rz"))
    for kind in _FP8:
        yield Kernel(f"cvt.rn.satfinite.{kind}x2.f32 %H0, %r0, %r1", "f32")
        yield Kernel(f"cvt.rn.satfinite.{kind}x2.f16x2 %H0, %r0", "f16")
        yield Kernel(f"cvt.rn.f16x2.{kind}x2 %R0, %h0", "bits", "f16")


_OWN_WORDS = "mad.lo.u32 %a, %t, 16, %s; st.shared.v4.b32 [%a], {%r0, %r1, %r2, %r3}; bar.sync 0;"
"""Fills 2048 bytes of the tile."""
_NEXT = "add.u32 %b, %t, 33; and.b32 %b, %b, 127;"


def _memory() -> Iterator[Kernel]:
    for kind in ("s8", "u8", "s16", "u16", "s32", "u32"):
        yield Kernel(
            f"ld.global.nc.{kind} %L0, [%x+4]; st.global.{kind} [%out+1024], %l1; ld.volatile.global.u64 %L1, [%out+1024]"
        )
    yield Kernel(f"{_OWN_WORDS} {_NEXT} mad.lo.u32 %a, %b, 16, %s; ld.shared.v2.b64 {{%L0, %L1}}, [%a]; ld.shared.v4.b16 {{%H0, %H1, %H2, %H3}}, [%a+8]")  # fmt: skip
    yield Kernel(f"{_OWN_WORDS} cvt.u64.u32 %y, %a; cvta.shared.u64 %y, %y; ld.b32 %R0, [%y+4]; isspacep.shared %P0, %y; isspacep.global %P1, %y; cvta.to.shared.u64 %y, %y; ld.shared.b32 %R1, [%y]")  # fmt: skip
    yield Kernel(".local .align 16 .b8 own[16]; st.local.v2.b64 [own], {%l0, %l1}; and.b64 %y, %l2, 12; mov.u64 %x, own; add.u64 %x, %x, %y; cvta.local.u64 %x, %x; ld.b32 %R0, [%x]")  # fmt: skip
    yield Kernel(".const .align 4 .b32 table[4] = {3, 0x10, -1}; .global .f32 one = 0f3F800000; --- and.b64 %y, %l0, 12; mov.u64 %x, table; add.u64 %x, %x, %y; ld.const.b32 %R0, [%x]; ld.global.b32 %R1, [one]")  # fmt: skip
    spread = "and.b32 %a, %t, 7; mad.wide.u32 %y, %a, 8, %g;"
    for name in ("add.u32", "add.u64", "min.s32", "max.u32", "max.s64", "and.b32", "or.b64", "xor.b32"):
        low = _letter(name[-3:])
        yield Kernel(f"{spread} red.global.{name} [%y], %{low}0; bar.sync 0; ld.global.b64 %L0, [%y]")
    own = "mad.wide.u32 %y, %t, 8, %g; st.global.b64 [%y], %l0;"
    for name, values in (("inc.u32", "small"), ("dec.u32", "small"), ("exch.b64", "bits"), ("add.f32", "f32"), ("add.f64", "f64"), ("add.noftz.f16", "f16"), ("add.noftz.f16x2", "f16"), ("add.noftz.bf16x2", "bf16")):  # fmt: skip
        low = _letter(name.rpartition(".")[2])
        code = f"{own} atom.global.{name} %{low.upper()}0, [%y], %{low}1; ld.global.b{_WIDTHS[low]} %{low.upper()}1, [%y]"
        yield Kernel(code, values, values if values in _FLOATS else "")
    yield Kernel(
        f"{own} atom.relaxed.gpu.global.cas.b32 %R0, [%y], %r1, %r2; atom.cas.b16 %H0, [%y], %h1, %h2; ld.global.b32 %R1, [%y]"
    )
    yield Kernel(
        f"{_OWN_WORDS} atom.shared.add.u32 _, [%s], %r4; membar.cta; bar.sync 0; ld.shared.b32 %R0, [%s]"
    )
    copy = "mad.lo.u32 %a, %t, 16, %s; mad.wide.u32 %y, %t, 16, %in;"
    read = f"bar.sync 0; {_NEXT} mad.lo.u32 %a, %b, 16, %s; ld.shared.v2.b64 {{%L0, %L1}}, [%a]"
    yield Kernel(f"{copy} cp.async.cg.shared.global [%a], [%y], 16; cp.async.wait_all; {read}")
    yield Kernel(f"{copy} and.b32 %c, %r0, 15; cp.async.ca.shared.global [%a], [%y], 16, %c; cp.async.commit_group; cp.async.wait_group 0; {read}")  # fmt: skip
    yield Kernel(f"{copy} cp.async.ca.shared.global [%a], [%y], 8, %p0; cp.async.ca.shared.global [%a+8], [%y+8], 8; cp.async.commit_group; cp.async.commit_group; cp.async.wait_group 1; {read}")  # fmt: skip


def _threads() -> Iterator[Kernel]:
    for mode, segments in itertools.product(("up", "down", "bfly", "idx"), (31, 0x181F, 0x1800, 0)):
        yield Kernel(f"and.b32 %a, %r1, 31; shfl.sync.{mode}.b32 %R0|%P0, %r0, %a, {segments}, -1")
    yield Kernel("vote.sync.ballot.b32 %R0, %p0, -1; setp.lt.u32 %q, %t, 40; vote.sync.all.pred %P0, %q, -1; vote.sync.any.pred %P1, !%q, -1; vote.sync.uni.pred %P2, %q, -1")  # fmt: skip
    yield Kernel(
        "and.b32 %a, %t, 16; shl.b32 %a, 0xffff, %a; vote.sync.ballot.b32 %R0, %p0, %a; redux.sync.add.u32 %R1, %r1, %a"
    )
    yield Kernel(
        "and.b32 %a, %r0, 3; match.any.sync.b32 %R0, %a, -1; div.u32 %a, %t, 48; match.all.sync.b32 %R1|%P0, %a, -1"
    )
    yield from (
        Kernel(f"redux.sync.{name} %R0, %r0, -1")
        for name in ("add.s32", "min.s32", "max.u32", "and.b32", "or.b32", "xor.b32")
    )
    yield Kernel("elect.sync %R0|%P0, -1; activemask.b32 %R1")
    yield Kernel(
        "bar.red.popc.u32 %R0, 0, %p0; bar.red.and.pred %P0, 1, %p0; barrier.red.or.pred %P1, 0, !%p0"
    )
    yield Kernel("mov.u32 %R0, %laneid; mov.u32 %R1, %lanemask_lt; mov.u32 %R2, %lanemask_ge; mov.u32 %R3, %ntid.x; mov.u32 %R4, %nctaid.y; mov.u32 %R5, %ctaid.z; mov.u32 %R6, WARP_SZ")  # fmt: skip
    yield Kernel("mov.u32 %R0, 0; again: add.u32 %R0, %R0, %r0; sub.u32 %r0, %r0, 3; setp.gt.s32 %q, %r0, 0; @%q bra again; shfl.sync.bfly.b32 %R1, %R0, 1, 31, -1", "small")  # fmt: skip
    yield Kernel("and.b32 %a, %r0, 1; ways: .branchtargets even, odd; brx.idx %a, ways; even: mov.u32 %R0, 5; bra done; odd: mov.u32 %R0, 9; done: bar.warp.sync -1")  # fmt: skip
    yield Kernel("and.b32 %b, %t, 63; mad.lo.u32 %a, %b, 4, %s; mov.u32 %R0, 0; setp.lt.u32 %q, %t, 64; @%q bra takes; st.shared.b32 [%a], %r0; bar.arrive 1, 128; bra done; takes: bar.sync 1, 128; ld.shared.b32 %R0, [%a]; done: nanosleep.u32 1")  # fmt: skip
    yield Kernel(".func (.param .b32 doubled) twice(.param .b32 given) { .reg .b32 v; ld.param.b32 v, [given]; add.u32 v, v, v; st.param.b32 [doubled], v; ret; } --- { .param .b32 x; .param .b32 y; st.param.b32 [x], %r0; call (y), twice, (x); ld.param.b32 %R0, [y]; }\nbar.sync 0")  # fmt: skip


def _registers(letter: str, first: int, count: int) -> str:
    return "{" + ", ".join(f"%{letter}{first + each}" for each in range(count)) + "}"


def _matrices() -> Iterator[Kernel]:
    for count, turned in itertools.product((1, 2, 4), ("", ".trans")):
        rows = "mul.lo.u32 %b, %t, 5; and.b32 %b, %b, 31; and.b32 %c, %t, 96; add.u32 %b, %b, %c; mad.lo.u32 %c, %b, 16, %s;"
        shape = f"sync.aligned.m8n8.x{count}{turned}.shared.b16"
        yield Kernel(f"{_OWN_WORDS} {rows} ldmatrix.{shape} {_registers('R', 0, count)}, [%c]")
        yield Kernel(f"{_OWN_WORDS} {rows} stmatrix.{shape} [%c], {_registers('r', 4, count)}; bar.sync 0; ld.shared.v2.b64 {{%L0, %L1}}, [%a]")  # fmt: skip
    yield Kernel("movmatrix.sync.aligned.m8n8.trans.b16 %R0, %r0")
    start = "cvt.rn.f32.u32 %c, %t; mul.f32 %c, %c, 0f3C000000;"
    for shape, kind, a, b in (("m16n8k16", "f16", 4, 2), ("m16n8k8", "f16", 2, 1), ("m16n8k16", "bf16", 4, 2), ("m16n8k8", "tf32", 4, 2), ("m16n8k4", "tf32", 2, 1), ("m16n8k32", "e4m3", 4, 2)):  # fmt: skip
        operands = (
            f"{_registers('R', 0, 4)}, {_registers('r', 0, a)}, {_registers('r', 4, b)}, {{%c, %c, %c, %c}}"
        )
        code = f"{start} mma.sync.aligned.{shape}.row.col.f32.{kind}.{kind}.f32 {operands}"
        yield Kernel(code, f"tame {kind.replace('tf', 'f')}", "f32", 2.0**-19)
    yield Kernel("mma.sync.aligned.m16n8k16.row.col.f16.f16.f16.f16 {%R0, %R1}, {%r0, %r1, %r2, %r3}, {%r4, %r5}, {%r6, %r7}", "tame f16", "f16", 2.0**-10)  # fmt: skip
    yield Kernel(
        "mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%L0, %L1}, {%l0}, {%l1}, {%l2, %l3}",
        "tame f64",
        "f64",
        2.0**-50,
    )
    for shape, kinds, a, b, c in (("m16n8k32", "s8.s8", 4, 2, 4), ("m16n8k16", "u8.s8", 2, 1, 4), ("m8n8k16", "s8.u8", 1, 1, 2), ("m16n8k64", "s4.s4", 4, 2, 4)):  # fmt: skip
        operands = ", ".join(
            (_registers("R", 0, c), _registers("r", 0, a), _registers("r", 4, b), _registers("r", 6, c))
        )
        yield Kernel(f"mma.sync.aligned.{shape}.row.col.s32.{kinds}.s32 {operands}")
    for shape, kind, layouts, a, b in (("m16n16k16", "f16", "row.col", 8, 8), ("m16n16k16", "f16", "col.row", 8, 8), ("m32n8k16", "f16", "row.row", 8, 8), ("m8n32k16", "bf16", "col.col", 2, 8), ("m16n16k16", "bf16", "row.col", 4, 4), ("m16n16k8", "tf32", "row.col", 4, 4), ("m16n16k16", "s8", "row.col", 2, 2)):  # fmt: skip
        first, second = layouts.split(".")
        total = "s32" if kind == "s8" else "f32"
        types = "f32.f32" if kind == "f16" else f"{total}.{kind}.{kind}.{total}"
        left, right, sums = _registers("u", 0, a), _registers("v", 0, b), _registers("w", 0, 8)
        steps = (
            ".reg .b32 %u<8>, %v<8>, %w<8>",
            f"wmma.load.a.sync.aligned.{first}.{shape}.global.{kind} {left}, [%in], 32",
            f"wmma.load.b.sync.aligned.{second}.{shape}.{kind} {right}, [%in+4096], 48",
            f"wmma.load.c.sync.aligned.row.{shape}.global.{total} {sums}, [%g+4096]",
            f"wmma.mma.sync.aligned.{layouts}.{shape}.{types} {sums}, {left}, {right}, {sums}",
            "shr.u32 %a, %t, 5; mad.wide.u32 %y, %a, 1024, %g",
            f"wmma.store.d.sync.aligned.{second}.{shape}.global.{total} [%y], {sums}",
            "bar.sync 0; mad.wide.u32 %y, %t, 8, %g; ld.global.v2.b32 {%R0, %R1}, [%y]; mov.b32 %R2, %w2; mov.b32 %R3, %w5",
        )
        floats = (f"tame {kind.replace('tf', 'f')}", "f32", 2.0**-19) if total == "f32" else ()
        yield Kernel("; ".join(steps), *floats)


KERNELS = [*_integers(), *_floats(), *_conversions(), *_memory(), *_threads(), *_matrices()]
