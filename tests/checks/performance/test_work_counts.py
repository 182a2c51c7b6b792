"""Without a GPU the gate judges counts: those that a GPU cannot hide fail it, and no others."""

import pytest
import torch

from harness.worker import best_config
from harness.worker.counters import OperatorCounter
from harness.worker.messages import KernelBuild
from harness.worker.work import WorkLog

KERNELS = """
import torch, triton, triton.language as tl

@triton.jit
def _matvec(w, x, out, M, K, ROWS: tl.constexpr, SPLIT: tl.constexpr, MODE: tl.constexpr):
    m = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    total = tl.zeros([ROWS], tl.float32)
    for start in range(tl.program_id(1) * 32, K, 32 * SPLIT):
        k = start + tl.arange(0, 32)
        tile = tl.load(w + m[:, None] * K + k, (m[:, None] < M) & (k < K), 0.0).to(tl.float32)
        total += tl.sum(tile * tl.load(x + k, k < K, 0.0), 1)
    if MODE == "atomic" or (MODE == "by split" and SPLIT > 1):
        tl.atomic_add(out + m, total, m < M)
    else:
        tl.store(out + tl.program_id(1) * M + m, total, m < M)

@triton.jit
def _fill(out, M):
    m = tl.program_id(0) * 16 + tl.arange(0, 16)
    tl.store(out + m, 0.0, m < M)

def _run(w, x, out, rows=16, split=1, mode="store"):
    _matvec[(triton.cdiv(len(w), rows), split)](w, x, out, *w.shape, rows, split, mode)
    return out

def _plain(w, x, rows=16):
    return _run(w, x, w.new_empty(len(w)), rows)

def _atomic(w, x, out=None, split=4):
    return _run(w, x, w.new_zeros(len(w)) if out is None else out, split=split, mode="atomic")

def _partial(w, x, split=4):
    return _run(w, x, w.new_empty(split, len(w), dtype=torch.float32), split=split).sum(0).to(w.dtype)

def _zeroed_by_kernel(w):
    out = w.new_empty(len(w))
    _fill[(triton.cdiv(len(w), 16),)](out, len(w))
    return out

def _tuned(w, x, *splits, zeroes="in a hook"):
    def hook(split):
        return (lambda args: args["out"].zero_()) if zeroes == "always in a hook" or split > 1 else None
    configs = [triton.Config({"SPLIT": s}, pre_hook=hook(s) if "hook" in zeroes else None) for s in splits]
    tuner = _tuners.setdefault((splits, zeroes), triton.autotune(configs, key=["M"])(_matvec))
    out = w.new_empty(len(w)) if "hook" in zeroes else w.new_zeros(len(w))
    tuner[lambda c: (triton.cdiv(len(w), 16), c["SPLIT"])](w, x, out, *w.shape, ROWS=16, MODE="by split")
    return out

_tuners = {}
"""
# By op: its old body, its new body, and the metrics that must fail.
ALL = {"launches", "allocations", "bytes_loaded", "bytes_stored"}
FILL = {"launches", "bytes_stored"}
CHANGES = {
    "smaller_tile": ("_plain(w, x, 32)", "_plain(w, x, 2)", set()),
    "reordered_configs": ("_tuned(w, x, 4, 1)", "_tuned(w, x, 1, 4)", set()),
    "two_reordered_tuners": (
        "_tuned(w, x, 2, 1), _tuned(w, x, 4, 1)",
        "_tuned(w, x, 1, 2), _tuned(w, x, 4, 1)",
        set(),
    ),
    "added_config": ("_tuned(w, x, 1)", "_tuned(w, x, 1, 2)", set()),
    "split_by_atomics": ("_plain(w, x)", "_atomic(w, x)", set()),
    "split_and_zeroed_by_kernel": ("_plain(w, x)", "_atomic(w, x, _zeroed_by_kernel(w))", set()),
    "split_by_autotuner": ("_plain(w, x)", "_tuned(w, x, 1, 4, zeroes='beforehand')", set()),
    "split_into_wide_sums_half": (
        "_plain(w, x)",
        "_atomic(w, x, w.new_zeros(len(w), dtype=torch.float32)).half()",
        set(),
    ),
    "split_into_partial_sums_half": ("_plain(w, x)", "_partial(w, x)", set()),
    "more_partial_sums": ("_partial(w, x, 2)", "_partial(w, x, 8)", set()),
    "no_longer_split": ("_atomic(w, x)", "_atomic(w, x, split=1)", set()),
    "needless_fill": ("_plain(w, x)", "_run(w, x, w.new_zeros(len(w)))", FILL),
    "needless_fill_in_every_config": ("_tuned(w, x, 1)", "_tuned(w, x, 1, zeroes='always in a hook')", FILL),
    "needless_atomics": ("_plain(w, x)", "_atomic(w, x, split=1)", FILL),
    "split_and_filled_twice": ("_plain(w, x)", "_atomic(w, x, w.new_zeros(len(w)).zero_())", FILL),
    "split_and_copied": ("_plain(w, x)", "_atomic(w, x).clone()", ALL - {"bytes_loaded"}),
    "needless_cast_half": (
        "_plain(w, x)",
        "_run(w, x, w.new_empty(len(w), dtype=torch.float32)).half()",
        ALL - {"bytes_loaded"},
    ),
    "copied_input": ("_plain(w, x)", "_plain(w.clone(), x)", ALL),
    "run_twice": ("_plain(w, x)", "_run(w, x, _plain(w, x))", ALL - {"allocations"}),
}


