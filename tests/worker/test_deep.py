"""The stacking behind `--deep`, with a limit that a CPU can pass."""

from pathlib import Path

import pytest

import impl
from harness.cases import modes
from harness.cases.input_class import InputClass
from harness.cases.tensors import input_values
from harness.judge.observations import Side
from harness.judge.outcomes import judge_outputs
from harness.judge.reference import from_oracle
from harness.judge.reference_source import Oracle
from harness.judge.stacks import of_one_copy, worst_copy
from harness.judge.status import worst
from harness.search.mutators.stacking import copies_to_try
from harness.suite.loading import load_suites
from harness.worker import deep
from harness.worker.direct_call import describe_call
from harness.worker.messages import DirectCall, RunRequest
from harness.worker.session import Session
from harness.worker.wire import Packed
from tests.support.cases import make_case

LIMIT = 100_000


@pytest.mark.parametrize("name", ["scatter", "broadcast_add", "repeat", "layer_norm"])
def test_the_largest_tensor_just_passes_the_limit_and_is_judged(name, monkeypatch):
    suites, sizes = load_suites(), []
    session = Session(suites, suites.package("impl"), Path(impl.__file__).parents[1], "impl", "cpu", "")
    op, mapped = suites.ops[name], deep.tree_map_only
    monkeypatch.setattr(deep, "ELEMENTS", LIMIT)
    monkeypatch.setattr(
        deep,
        "tree_map_only",
        lambda kind, f, tree: mapped(kind, lambda t: sizes.append(t.numel()) or f(t), tree),
    )
    case = make_case(op, InputClass(mode=modes.DEEP), op.deep.args, 0)
    inputs = input_values(case)
    reference = of_one_copy(from_oracle(op, case, inputs, Oracle(op, suites)))
    outcome = worst_copy(
        deep.run_deep(session, RunRequest(Packed(case), inputs, reference.upstream)), reference
    )
    assert LIMIT < max(sizes) < 2 * LIMIT
    for aspect in ("forward", "backward")[: 1 + bool(reference.upstream)]:
        assert worst(judge_outputs(Side(outcome, reference), aspect)).state == "right"


GATHER = """
import torch, triton, triton.language as tl

@triton.jit
def kernel(x, chosen, out, WIDTH: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    at = row * WIDTH + tl.arange(0, WIDTH)
    tl.store(out + at, tl.load(x + at) * tl.load(chosen + row))

def keep(x, chosen):
    x, out = x.contiguous(), x.new_empty(x.shape)
    kernel[(x.shape[0],)](x, chosen, out, x.shape[1])
    return out
"""
SUITE = """
from hypothesis import strategies as st
from harness import Binding, Data, Deep, Floats, Op, lookup

args = {"x": Floats((3, 1024), grad=False, extremes=False, strided=False), "chosen": Data([1, 0, 1])}
keep = Op("keep", st.just(args), lambda x, chosen: x * chosen[:, None], dtypes=["float32"], deep=Deep(args, list(args)))
binding = Binding("toy")
binding.op("keep")(lambda x, chosen: lookup("toy.keep")(x, chosen))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("before", "after", "command", "input_class"),
    [
        (".to(tl.int64)", "", ["gate", "old", "new", "--no-causes"], modes.PRODUCTION),
        (".to(tl.int64)", "", ["check", "new", "--deep"], modes.PRODUCTION),
        ("(x.shape[0],)", "(min(x.shape[0], 300),)", ["gate", "old", "new", "--no-causes"], modes.STACKED),
    ],
)
def test_an_op_with_a_literal_tensor_is_stacked_without_a_gpu(
    cli, write, tmp_path, before, after, command, input_class
):
    pytest.importorskip("triton")
    write(tmp_path, {"old/toy.py": GATHER, "new/toy.py": GATHER.replace(before, after), "suite.py": SUITE})
    flags = ["--package", "toy", "--suite", "suite.py", "--only", "numerics", "--device", "cpu", "--cases", 1]
    done = cli(*command, *flags, cwd=tmp_path)
    assert (done.status, done.classes(status="regressed")) == (1, {input_class})


@pytest.mark.slow
def test_an_old_bug_in_the_deep_case_hides_no_cap(cli, write, tmp_path):
    pytest.importorskip("triton")
    old = GATHER.replace("tl.load(chosen + row)", "tl.minimum(tl.load(chosen + row), 1)")
    suite = SUITE.replace("Deep(args,", 'Deep(args | {"chosen": Data([2, 0, 1])},')
    new = old.replace("(x.shape[0],)", "(min(x.shape[0], 300),)")
    write(tmp_path, {"old/toy.py": old, "new/toy.py": new, "suite.py": suite})
    flags = [
        "--package=toy",
        "--suite=suite.py",
        "--only=numerics",
        "--device=cpu",
        "--cases=1",
        "--no-causes",
    ]
    done = cli("gate", "old", "new", *flags, cwd=tmp_path)
    assert (done.status, done.classes(status="regressed")) == (1, {modes.STACKED})


def test_stacking_takes_both_the_blocks_and_the_batches_past_a_number():
    # One batch of three blocks.
    assert copies_to_try(load_suites().ops["build_sparsity_layout"].deep, [2048]) == [2048 // 3 + 2, 2048 + 2]


def test_a_reproducer_never_runs_a_case_of_production_size():
    suites = load_suites()
    session = Session(suites, suites.package("impl"), Path(impl.__file__).parents[1], "impl", "cpu", "")
    op = suites.ops["swiglu"]
    case = make_case(op, InputClass(mode=modes.PRODUCTION), op.workload(rows=2**40, width=4096), 0)
    assert describe_call(session, case) == DirectCall()
