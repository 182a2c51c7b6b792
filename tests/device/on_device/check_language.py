"""Correct kernels across Triton's language, each beside its meaning in torch.

Every kernel maps a 16 x 16 float32 matrix to another.
"""

import collections

import pytest
import torch
import triton
import triton.language as tl
from triton.language import math as aliased
from triton.language.extra import libdevice
from triton.language.extra.cuda import libdevice as cuda_libdevice
from triton.language.extra.libdevice import tanh

from tests.support.triton_features import skip_without_block_pointers

MEANINGS = {}
SCALE = tl.constexpr(3.0)
Pair = collections.namedtuple("Pair", "low high")


def means(meaning):
    def declare(function):
        MEANINGS[function.__name__] = (triton.jit(function), meaning)

    return declare


@triton.jit
def cells():
    return tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]


@triton.jit
def get(x):
    return tl.load(x + cells())


@triton.jit
def put(y, values):
    tl.store(y + cells(), values)


@triton.jit
def times(a, b):
    return a * b


@triton.jit
def both(a, b, c, d):
    return a + c, tl.maximum(b, d)


@triton.jit
def recurrence(a, b, c, d):
    return a * c, b * c + d


@triton.jit
def signed(values, flip: tl.constexpr = False):
    if flip:
        return -values
    return values


@triton.jit
def applied(values, function: tl.constexpr):
    return function(values, values)


@triton.constexpr_function
def halved(size):
    return size // 2


def padded(x, rows):
    return torch.cat([x[:rows], x.new_zeros(16 - rows, 16)])


def scanned(x):
    rows = [x[0]]
    for row in x[1:]:
        rows.append(rows[-1] * 0.5 + row)
    return torch.stack(rows)


@means(lambda x: padded(x.T, 10))
def block_pointers(x, y, n):
    source = tl.make_block_ptr(x, (10, n), (1, n), (0, 0), (8, 16), (0, 1))
    target = tl.make_block_ptr(y, (n, n), (n, 1), (0, 0), (8, 16), (1, 0))
    for _ in range(2):
        tl.store(target, tl.load(source, boundary_check=(0, 1), padding_option="zero"), boundary_check=(0,))
        source, target = tl.advance(source, (8, 0)), target.advance((8, 0))


@means(lambda x: padded(x, 10))
def descriptors(x, y, n):
    source = tl.make_tensor_descriptor(x, [10, n], [16, 1], [16, 16])
    tl.make_tensor_descriptor(y, [n, n], [16, 1], [16, 16]).store([0, 0], source.load([0, 0]))


@means(lambda x: x.cumsum(1) + x.flip(0).cumprod(0).flip(0))
def cumulative(x, y, n):
    put(y, get(x).cumsum(1) + tl.cumprod(get(x), 0, reverse=True))


@means(scanned)
def scan_of_pairs(x, y, n):
    _, states = tl.associative_scan((tl.full((16, 16), 0.5, tl.float32), get(x)), 0, recurrence)
    put(y, states)


@means(lambda x: x.prod(1, True) + x.sum(0) + x.amax(0))
def own_reductions(x, y, n):
    total, most = tl.reduce((get(x), get(x)), 0, both)
    put(y, tl.reduce(get(x), 1, times, keep_dims=True) + (total + most)[None, :])


@means(lambda x: x.argmax(1, True) + x.amin(0) + x.argmin(0) + x.amax())
def extremes(x, y, n):
    least, where = tl.min(get(x), 0, return_indices=True)
    put(y, tl.argmax(get(x), 1)[:, None] + (least + where)[None, :] + tl.max(get(x)))


@means(lambda x: x.sort(1, descending=True).values + x.flip(1))
def sorting(x, y, n):
    put(y, tl.sort(get(x), 1, descending=True) + tl.flip(get(x), 1))


@means(lambda x: x.softmax(0) + x.sigmoid())
def softmax_and_sigmoid(x, y, n):
    put(y, tl.softmax(get(x), 0, keep_dims=True) + tl.sigmoid(get(x)))


