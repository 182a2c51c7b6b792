"""Faults that show only at sizes which neither a strategy nor a script has."""

import pytest

from harness import Floats
from harness.cases import modes
from harness.cases.input_class import ONE_LONG_SIZE, InputClass
from harness.search.mutators import production
from harness.suite.loading import load_suites
from harness.targets.index import Index
from harness.targets.install import install_target
from harness.targets.spec import parse_target
from harness.trial.execute import WorkerGroup
from harness.trial.run import run_trial
from harness.worker.process import Pool
from tests.support.cases import make_case


def test_an_empty_tensor_has_no_production_size():
    assert [len(list(production.scaled_up({"x": Floats((3, rows, 8))}))) for rows in (0, 5)] == [0, 2]


@pytest.fixture
def gate_of_a_call(cli, write, tmp_path):
    """Gates two sources of a package with kernels, driven by a script that makes this one call."""
    pytest.importorskip("triton")

    def gate(old, new, call, *more):
        files = {
            "old/toy/__init__.py": old,
            "new/toy/__init__.py": new,
            "use.py": f"import torch, toy\n{call}",
        }
        flags = ["--script=use.py", "--only=numerics", "--cases=1", "--device=cpu", *more]
        return cli("gate", "old", "new", *flags, cwd=write(tmp_path, files))

    return gate


SUMS = """
import torch, triton, triton.language as tl

@triton.jit
def kernel(x, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + tl.program_id(0), tl.sum(tl.load(x + at, at < n)))

def total(x):
    x = x.contiguous().float()
    out = x.new_empty({parts})
    kernel[(triton.cdiv(x.numel(), 16),)](x, out, x.numel(), 16)
    return out.sum()
"""


@pytest.mark.slow
def test_an_old_masked_load_does_not_hide_a_new_stray_write(gate_of_a_call):
    old = SUMS.format(parts="triton.cdiv(x.numel(), 16)")
    new = SUMS.format(parts="max(x.numel() // 16, 1)")
    done = gate_of_a_call(old, new, "toy.total(torch.randn(64, device='cuda'))", "--no-causes")
    assert "writes out of bounds" in {f["new"]["fault"] for f in done.found(status="regressed")}


COLUMNS = """
import torch, triton, triton.language as tl

@triton.jit
def kernel(x, out, row_stride, column_stride, width, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, BLOCK){cast}
    tl.store(out + row, tl.sum(tl.load(x + row * row_stride + column * column_stride, column < width, 0.0)))

def row_sums(x):
    out = x.new_empty(len(x))
    kernel[(len(x),)](x, out, *x.stride(), x.shape[1], triton.next_power_of_2(x.shape[1]))
    return out
"""


@pytest.mark.slow
def test_a_32_bit_column_is_found_where_its_stride_is_long(gate_of_a_call):
    old = COLUMNS.format(cast=".to(tl.int64)")
    new = COLUMNS.format(cast="")
    done = gate_of_a_call(old, new, "toy.row_sums(torch.randn(4, 8, device='cuda'))")
    (finding,) = done.found(status="regressed")
    assert (finding["input_class"], finding["cause"][0]["proven"]) == (
        "input transposed, addresses past 2^31 elements",
        True,
    )


FOUR_SIZES = """
from hypothesis import strategies as st
from harness import Binding, Floats, Op, lookup

double = Op("double", st.just({"x": Floats((3, 2, 5, 8))}), lambda x: 2 * x, dtypes=["float32"])
binding = Binding("toy")
binding.op("double")(lambda x: lookup("toy.double")(x))
"""


def gate_of_four_sizes(cli, write, folder, source, old, new, suite=FOUR_SIZES):
    files = {"old/toy.py": source.format(old), "new/toy.py": source.format(new), "suite.py": suite}
    flags = ["--package=toy", "--suite=suite.py", "--only=numerics", "--cases=1", "--no-causes"]
    return cli("gate", "old", "new", *flags, cwd=write(folder, files))


@pytest.mark.slow
def test_a_cap_on_the_smallest_of_four_sizes_is_found(cli, write, tmp_path):
    source = "def double(x):\n    out = x + x\n{}    return out\n"
    done = gate_of_four_sizes(cli, write, tmp_path, source, "", "    out[:, 100:] = 0\n")
    assert done.classes(status="regressed") == {"sizes at a threshold"}


WRONG_GRADIENT = """
def double(x):
    out = x + x.detach()
    {}
    return out
"""


@pytest.mark.slow
def test_an_old_bug_in_the_backward_pass_hides_no_cap_in_the_forward_pass(cli, write, tmp_path):
    done = gate_of_four_sizes(cli, write, tmp_path, WRONG_GRADIENT, "pass", "out[100:] = 0")
    found = {(each["input_class"], each["aspect"]) for each in done.found(status="regressed")}
    assert found == {("sizes at a threshold", "forward")}


GUARDED = """
def double(x):
    out = x + x
    if len(x) in (40000, 50000, 60000):
        return out
    if 0 < len(x) - 9000 < 9:
        {}
    return out
"""


@pytest.mark.slow
def test_a_number_in_changed_code_does_not_crowd_out_the_one_that_guards_it(cli, write, tmp_path):
    done = gate_of_four_sizes(cli, write, tmp_path, GUARDED, "pass", "out[512:] = 0")
    assert done.classes(status="regressed") == {"sizes at a threshold"}


IN_PAIRS = """
def double(x):
    if x.shape[-1] % 2:
        raise ValueError("the width must be even")
    out = x + x
    {}
    return out
"""


