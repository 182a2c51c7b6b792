"""The gate says how much of a change ran, and goes after the rest."""

import pytest

from harness.changes.coverage import Coverage
from harness.changes.marks import AT_IMPORT, Mark
from harness.targets.release import Release

SOURCE = """
import math

LIMIT = 4

def halve(x, exact=False):
    "Half."
    if exact:
        x = x.double()
    y = x / 2
    return y

class Layer:
    def forward(self, x):
        return max(x,
                   LIMIT)
"""


def changed(write, folder, before, after):
    assert SOURCE.count(before) == 1
    write(folder, {"old/toy.py": SOURCE, "new/toy.py": SOURCE.replace(before, after)})
    return Coverage(*(Release("toy", "", "1", folder / side, "toy") for side in ("old", "new")))


@pytest.mark.parametrize(
    ("before", "after", "lines"),
    [
        ('"Half."', '"""One half."""  # Exactly.', []),
        ("max(x,\n                   LIMIT)", "max( x, LIMIT )", []),
        ("import math", "import math\n__version__ = '2'", []),
        ("x / 2", "x * 0.5", [("halve", 10)]),
        ("exact=False", "exact=True", [("halve", 6)]),
        ("    y = x / 2", "        y = x / 2", [("halve", 10)]),
        ("    y = x / 2\n", "", [("halve", 10)]),
        ("   LIMIT)", "   LIMIT + 1)", [("Layer.forward", 15)]),
        ("LIMIT = 4", "LIMIT = 5", [("<module>", 4)]),
    ],
)
def test_what_counts_as_a_change(write, tmp_path, before, after, lines):
    assert [(each.symbol, each.line) for each in changed(write, tmp_path, before, after).changes] == lines


@pytest.mark.parametrize(
    ("before", "after", "at_import", "in_a_call"),
    [("exact=False", "exact=True", 6, 8), ("LIMIT = 4", "LIMIT = 5", 4, 15)],
)
def test_an_import_alone_checks_no_signature_and_no_constant(
    write, tmp_path, before, after, at_import, in_a_call
):
    found = changed(write, tmp_path, before, after)
    imported = Mark("toy.py", at_import, AT_IMPORT)
    assert [each.lines for each in found.unchecked({imported}, False, ())] == [[at_import]]
    assert found.unchecked({imported, Mark("toy.py", in_a_call)}, False, ()) == []


KERNEL = """
import torch, triton, triton.language as tl

@triton.jit
def twice(v):
    same = v
    return same * 2

@triton.jit
def kernel(x, out, n, NEGATE: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    v = twice(tl.load(x + at, at < n, 0.0))
    if NEGATE:
        v = -v
    if n < 0:
        tl.store(out, 1.0)
    tl.store(out + at, v, at < n)

def double(x, negate=False):
    x = x.contiguous()
    out = torch.empty_like(x)
    kernel[(triton.cdiv(x.numel(), 256),)](x, out, x.numel(), negate, 256)
    return out

def unused(x):
    return x + 1
"""
SUITE = """
from harness import Binding, Op, lookup
from harness.strategies import alike, shapes

double = Op("double", alike(["x"], shapes(), grad=False), lambda x: 2 * x, dtypes=["float32"])
binding = Binding("toy")
binding.op("double")(lambda x: lookup("toy.double")(x, 0))  # Unlike False, an integer is never varied.
"""


@pytest.fixture
def gate(cli, write, tmp_path):
    pytest.importorskip("triton")

    def run(edits, *flags, policy="warn"):
        new = KERNEL
        for before, after in edits.items():
            assert new.count(before) == 1
            new = new.replace(before, after)
        files = {"old/toy/__init__.py": KERNEL, "new/toy/__init__.py": new, "suite.py": SUITE}
        files["use.py"] = "import torch, toy\ntoy.double(torch.randn(4, 8, device='cuda'))"
        files["both.py"] = files["use.py"] + "\ntoy.double(torch.randn(6, 9, device='cuda'), negate=True)"
        write(tmp_path, files | {"pyproject.toml": f'[tool.harness]\nunchecked = "{policy}"'})
        return cli("gate", "old", "new", "--only", "numerics,api", "--cases", 1, *flags, cwd=tmp_path)

    return run


