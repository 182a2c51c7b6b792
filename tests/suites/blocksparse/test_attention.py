"""What the check against the oracles cannot see of attention: its size in memory, and its refusals.

On a GPU these run the fused kernels, and elsewhere the torch path.
"""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from impl import blocksparse as bs
from impl.blocksparse import schedule

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
needs_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")


def operand(heads, rows, width=1, block=16, dtype=torch.float32):
    layout = bs.Layout(torch.ones(heads, rows, width, device=DEVICE), block)
    return torch.randn(layout.blocks_shape, device=DEVICE, dtype=dtype, requires_grad=True), layout


def pattern(heads, rows, columns, block=16, density=1.0):
    return bs.Layout(torch.rand(heads, rows, columns, device=DEVICE) < density, block)


@pytest.mark.parametrize(("queries", "keys"), [(3, 3), (2, 3), (3, 2)])
def test_causal_and_grouped_mean_what_they_do_in_torch(queries, keys):
    q, k, v = operand(4, queries), operand(2, keys), operand(2, keys)
    out = bs.flash_attention(*q, *k, *v, pattern(4, queries, keys), causal=True)
    dense = [bs.to_dense(*each).double() for each in (q, k, v)]
    expected = scaled_dot_product_attention(*dense, is_causal=True, enable_gqa=True)
    torch.testing.assert_close(bs.to_dense(out, q[1]), expected.float(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("walk", [schedule.by_query, schedule.by_key])
def test_a_schedule_visits_every_row_and_block_once(walk):
    given = pattern(6, 200, 190, density=0.1)
    plan = walk(given, 2, True)
    rows, first, diagonal, end = plan.tasks.unbind(1)
    assert len(rows) > schedule.SORTED_TOGETHER
    assert sorted(rows.tolist()) == list(range(len(rows)))
    assert (end - first).sum() == len(plan.partners) == given.mask.tril().sum()
    assert (end - diagonal).sum() == given.mask.diagonal(dim1=1, dim2=2).sum()


@needs_gpu
def test_long_sequences_are_right_repeat_exactly_and_store_no_scores():
    sizes = {"block": 64, "dtype": torch.bfloat16}
    q, k, v = operand(8, 128, 2, **sizes), operand(2, 128, 2, **sizes), operand(2, 128, 2, **sizes)
    given, upstream = pattern(8, 128, 128, 64, density=0.25), torch.randn_like(q[0])

    def step(dtype):
        leaves = [x.detach().to(dtype).requires_grad_() for x, _ in (q, k, v)]
        out = bs.flash_attention(leaves[0], q[1], leaves[1], k[1], leaves[2], v[1], given, causal=True)
        return out.detach(), *torch.autograd.grad(out, leaves, upstream.to(dtype))

    first = step(torch.bfloat16)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    second = step(torch.bfloat16)
    assert torch.cuda.max_memory_allocated() - before < 1.1 * sum(each.nbytes for each in second)
    # float64 takes the composed path.
    for one, other, truth in zip(first, second, step(torch.float64), strict=True):
        assert torch.equal(one, other)
        assert (one - truth).norm() < 2**-7 * truth.norm()


@pytest.mark.parametrize(
    ("k", "v", "message"),
    [
        ((3, 2), (3, 2), "3 heads, which does not divide the 4"),
        ((8, 2), (8, 2), "8 heads, which does not divide the 4"),
        ((4, 3), (4, 3), "the layout of k has the shape"),
        ((4, 2, 2), (4, 2), "the layout of k has the shape"),
        ((4, 2), (2, 2), "the layout of v has the shape"),
        ((4, 2), (4, 2, 2), "the output layout has the shape"),
    ],
)
def test_operands_that_do_not_go_together_are_refused(k, v, message):
    with pytest.raises(ValueError, match=message):
        bs.flash_attention(*operand(4, 2), *operand(*k), *operand(*v), pattern(4, 2, 2))