@pytest.fixture(scope="module")
def gated(cli, write, tmp_path_factory):
    pytest.importorskip("triton")
    script = (
        "import torch, toy\nw, x = torch.randn(40, 250, device='cuda'), torch.randn(250, device='cuda')\n"
    )
    files = {"old/toy/__init__.py": KERNELS, "new/toy/__init__.py": KERNELS, "use.py": script}
    for op, (old, new, _) in CHANGES.items():
        files["old/toy/__init__.py"] += f"def {op}(w, x):\n    return {old}\n"
        files["new/toy/__init__.py"] += f"def {op}(w, x):\n    return {new}\n"
        files["use.py"] += f"toy.{op}(w.half(), x.half())\n" if op.endswith("half") else f"toy.{op}(w, x)\n"
    flags = ["--script=use.py", "--only=performance", "--device=cpu", "--no-causes"]
    return cli("gate", "old", "new", *flags, cwd=write(tmp_path_factory.mktemp("counts"), files))


@pytest.mark.parametrize("op", CHANGES)
def test_only_work_that_a_gpu_cannot_hide_fails(gated, op):
    found = gated.found(op=f"toy.{op}", aspect="forward")
    statuses = {finding["measurement"]["metric"]: finding["status"] for finding in found}
    assert statuses.keys() == ALL
    assert {metric for metric, status in statuses.items() if status == "regressed"} == CHANGES[op][2]


def test_a_kernel_counts_each_byte_once_and_no_masked_lane(gated):
    found = [finding["measurement"] for finding in gated.found(op="toy.smaller_tile")]
    assert {each["metric"]: each["new"] for each in found} == {
        "bytes_loaded": 4 * (40 * 250 + 250),
        "bytes_stored": 4 * 40,
        "launches": 1,
        "allocations": 1,
    }


def test_reordering_configurations_changes_no_count(gated):
    for op in ("reordered_configs", "two_reordered_tuners", "added_config"):
        assert {finding["status"] for finding in gated.found(op=f"toy.{op}")} == {"same"}


def test_the_cost_of_splitting_is_shown_and_left_to_a_gpu(gated):
    found = gated.found(op="toy.split_by_atomics", status="inconclusive")
    assert {finding["measurement"]["metric"] for finding in found} == FILL
    assert all("splitting a reduction" in finding["summary"] for finding in found)


@pytest.mark.parametrize(
    ("call", "launches", "loaded", "stored"),
    [
        (lambda x: x * x, 1, 64, 64),
        (lambda x: x @ x.T, 1, 64, 64),
        (lambda x: x[:1].expand(8, 8).sum(), 1, 8, 1),
        (lambda x: x[0].unfold(0, 4, 1).sum(), 1, 8, 1),
        (lambda x: x[:, 0] + x[:, 1], 1, 16, 8),
        (lambda x: torch.neg(x[0], out=x[1]), 1, 8, 8),
        (lambda x: x[0].copy_(x[1]), 1, 8, 8),
        (lambda x: torch._foreach_neg_([x]), 1, 64, 64),
        (lambda x: x.contiguous().t_().unsqueeze_(0), 0, 0, 0),
        (lambda x: x.new_empty(0).set_(x), 0, 0, 0),
    ],
)
def test_an_operator_moves_the_distinct_elements_of_its_operands(call, launches, loaded, stored):
    x = torch.ones(8, 8)
    log = WorkLog()
    with OperatorCounter("cpu", log).watching():
        call(x)
    counts = log.total().counts
    assert (counts["launches"], counts["bytes_loaded"], counts["bytes_stored"]) == (
        launches,
        4 * loaded,
        4 * stored,
    )


@pytest.mark.parametrize(
    ("spills", "least", "builds"), [([0, 64], 0, 1), ([64, 0, 8], 0, 2), ([64, 8, 32], 8, 3)]
)
def test_configurations_are_compiled_until_one_does_not_spill(spills, least, builds):
    class Tuner:
        base_fn = sum

    places = []

    def build():
        selection = best_config.current()
        selection.choices[Tuner] = len(spills)
        places.append(selection.default)
        return {"sum": KernelBuild({"spills": spills[selection.default]})}

    assert (best_config.least_spills(build)["sum"].resources["spills"], len(places)) == (least, builds)


SPILLING = """
import torch, triton, triton.language as tl

@triton.autotune([triton.Config({{}}, num_warps=warps) for warps in {warps}], key=[])
@triton.jit
def _centre(x, out, n):
    at = tl.arange(0, 8192)
    values = tl.load(x + at, at < n, 0.0)
    tl.store(out + at, values - tl.sum(values) / n, at < n)

def centre(x):
    x = x.contiguous()
    out = torch.empty_like(x)
    _centre[(1,)](x, out, x.numel())
    return out
"""


@pytest.mark.slow
@pytest.mark.parametrize(("warps", "status"), [((8, 1), "same"), ((1,), "regressed")])
def test_spills_count_only_if_no_configuration_avoids_them(cli, write, tmp_path, warps, status):
    pytest.importorskip("triton")
    files = {
        "old/toy/__init__.py": SPILLING.format(warps=(1, 8)),
        "new/toy/__init__.py": SPILLING.format(warps=warps),
        "use.py": "import torch, toy\ntoy.centre(torch.randn(100, device='cuda'))",
    }
    flags = ["--script=use.py", "--cases=1", "--device=cpu", "--no-causes"]
    done = cli("gate", "old", "new", *flags, cwd=write(tmp_path, files))
    assert [f["status"] for f in done.found(kind="performance") if f["id"].endswith(".spills")] == [status]
