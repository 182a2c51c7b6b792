"""What the check of `impl` against the oracles cannot see."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.profiler import profile

from impl import blocksparse as bs
from impl.blocksparse.layout import MOST_DERIVED
from impl.dispatch import forced, has_triton, use_kernels
from impl.strides import addresses, contiguous_strides, strides

MASK = torch.tensor([[[1, 0], [1, 1]], [[0, 0], [0, 1]]], dtype=torch.bool)
LAYOUT = bs.Layout(MASK, 2)
X = torch.arange(16.0).view(4, 2, 2)
INDEX = torch.zeros(4, 2, 2, dtype=torch.int64)


def run_python(code, **environment):
    root = Path(__file__).parents[3]
    subprocess.run([sys.executable, "-c", code], check=True, cwd=root, env={**os.environ, **environment})


@pytest.mark.parametrize("shape", [(), (3,), (2, 3), (2, 0, 3), (2, 1, 3, 4), (2, 3, 1, 4, 5)])
def test_contiguous_strides_are_those_of_torch(shape):
    assert contiguous_strides(shape) == torch.empty(shape).stride()


def test_actual_strides_are_told_from_contiguous_ones():
    x = torch.empty(2, 3, 4).mT
    assert addresses(x, strides(x))
    assert not addresses(x, contiguous_strides(x.shape))
    assert not addresses(x, (12, 1))
    assert addresses(torch.empty(2, 1, 3), (3, 99, 1))


@pytest.mark.skipif(not has_triton(), reason="needs Triton")
def test_forced_nests_and_is_undone_by_an_error():
    with pytest.raises(KeyError), forced("triton"):
        with forced("torch"):
            assert not use_kernels(X)
        assert use_kernels(X)
        raise KeyError
    assert not use_kernels(X)


def test_the_torch_path_needs_no_triton():
    run_python(
        "import sys, torch; sys.modules['triton'] = None; from impl import blocksparse as bs;"
        "bs.softmax(torch.ones(1, 2, 2), bs.Layout(torch.ones(1, 1, 1), 2))"
    )


LONG_ROWS = """
import torch
from impl import blocksparse as bs
from impl.blocksparse.kernels import rows
from impl.dispatch import forced

rows.WIDEST = 32
layout = bs.Layout(torch.tensor([[[1, 1, 0, 1, 1, 1], [0, 0, 1, 0, 0, 0]]]), 16)
x = torch.randn(layout.blocks_shape)
x[:2, 0] = x[5, 1] = -torch.inf
x[3, 2, 2] = torch.nan
x.requires_grad_()
upstream = torch.randn(x.shape).mT
results = []
for path in ("torch", "triton"):
    with forced(path):
        y = bs.softmax(x, layout)
        gradient = torch.autograd.grad(y, x, upstream)
        results.append((y, gradient, bs.row_wise_sum(x, layout)[0], bs.row_wise_max(x, layout)[0]))