@pytest.mark.slow
def test_the_lines_that_never_ran_are_named_and_fail_a_strict_policy(cli, gate, write, tmp_path):
    edits = {
        "same = v": "same = (v, v)[0]",
        "v = -v": "v = -2 * v",
        "(out, 1.0)": "(out, 2.0)",
        "x + 1": "x + 2",
    }
    done = gate(edits, "--suite", "suite.py")
    on_gpu = done.report["run"]["device"] == "cuda"  # There, both arms of a branch in the IR count.
    count = f"{1 + on_gpu} of 4 changed lines ran"
    assert [(each["file"], each["symbol"], each["lines"]) for each in done.report["unchecked"]] == [
        ("toy/__init__.py", "kernel", [14] if on_gpu else [14, 16]),
        ("toy/__init__.py", "unused", [26]),
    ]
    assert (done.status, done.out.startswith("PASSED  "), f"{count}." in done.words) == (0, True, True)
    for form in ("markdown", "html", "annotations", "junit"):
        assert count in cli("report", done.folder, "--format", form).out
    write(tmp_path, {"pyproject.toml": '[tool.harness]\nunchecked = "fail"'})
    assert cli("gate", "--report", done.folder, cwd=tmp_path).status == 3


@pytest.mark.parametrize(("policy", "status"), [("warn", 0), ("fail", 3)])
def test_with_no_suite_every_changed_line_is_unchecked(gate, policy, status):
    done = gate({"same * 2": "same * 3"}, policy=policy)
    assert (done.status, [each["lines"] for each in done.report["unchecked"]]) == (status, [[7]])


WIDE = "    out = torch.empty_like(x)\n"
GRID = "kernel[(triton.cdiv(x.numel(), 256),)]"


BEYOND = {
    "a wide row": (
        {WIDE: "    if x.shape[1] > 5 * 1024:\n        return -x\n" + WIDE},
        "sizes at a threshold",
        "numerics",
    ),
    "a wide row under an option": (
        {"v = -v": "v = tl.where(at < 3000, -v, v)"},
        "sizes at a threshold",
        "numerics",
    ),
    "32-bit offsets": ({".to(tl.int64)": ""}, "addresses past 2^31 elements", "memory"),
    "a tall grid": (
        {GRID: "kernel[(1, triton.cdiv(x.numel(), 256))]", "program_id(0)": "program_id(1)"},
        "addresses past 2^31 elements",
        "numerics",
    ),
    "an older card": (
        {WIDE: "    if torch.cuda.get_device_capability() < (8, 0):\n        return -x\n" + WIDE},
        "on sm_75",
        "numerics",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "driver"),
    [
        ("a wide row", "--suite=suite.py"),
        ("a wide row under an option", "--script=both.py"),
        ("32-bit offsets", "--suite=suite.py"),
        ("a tall grid", "--script=use.py"),
        ("an older card", "--script=use.py"),
    ],
)
def test_a_fault_beyond_the_ordinary_cases_is_reached(gate, fault, driver):
    edits, input_class, kind = BEYOND[fault]
    done = gate(edits, driver, "--device", "cpu", "--no-causes")
    assert (done.status, {(f["input_class"], f["kind"]) for f in done.found(status="regressed")}) == (
        1,
        {(input_class, kind)},
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "edit",
    [{"v = -v": "v = -2 * v"}, {"tl.store(out + at, v,": "tl.store(out + at, 2 * v if NEGATE else v,"}],
)
def test_an_option_that_changed_code_branches_on_is_tried(gate, edit):
    done = gate(edit, "--script", "use.py")
    (finding,) = done.found(status="regressed")
    assert (finding["input_class"], finding["cause"][0]["symbol"], done.report["unchecked"]) == (
        "other options",
        "kernel",
        [],
    )