@means(lambda x: x.view(16, 8, 2).flip(2).view(16, 16) + x.T + x)
def reshaping(x, y, n):
    even, odd = tl.split(get(x).reshape(16, 8, 2))
    back = tl.interleave(even, odd).T.permute(1, 0)
    put(y, tl.reshape(tl.join(odd, even), (16, 16)) + tl.trans(get(x)) + back)


@means(lambda x: x.flip(0) + x[0])
def gathering(x, y, n):
    rows = tl.broadcast_to(tl.expand_dims(15 - tl.arange(0, 16), 1), (16, 16))
    put(y, tl.gather(get(x), rows, 0) + tl.load(x + tl.arange(0, 16)))


@means(lambda x: x @ x.T + x + x.half().float() @ x.half().float())
def products(x, y, n):
    half = get(x).to(tl.float16)
    put(y, tl.dot(get(x), get(x).T, get(x), input_precision="ieee") + tl.dot(half, half))


@means(lambda x: (x * 9).to(torch.int8).float() @ (x * 9).to(torch.int8).float() * 2)
def integer_product(x, y, n):
    small = (get(x) * 9).to(tl.int8)
    wide = tl.join(small, small)
    put(y, tl.dot(wide.reshape(16, 32), wide.permute(0, 2, 1).reshape(32, 16), out_dtype=tl.int32))


@means(lambda x: x.erf() + x.exp2() + x.abs().sqrt() + x.floor() + x.clamp(-1, 1) + x.sin() + x / 3)
def functions(x, y, n):
    v = get(x)
    rest = tl.clamp(v, -1.0, 1.0) + aliased.sin(v) + tl.fdiv(v, 3.0)
    put(y, tl.erf(v) + tl.math.exp2(v) + tl.sqrt_rn(v.abs()) + tl.floor(v) + rest)


@means(lambda x: 3 * x.tanh())
def libdevice_by_any_import(x, y, n):
    put(y, tanh(get(x)) + cuda_libdevice.tanh(get(x)) + tl.extra.cuda.libdevice.tanh(get(x)))


@means(lambda x: x.erf() + x.exp() + x / 2 + x.trunc() + x.atan() + x.isnan() + x**2)
def more_of_libdevice(x, y, n):
    v = get(x)
    fast = libdevice.fast_expf(v) + libdevice.fast_dividef(v, 2.0)
    rest = libdevice.trunc(v) + libdevice.atan(v) + libdevice.isnan(v).to(tl.float32)
    put(y, libdevice.erf(v) + fast + rest + libdevice.pow(v, 2))


@means(lambda x: x.abs() + (x.view(torch.int32) >> 31) + (x.view(torch.int32) >> 31 & 1))
def bits(x, y, n):
    word = get(x).to(tl.int32, bitcast=True)
    put(y, (word & 0x7FFFFFFF).to(tl.float32, bitcast=True) + (word >> 31) + (word.to(tl.uint32) >> 31))


