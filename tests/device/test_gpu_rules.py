"""One-line edits whose effect only a GPU's rules show. The gate must judge them as a GPU does."""

import pytest
import torch

pytest.importorskip("triton")
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("GPU faults")]

HOST_ARGUMENT = "at 1" if torch.cuda.is_available() else "`target`"  # Triton itself gives only its place.
HEAD = (
    "import torch\nimport triton\nimport triton.language as tl\nfrom triton.language.extra import libdevice\n"
)
TANH = """
@triton.autotune([triton.Config({"B": size}) for size in (64, 128)], key=["count"])
@triton.jit
def tanh(source, target, count, B: tl.constexpr):
    tl.static_assert(B < 256)
    lanes = tl.program_id(0) * B + tl.arange(0, B)
    wide = tl.load(source + lanes, lanes < count, 0).to(tl.float32)
    tl.store(target + lanes, libdevice.tanh(wide), lanes < count)

def op(x):
    y = torch.empty(x.shape, device=x.device, dtype=x.dtype)
    tanh[lambda meta: (-(-x.numel() // meta["B"]),)](x.contiguous(), y, x.numel())
    return y
"""
SUM_OF_ROWS = """
@triton.jit
def add_row(source, sums, mutex, width, B: tl.constexpr):
    lanes = tl.arange(0, B)
    row = tl.load(source + width * tl.program_id(0) + lanes, lanes < width, 0)
    tl.atomic_add(sums + lanes, row)

def op(x):
    B = triton.next_power_of_2(x.shape[1])
    sums, mutex = x.new_zeros(B), torch.zeros((), dtype=torch.int32, device=x.device)
    add_row[(len(x),)](x.contiguous(), sums, mutex, x.shape[1], B)
    return sums[: x.shape[1]]
"""
SQUARES = """
@triton.jit
def squares(source, target, count):
    so_far = tl.full((), 0, tl.float32)
    for at in range(count):
        value = tl.load(source + at).to(so_far.dtype)
        so_far += value * value
    tl.store(target, so_far)

def op(x):
    y = x.new_empty(())
    squares[(1,)](x.contiguous(), y, x.numel())
    return y
"""
SQUARE_MATRIX = """
@triton.jit
def square(source, target):
    cells = 16 * tl.arange(0, 16)[:, None] + tl.arange(0, 16)
    matrix = tl.load(source + cells)
    tl.store(target + cells, tl.dot(matrix, matrix, input_precision="ieee"))

def op(x):
    y = x.new_empty(16, 16)
    square[(1,)](x.contiguous(), y)
    return y
"""
OPS = {
    TANH: ("x.tanh()", [(1, 1), (3, 50)], ["float32", "float16"]),
    SUM_OF_ROWS: ("x.sum(0)", [(5, 9)], ["float32"]),
    SQUARES: ("(x * x).sum()", [(1, 600)], ["bfloat16"]),
    SQUARE_MATRIX: ("x @ x", [(16, 16)], ["float32"]),
}
ATOMIC = "tl.atomic_add(sums + lanes, row)"
PLAIN = "tl.store(sums + lanes, row + tl.load(sums + lanes))"
LOCKED = f"while tl.atomic_cas(mutex, 0, 1) != 0:\n        pass\n    {PLAIN}\n    tl.debug_barrier()\n    tl.atomic_xchg(mutex, 0)"
FAULTS = {
    "narrow_sum": (SQUARES, "0, tl.float32", "0, tl.bfloat16", "relative error"),
    "lost_update": (SUM_OF_ROWS, ATOMIC, PLAIN, "has a race, on `sums`"),
    "tf32": (SQUARE_MATRIX, ', input_precision="ieee"', "", "relative error 0.00"),
    "count_of_one": (TANH, "< count, 0", "< count.to(tl.int64), 0", "'int' object has no attribute 'to'"),
    "float_grid": (TANH, "// meta", "/ meta", "cannot be interpreted as an integer"),
    "host_output": (TANH, "device=x.device, ", "", f"{HOST_ARGUMENT}) cannot be accessed"),
    "half_libdevice": (TANH, ".to(tl.float32)", "", "CompilationError"),
    "option_twice": (TANH, "y, x.numel())", "y, x.numel(), num_warps=2)", "multiple values"),
}
HARMLESS = {
    "other_order": (
        SUM_OF_ROWS,
        "width * tl.program_id(0)",
        "width * (tl.num_programs(0) - tl.program_id(0) - 1)",
    ),
    "dropped_config": (TANH, "(64, 128)", "(64, 128, 256)"),
    "flag_put_back": (
        TANH,
        "    return y",
        "    was = torch.backends.cuda.matmul.allow_tf32\n    torch.backends.cuda.matmul.allow_tf32 = True\n    torch.backends.cuda.matmul.allow_tf32 = was\n    return y",
    ),
    "lock": (SUM_OF_ROWS, ATOMIC, LOCKED),
}


@pytest.fixture(scope="module")
def gated(cli, write, tmp_path_factory):
    files = {"old/toy/__init__.py": "", "new/toy/__init__.py": ""}
    suite = "from hypothesis import strategies as st\nfrom harness import *\nbinding = Binding('toy')\n"
    for name, (source, before, after, *_) in (FAULTS | HARMLESS).items():
        assert before in source
        files[f"old/toy/{name}.py"] = HEAD + source
        files[f"new/toy/{name}.py"] = HEAD + source.replace(before, after)
        oracle, shapes, dtypes = OPS[source]
        cases = f"st.sampled_from([{{'x': Floats(shape, grad=False)}} for shape in {shapes}])"
        suite += f"{name} = Op({name!r}, {cases}, lambda x: {oracle}, dtypes={dtypes})\n"
        suite += f"binding.op({name!r})(lambda x: lookup('toy.{name}.op')(x))\n"
    folder = write(tmp_path_factory.mktemp("edits"), files | {"suite.py": suite})
    return cli(
        "gate",
        "old",
        "new",
        "--suite",
        "suite.py",
        "--cases",
        2,
        "--only",
        "numerics",
        "--no-causes",
        cwd=folder,
    )


@pytest.mark.parametrize("op", FAULTS)
def test_the_fault_is_named(gated, op):
    if op == "lost_update" and gated.report["run"]["device"] == "cuda":
        pytest.skip("a GPU shows a race only by its result")
    assert gated.status == 1
    assert FAULTS[op][3] in " ".join(finding["summary"] for finding in gated.found(op=op, status="regressed"))


def test_ops_with_other_errors_get_entries_of_their_own(gated):
    assert "as an integer" in gated.words and "multiple values" in gated.words


@pytest.mark.parametrize("op", HARMLESS)
def test_the_harmless_edit_passes(gated, op):
    tried = [each for each in gated.found(op=op, aspect="forward") if not each["id"].endswith(".not-tried")]
    assert {finding["status"] for finding in tried} <= {"same", "changed"}
    assert gated.found(op=op, input_class="ordinary") and not gated.found(op=op, status="regressed")