torch.testing.assert_close(*results, equal_nan=True)
"""


@pytest.mark.skipif(not has_triton(), reason="needs Triton")
def test_kernels_walk_rows_too_long_for_registers():
    run_python("import tests.support.with_device\n" + LONG_ROWS)


def test_a_prepared_layout_builds_its_tables_once():
    layout = bs.Layout(MASK, 2)
    first = bs.repeat(X, layout, (2, 1, 1))[1]
    with profile() as trace:
        again = bs.repeat(X, layout, [2, 1, 1])[1]
    assert again is first
    assert [e.name for e in trace.events() if e.cpu_parent is None and e.name.startswith("aten::")] == [
        "aten::index_select"
    ]


def test_a_layout_does_not_follow_changes_to_its_mask():
    mask = MASK.clone()
    layout = bs.Layout(mask, 2)
    mask.fill_(False)
    assert torch.equal(bs.to_dense(X, layout), bs.to_dense(X, LAYOUT))


def test_fresh_partners_do_not_pile_up():
    layout = bs.Layout(MASK, 2)
    for _ in range(2 * MOST_DERIVED):
        bs.repeat_interleave(X, layout, 1, keep=bs.Layout(MASK, 2))
    assert len(layout._derived) == MOST_DERIVED


def test_a_layout_first_used_in_inference_mode_still_trains():
    layout = bs.Layout(MASK, 2)
    with torch.inference_mode():
        bs.softmax(bs.matmul(X, layout, X, layout, layout), layout)
    x = X.clone().requires_grad_()
    bs.softmax(bs.matmul(x, layout, x, layout, layout), layout).sum().backward()


def test_split_and_merge_along_rows():
    parts, layout = bs.split(X, LAYOUT, 2, dim=1)
    assert torch.equal(bs.to_dense(parts, layout), bs.to_dense(X, LAYOUT).view(4, 2, 4))
    whole, layout = bs.merge(parts, layout, 2, dim=1)
    assert torch.equal(whole, X)
    assert torch.equal(layout.mask, MASK)


@pytest.mark.parametrize("outside", [-1, 4, 2**40])
def test_an_index_outside_the_tensor_reads_zero_and_writes_nothing(outside):
    assert not bs.gather(X, LAYOUT, 2, INDEX + outside, LAYOUT).any()
    assert not bs.scatter_reduce(X, LAYOUT, 2, INDEX + outside, LAYOUT).any()


ROUTE = bs.Route.of(torch.tensor([3, 0, 3, 1]), 4)
SWAP = torch.tensor([1, 0]).expand(4, 2, 2)
DIFFERENTIABLE = {
    "flow_pull": lambda x: bs.flow_pull(x, ROUTE),
    "flow_push": lambda x: bs.flow_push(x, ROUTE),
    "scatter": lambda x: bs.scatter(x, LAYOUT, 2, SWAP + 2 * LAYOUT.coordinates[:, 2, None, None], LAYOUT),
}


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_gradients_that_the_suite_does_not_ask_for(name):
    assert torch.autograd.gradcheck(DIFFERENTIABLE[name], X.double().requires_grad_())


WIDE = bs.Layout(torch.ones(2, 2, 3), 2)
REFUSALS = {
    "must be a power of two": lambda: bs.Layout(MASK, 12),
    r"\(batches, rows, columns\), not \(2, 2\)": lambda: bs.Layout(MASK[0], 2),
    "only 0 and 1": lambda: bs.Layout(MASK * 2, 2),
    r"pass Layout\(mask, block\)": lambda: bs.softmax(X, MASK),
    r"x has the shape \(3, 2, 2\), but .* needs \(4, 2, 2\)": lambda: bs.to_dense(X[:3], LAYOUT),
    "x is on meta, but its layout is on cpu": lambda: bs.to_dense(X.to("meta"), LAYOUT),
    "give three counts": lambda: bs.repeat(X, LAYOUT, (2, 1)),
    "keep has the shape": lambda: bs.repeat(X, LAYOUT, (2, 1, 1), keep=LAYOUT),
    "partitions=3 does not divide the 2 batches": lambda: bs.merge(X, LAYOUT, 3),
    "dim=0": lambda: bs.split(X, LAYOUT, 2, dim=0),
    r"range\(3\)": lambda: bs.Route.of(torch.tensor([3]), 3),
    "y is torch.float16": lambda: bs.matmul(X, LAYOUT, X.half(), LAYOUT, LAYOUT),
    "cannot be multiplied": lambda: bs.build_sparsity_layout_matmul(WIDE, WIDE),
    "int32 or int64": lambda: bs.gather(X, LAYOUT, 2, X, LAYOUT),
    "only along dim 1": lambda: bs.gather(X, LAYOUT, 1, INDEX.repeat(3, 1, 1), WIDE),
    "give 'sum' or 'none'": lambda: bs.scatter_reduce(X, LAYOUT, 2, INDEX, LAYOUT, "max"),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_an_error_says_what_is_wrong(message):
    with pytest.raises((ValueError, TypeError), match=message):
        REFUSALS[message]()
