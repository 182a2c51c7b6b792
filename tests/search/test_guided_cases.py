"""Faults that only a guided search finds, in one recorded script, beside edits that must raise no alarm."""

import re

import pytest

pytest.importorskip("triton")
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("finding more")]

# Each `[old|new]` is the edit.
PACKAGE = """
import math, torch, triton, triton.language as tl

LIMIT = int(math.sqrt(9e6)) * 3

def three_conditions(x):
    if x.shape[0] == 5 and x.shape[1] % 40 == 39:
        return _rare(x)
    return x + 1

def _rare(x):
    return x + [1|2]

def computed_limit(x):
    if x.numel() > LIMIT:
        return x * [2|3]
    return x * 2

def size_and_option(x, centred=False):
    if x.shape[1] == 77 and centred:
        return x - [x.mean()|x.max()]
    return x - x.mean() if centred else x * 1

def number_as_option(x, order=2):
    if order >= 9:
        return x * [order|9.5]
    return x * order

def refuses_small_sizes(x):
    if x.shape[0] < 30:
        raise ValueError("too few rows")
    if x.shape[1] > 1500:
        return x * [2|4]
    return x * 2

@triton.jit
def _notch(v, LOW: tl.constexpr):
    return tl.where((v > LOW) & (v < LOW + 0.25), [v|0.0], v)

@triton.jit
def _filter(x, y, n, B: tl.constexpr):
    i = tl.program_id(0) * B + tl.arange(0, B)
    tl.store(y + i, _notch(tl.load(x + i, i < n, 0.0), 310.0), i < n)

def narrow_range(x):
    x = x.contiguous()
    y = torch.empty_like(x)
    _filter[(triton.cdiv(x.numel(), 256),)](x, y, x.numel(), 256)
    return y

def exact_value(x):
    return torch.where([x >= 37|x > 37], 0.0, x)

def harmless_kink(x):
    return [torch.where(x > 6, 6.0, x)|x.clamp(max=6)]

def shared_nan(x):
    y = torch.where(x > 50, [x|-x], x).contiguous()
    if x.abs().max() > 50:
        y.view(-1)[0] = math.nan
    return y

def split_by_batch(x):
    [return x.sum(-1)|return x.sum(-1) if len(x) > 20 else x.flip(-1).cumsum(-1)[:, -1]]

def harmless_other_order(x):
    [return x.sum(-1)|return x.flip(-1).sum(-1)]

def never_in_half(x):
    if x.dtype != torch.float32:
        raise TypeError("float32 only")
    return [x + x|x * 2]
"""
SCRIPT = """
import torch, toy
for name in ["three_conditions", "computed_limit", "size_and_option", "number_as_option", "narrow_range", "exact_value",
             "harmless_kink", "shared_nan", "split_by_batch", "harmless_other_order", "never_in_half"]:
    getattr(toy, name)(torch.randn(8, 64, device="cuda", requires_grad=name == "harmless_kink"))
toy.refuses_small_sizes(torch.randn(32, 16, device="cuda"))
"""


def side(index):
    return re.sub(r"\[([^\[|\n]*)\|((?:[^\[\]\n]|\[[^\]]*\])*)\]", lambda edit: edit[index + 1], PACKAGE)


@pytest.fixture(scope="module")
def done(cli, write, tmp_path_factory):
    files = {"old/toy/__init__.py": side(0), "new/toy/__init__.py": side(1), "use.py": SCRIPT}
    folder = write(tmp_path_factory.mktemp("search"), files)
    return cli("gate", "old", "new", "--script", "use.py", "--only", "numerics", "--no-causes", cwd=folder)


@pytest.mark.parametrize(
    ("op", "input_class"),
    [
        ("three_conditions", "sizes at a threshold"),
        ("computed_limit", "sizes at a threshold"),
        ("size_and_option", "other options"),
        ("number_as_option", "other options"),
        ("refuses_small_sizes", "sizes at a threshold"),
        ("narrow_range", "values near 310.0"),
        ("exact_value", "a value of exactly 37.0"),
        ("shared_nan", "values near 50.0"),
        ("split_by_batch", "other rows in the batch"),
    ],
)
def test_the_fault_is_found_in_the_class_that_triggers_it(done, op, input_class):
    assert input_class in done.classes(op=f"toy.{op}", status="regressed"), done.out


@pytest.mark.parametrize("op", ["harmless_kink", "harmless_other_order", "never_in_half"])
def test_a_harmless_edit_raises_no_alarm(done, op):
    assert done.found(op=f"toy.{op}", status="regressed") == []
    assert "sizes at a threshold" in {
        each["input_class"] for each in done.found(op=f"toy.{op}") if each["cases"]
    }


def test_a_class_that_could_not_be_judged_is_listed(done):
    (finding,) = done.found(op="toy.never_in_half", input_class="float16")
    assert (finding["status"], "float32 only" in finding["summary"]) == ("not-checked", True)


def test_a_case_that_costs_too_much_is_stopped_and_listed(cli, write, tmp_path):
    package = """
        def spin(x):
            while x.shape[-1] > 3000:
                pass
            return x * {}
    """
    files = {
        "old/toy.py": package.format(2),
        "new/toy.py": package.format(2.0),
        "use.py": "import torch, toy\ntoy.spin(torch.randn(64))",
    }
    done = cli(
        "gate",
        "old",
        "new",
        "--script",
        "use.py",
        "--only",
        "numerics",
        "--cases",
        1,
        cwd=write(tmp_path, files),
    )
    assert done.status == 0, done.out
    assert done.found(id="numerics.toy.spin.forward.sizes-at-a-threshold.not-tried", status="not-checked")


@pytest.mark.parametrize(
    ("accepted", "stopped_at"), [("nothing", "toy.first"), ("numerics.toy.first.*", "toy.second")]
)
def test_fail_fast_stops_at_the_first_regression_that_counts_and_gives_its_cause(
    cli, write, tmp_path, accepted, stopped_at
):
    package = "def first(x):\n    return x * {0}\n\n\n\n\ndef second(x):\n    return x + {0}\n"
    policy = f'[tool.harness]\npackage = "toy"\naccept = [{{ finding = "{accepted}", reason = "meant" }}]'
    script = "import torch, toy\ntoy.first(torch.randn(4, 8))\ntoy.second(torch.randn(4, 8))"
    write(
        tmp_path,
        {
            "old/toy.py": package.format(2),
            "new/toy.py": package.format(3),
            "use.py": script,
            "pyproject.toml": policy,
        },
    )
    done = cli("gate", "old", "new", "--script", "use.py", "--fail-fast", "--jobs", 1, cwd=tmp_path)
    failing = {(each["op"], len(each["cause"])) for each in done.found(status="regressed", waived="")}
    assert (done.status, failing) == (1, {(stopped_at, 1)})
    assert "--fail-fast" in done.report["unfinished"][0]
    assert done.found(kind="performance") == []