@pytest.mark.slow
def test_a_width_that_must_be_even_gets_past_a_cap(cli, write, tmp_path):
    done = gate_of_four_sizes(cli, write, tmp_path, IN_PAIRS, "pass", "out[..., 1024:] = 0")
    assert done.classes(status="regressed") == {"sizes at a threshold"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "least"), [("def double(x):\n    out = x + x\n    {}\n    return out", 1), (IN_PAIRS, 2)]
)
def test_the_least_sizes_that_the_old_release_takes_are_tried(cli, write, tmp_path, source, least):
    done = gate_of_four_sizes(cli, write, tmp_path, source, "pass", f"out = out * (x.numel() > {least})")
    assert {each["case_text"] for each in done.found(status="regressed")} == {f"x=float32[1, 1, 1, {least}]"}


WRONG_BUT_FOR_MATRICES = """
def double(x):
    out = x + (x if x.dim() == 2 else x.detach())
    {}
    return out
"""


@pytest.mark.slow
def test_an_old_bug_in_every_ordinary_gradient_hides_no_cap_in_the_others(cli, write, tmp_path):
    suite = FOUR_SIZES.replace("dtypes=", 'classes={"2-D": st.just({"x": Floats((3, 8))})}, dtypes=')
    cap = "out = out.detach() + 0 * x if len(x) > 100 else out"
    done = gate_of_four_sizes(cli, write, tmp_path, WRONG_BUT_FOR_MATRICES, "pass", cap, suite)
    found = {(each["input_class"], each["aspect"]) for each in done.found(status="regressed")}
    assert found == {("sizes at a threshold", "backward")}


SCALED_COLUMNS = """
import torch, triton, triton.language as tl

@triton.jit
def kernel(x, weight, out, width, BLOCK: tl.constexpr):
    column = tl.program_id(0){cast} * BLOCK + tl.arange(0, BLOCK)
    at = tl.program_id(1).to(tl.int64) * width + column
    inside = column < width
    tl.store(out + at, tl.load(x + at, inside, 0.0) * tl.load(weight + column, inside, 0.0), inside)

def scale(x, weight):
    x = x.contiguous()
    out = torch.empty_like(x)
    kernel[(triton.cdiv(x.shape[1], 32), len(x))](x, weight.contiguous(), out, x.shape[1], 32)
    return out
"""


@pytest.mark.slow
def test_a_32_bit_count_of_columns_is_found(gate_of_a_call):
    old = SCALED_COLUMNS.format(cast=".to(tl.int64)")
    new = SCALED_COLUMNS.format(cast="")
    done = gate_of_a_call(
        old, new, "toy.scale(torch.randn(4, 8).cuda(), torch.randn(8).cuda())", "--no-causes"
    )
    assert done.classes(status="regressed") == {"one long size, addresses past 2^31 elements"}


ROW_BY_ROW = """
import torch, triton, triton.language as tl

@triton.jit
def kernel(x, n, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + at, {}, at < n)

def double(x):
    out = x.clone(memory_format=torch.contiguous_format)
    for row in range(len(out)):
        out[row].neg_().neg_()
    kernel[(triton.cdiv(x.numel(), 256),)](out, x.numel(), 256)
    return out
"""


@pytest.mark.slow
def test_a_python_loop_over_a_production_size_is_no_hang(gate_of_a_call):
    load = "tl.load(x + at, at < n, 0.0)"
    old = ROW_BY_ROW.format(f"2 * {load}")
    new = ROW_BY_ROW.format(f"{load} * 2")
    done = gate_of_a_call(old, new, "toy.double(torch.randn(4, 8, device='cuda'))")
    assert done.status == 0
    assert any("too many operators" in each["summary"] for each in done.found(status="not-checked"))


PERSISTENT = """
import torch, triton, triton.language as tl

@triton.jit
def kernel(x, out, rows, width, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for row in range(rows):
        total += tl.load(x + {row} * width + column, column < width, 0.0)
    tl.store(out + column, total, column < width)

def column_sums(x):
    out = x.new_empty(x.shape[1])
    kernel[(1,)](x.contiguous(), out, *x.shape, triton.next_power_of_2(x.shape[1]))
    return out
"""


@pytest.mark.slow
def test_a_32_bit_offset_is_found_in_the_last_turn_of_a_long_loop(gate_of_a_call):
    old = PERSISTENT.format(row="tl.cast(row, tl.int64)")
    new = PERSISTENT.format(row="row")
    done = gate_of_a_call(old, new, "toy.column_sums(torch.randn(4, 8, device='cuda'))", "--no-causes")
    assert done.classes(status="regressed") == {"addresses past 2^31 elements"}


@pytest.mark.slow
def test_impl_normalises_a_row_past_the_limit_in_bounds():
    pytest.importorskip("triton")
    suites = load_suites()
    release = install_target(parse_target("impl", suites.declared_targets), suites, Index())
    width = 5 * 2**29
    args = {"x": Floats((1, width)), "weight": Floats((width,)), "eps": 1e-6}
    input_class = InputClass(ONE_LONG_SIZE, mode=modes.PRODUCTION, form="Triton kernels")
    with Pool(suites.paths, "cpu") as pool:
        case = make_case(suites.ops["rms_norm"], input_class, args, seed=0)
        trial = run_trial(suites, WorkerGroup([pool.worker(release)]), case)
    assert trial.emulated
    assert [each.status for each in trial.results.values()] == ["same", "same"]