@means(lambda x: (x * 9).int().div(4, rounding_mode="trunc") + (x * 9).int().fmod(4) + x.fmod(0.5))
def division(x, y, n):
    whole = (get(x) * 9).to(tl.int32)
    put(y, whole // 4 + whole % 4 + get(x) % 0.5)


@means(lambda x: x.to(torch.float8_e4m3fn).float() + x.to(torch.float8_e5m2).float())
def eight_bit_floats(x, y, n):
    put(y, get(x).to(tl.float8e4nv).to(tl.float32) + get(x).to(tl.float8e5).to(tl.float32))


@means(lambda x: x.clamp(min=0) + x.clamp(max=0).amin(0))
def atomic_extremes(x, y, n):
    tl.atomic_max(y + cells(), get(x))
    tl.debug_barrier()
    put(y, tl.load(y + cells(), volatile=True) + tl.min(tl.minimum(get(x), 0.0), 0)[None, :])


@means(lambda x: x + 1)
def lock(x, y, n):
    word = y.to(tl.pointer_type(tl.int32))
    while tl.atomic_cas(word, 0, 1) == 1:
        pass
    held = tl.atomic_xchg(word, 0)
    tl.debug_barrier()
    put(y, get(x) + held)


@means(lambda x: x * 0 + torch.arange(16))
def counting(x, y, n):
    counts = tl.histogram(cells().reshape(256) % 16, 16)
    put(y, tl.zeros_like(get(x)) + (counts // 16 * tl.arange(0, 16))[None, :])


@means(lambda x: x * 0 + 1)
def random_numbers(x, y, n):
    drawn = tl.rand(n, cells())
    put(y, (drawn >= 0) & (drawn < 1) & (drawn == tl.rand(16, cells())) & (tl.randn(n, cells()) < 9))


@means(lambda x: -3 * x + x * x + 8)
def constants(x, y, n):
    HALF: tl.constexpr = halved(16)
    tl.static_assert(HALF == 8 and x.dtype.element_ty == tl.float32 and len(get(x).shape) == 2)
    if isinstance(n, tl.constexpr) or not hasattr(n, "dtype"):
        return
    put(y, signed(get(x), flip=True) * SCALE + applied(get(x), times) + tl.sum(tl.full([HALF], 1, tl.int32)))


@means(lambda x: x * 6 + 1)
def tuples(x, y, n):
    parts = ()
    for factor in tl.static_range(1, 4):
        parts = parts + (get(x) * factor,)  # noqa: RUF005 - the compiler has no starred items
    doubled = [part + 0 for part in parts]
    pair = Pair(doubled[0], doubled[1] + doubled[2])
    put(y, pair.low + pair.high + (len(parts) == 3))


@means(lambda x: x * (16 + 12 + 8 + 4) + 4)
def control_flow(x, y, n):
    total, steps, left = tl.zeros((16, 16), tl.float32), 0, n
    for weight in range(n, 0, -4):
        total += get(x) * weight
    while left > 1:
        left //= 2
        steps += 1
    extra: tl.int32 = steps if n > 3 else 0
    if tl.program_id(0) >= tl.num_programs(0):
        return
    put(y, total + extra)


@means(lambda x: x)
def masks_without_a_fill(x, y, n):
    for half in tl.static_range(2):
        mine = cells() // 128 == half
        tl.store(y + cells(), tl.load(x + cells(), mine), mine)


@means(lambda x: x + float(16) + 1)
def python_builtins(x, y, n):
    floor = -float("inf")
    put(y, tl.maximum(get(x), floor) + n.to(tl.float32) * int(1.5) + min(tl.cdiv(n, 32), 2, 3))


@means(
    lambda x: x.double().pow(2).float() + (x > 0).float().sum(1, True) + x.half().sum(0, dtype=torch.float32)
)
def other_dtypes(x, y, n):
    wide = get(x).to(tl.float64)
    counted = tl.sum(get(x) > 0, 1, keep_dims=True)
    put(
        y, (wide * wide).to(y.dtype.element_ty) + counted + tl.sum(get(x).to(tl.float16), 0, dtype=tl.float32)
    )


@means(lambda x: padded(x, 10) + (torch.arange(16) >= 10)[:, None] * 7)
def pointer_arithmetic(x, y, n):
    back = cells() + (x + 256) - 256
    chosen = tl.where(cells() < 160, back, x)
    put(y, tl.load(chosen, mask=~(cells() >= 160), other=7))


@pytest.mark.parametrize("name", MEANINGS)
def test_kernel(name):
    kernel, meaning = MEANINGS[name]
    skip_without_block_pointers(kernel.src)
    triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device="cuda"))
    x = torch.randn(16, 16, generator=torch.Generator().manual_seed(0))
    y = torch.zeros(16, 16, device="cuda")
    kernel[(1,)](x.cuda(), y, 16)
    torch.testing.assert_close(y.cpu(), meaning(x).float().expand(16, 16), rtol=1e-4, atol=1e-4)
