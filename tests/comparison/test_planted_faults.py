"""One comparison of a package in which each op has been given a fault of its own kind."""

import re

import pytest

from harness.explain.hunks import HunkDiff

pytest.importorskip("triton")
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("faults")]

HEAD = """
import ctypes, os, random, time
import torch, triton, triton.language as tl

@triton.jit
def twice(x, y, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, 2 * tl.load(x + at, at < count), at < count)

def launch(kernel, x, y, count=None, **options):
    count = x.numel() if count is None else count
    kernel[lambda meta: [triton.cdiv(count, meta["BLOCK"])]](x.contiguous(), y, count, **options)
    return y

def fresh(x, make=torch.empty):
    return make(x.shape, dtype=x.dtype, device=x.device)

KEPT = {}
"""
TUNED = """
@triton.autotune([triton.Config({{"BLOCK": 16}}), triton.Config({{"BLOCK": 64}})], key=[], {reset})
@triton.jit
def {name}_kernel(x, y, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * {step} + tl.arange(0, BLOCK)
    tl.atomic_add(y + at, 2 * tl.load(x + at, at < count), at < count)
"""
RESET = 'reset_to_zero=["y"]'
GOOD = "launch(twice, x, fresh(x), BLOCK=64)"
# The op, its body before and after, and the finding that must come of it.
FAULTS = {
    "stride": (GOOD, "launch(twice, x.as_strided(x.shape, fresh(x).stride()) if x.mT.is_contiguous() else x, fresh(x), BLOCK=64)", "numerics.stride_.forward.input-transposed"),
    "unfilled": ("fresh(x, torch.zeros).add_(x, alpha=2)", "fresh(x).add_(x, alpha=2)", "memory.unfilled_.forward.ordinary.reads-uninitialised-memory"),
    "overrun": (GOOD, "launch(twice, x, fresh(x), x.numel() + 1, BLOCK=64)", "memory.overrun_.forward.ordinary.writes-out-of-bounds"),
    "clobber": ("2 * x", "(2 * x, x.is_contiguous() and x.zero_())[0]", "memory.clobber_.forward.ordinary.overwrites-its-input"),
    "jitter": ("2 * x", "2 * x + random.random()", "numerics.jitter_.forward.ordinary.varies-from-run-to-run"),
    "leak": ("2 * x", "KEPT.setdefault((x.shape, x.dtype), fresh(x)).copy_(2 * x)", "numerics.leak_.forward.a-second-call-before-the-first-is-used"),
    "widened": ("2 * x", "2 * x.float()", "numerics.widened_.forward.float16.dtype"),
    "rounded": ("2 * x", "(2 * x.half()).to(x.dtype)", "numerics.rounded_.forward.ordinary"),
    "clamped": ("2 * x", "2 * x.clamp(-100, 100)", "numerics.clamped_.forward.large-values"),
    "refusal": ("2 * x", "2 * x if x.is_contiguous() else int('contiguous')", "numerics.refusal_.forward.input-sliced"),
    "segfault": ("2 * x", "ctypes.string_at(0) if x.storage_offset() else 2 * x", "numerics.segfault_.forward.input-offset"),
    "exit": ("2 * x", "os._exit(0) if x.storage_offset() else 2 * x", "numerics.exit_.forward.input-offset"),
    "config": ("launch(config_kernel, x, fresh(x, torch.zeros))",) * 2 + ("numerics.config_.forward.other-autotune-configurations",),
    "tuning": ("launch(tuning_kernel, x, fresh(x, torch.zeros))",) * 2 + ("numerics.tuning_.forward.the-call-that-autotunes",),
}  # fmt: skip
HARMLESS = {"rewrite": ("2 * x", "(x / 3) * 6"), "fix": ("3 * x", "2 * x"), "old_bug": ("3 * x", "x * 3")}
SUITE = """
from hypothesis import strategies as st
from harness import Binding, Floats, Op, lookup

binding = Binding("toy")
cases = st.tuples(st.integers(2, 5), st.integers(9, 40)).map(lambda shape: dict(x=Floats(shape, grad=False)))
for name in NAMES:
    globals()[name] = Op(name, cases, lambda x: 2 * x, dtypes=["float32", "float16"])
    binding.op(name)(lambda x, name=name: lookup("toy." + name)(x))
"""


def source(side):
    kernels = TUNED.format(name="config", reset=RESET, step=["BLOCK", "64"][side])
    kernels += TUNED.format(name="tuning", reset=[RESET, ""][side], step="BLOCK")
    return (
        HEAD
        + kernels
        + "".join(f"\ndef {op}_(x):\n    return {each[side]}\n" for op, each in (FAULTS | HARMLESS).items())
    )


@pytest.fixture(scope="module")
def arguments(write, tmp_path_factory):
    names = repr([f"{op}_" for op in FAULTS | HARMLESS])
    files = {
        "old/toy/__init__.py": source(0),
        "new/toy/__init__.py": source(1),
        "suite.py": SUITE.replace("NAMES", names),
    }
    folder = write(tmp_path_factory.mktemp("planted"), files)
    return [folder / "old", folder / "new", "--suite", folder / "suite.py", "--only", "numerics"]


@pytest.fixture(scope="module")
def compared(cli, arguments):
    return cli("gate", *arguments)


@pytest.mark.parametrize("op", FAULTS)
def test_the_fault_is_found_and_traced_to_its_function(compared, op):
    (finding,) = compared.found(id=FAULTS[op][2])
    assert finding["status"] == "regressed"
    assert [(cause["symbol"], cause["proven"]) for cause in finding["cause"]] in (
        [(f"{op}_", True)],
        [(f"{op}_kernel", True)],
    )


def test_harmless_edits_fixes_and_old_bugs_are_no_regressions(compared):
    assert compared.status == 1
    assert {f["op"] for f in compared.found(status="regressed")} == {f"{op}_" for op in FAULTS}
    statuses = [compared.found(id=f"numerics.{op}_.forward.ordinary")[0]["status"] for op in HARMLESS]
    assert statuses == ["changed", "fixed", "same"]


def test_a_gate_looks_for_old_bugs_only_when_asked(cli, arguments):
    done = cli("gate", *arguments, "--op", f"{list(HARMLESS)[-1]}_", "--cases", 1, "--full")
    assert (done.status, "ordinary" in done.classes(status="pre-existing")) == (0, True)


def test_merged_shards_have_the_findings_of_a_whole_run(cli, arguments):
    some = [*arguments, "--op", "clamped_", "--op", "stride_", "--op", "fix_", "--seed", 7]
    whole, *shards = (
        cli("compare", *some, *extra) for extra in (["--jobs", 2], ["--shard", "1/2"], ["--shard", "2/2"])
    )
    merged = cli("merge", *(shard.folder for shard in shards))
    assert {f["id"]: f for f in merged.found()} == {f["id"]: f for f in whole.found()}
    assert "Shard 1 of 2 is missing" in cli("merge", shards[1].folder).words


def test_a_budget_that_is_too_small_is_no_pass(cli, arguments):
    done = cli("gate", arguments[0], arguments[0], *arguments[2:], "--budget", 0.01)
    assert (done.status, done.report["verdict"]) == (3, "incomplete")


def test_a_kernel_that_does_not_compile_is_wrong(cli, write, tmp_path):
    good = HEAD + f"def op(x):\n    return {GOOD}\n"
    bad = good.replace("    tl.store(y", "    if count > 0:\n        at = at.to(tl.int64)\n    tl.store(y")
    files = {
        "old/toy/__init__.py": good,
        "new/toy/__init__.py": bad,
        "suite.py": SUITE.replace("NAMES", "['op']"),
    }
    write(tmp_path, files)
    flags = ["--suite", tmp_path / "suite.py", "--only", "numerics", "--cases", 1, "--device", "cpu"]
    for done in (
        cli("gate", tmp_path / "old", tmp_path / "new", *flags),
        cli("check", tmp_path / "new", *flags),
    ):
        (finding,) = done.found(id="numerics.op.forward.ordinary", status="regressed")
        assert (done.status, "CompilationError" in finding["summary"]) == (1, True)
        assert bool(re.search(r"toy/__init__.py:\d+, twice", done.words)) == bool(done.report["old"])
    assert "1 kernel compiled for sm_90" in cli("check", tmp_path / "old", *flags).words


def test_a_memory_fault_is_traced_in_a_call_that_raises_in_both_releases(cli, write, tmp_path):
    body = "def half_(x):\n    launch(twice, x, fresh(x), x.numel() + {}, BLOCK=64)\n    raise KeyError\n"
    files = {f"{side}/toy/__init__.py": HEAD + body.format(past) for past, side in enumerate(["old", "new"])}
    write(tmp_path, files | {"suite.py": SUITE.replace("NAMES", "['half_']")})
    sides = tmp_path / "old", tmp_path / "new"
    compared = cli("compare", *sides, "--suite", tmp_path / "suite.py", "--only", "numerics", "--cases", 1)
    (finding,) = compared.found(id="memory.half_.forward.ordinary.writes-out-of-bounds", status="regressed")
    assert [(cause["symbol"], cause["proven"]) for cause in finding["cause"]] == [("half_", True)]


def test_another_error_does_not_pass_for_the_old_one(cli, write, tmp_path):
    text = "def op(x):\n    {}\n    y = x.clone()\n    return {}\n"
    files = {
        "old/toy/__init__.py": text.format("pass", "[y][1]"),
        "new/toy/__init__.py": text.format("factor = 2", "factor * y"),
        "suite.py": SUITE.replace("NAMES", "['op']"),
    }
    sides = write(tmp_path, files) / "old", tmp_path / "new"
    compared = cli("compare", *sides, "--suite", tmp_path / "suite.py", "--only", "numerics", "--cases", 1)
    (finding,) = compared.found(id="numerics.op.forward.ordinary", status="fixed")
    assert [(cause["line"], cause["proven"]) for cause in finding["cause"]] == [(4, True)]


def test_a_copy_that_does_not_import_leaves_later_experiments_sound(cli, write, tmp_path):
    # Undoing the functions' bodies alone breaks the import, when the old release already has the case.
    text = (
        "{name} = 2\n\ndef factor():\n    return {name}\n\nfactor()\n"
        "\ndef first(x):\n    return factor() * x{first}\n"
        "\ndef second(x):\n    return factor() * x{second}\n"
    )
    files = {
        "old/toy/__init__.py": text.format(name="OLD", first="", second=""),
        "new/toy/__init__.py": text.format(name="NEW", first=" + 1", second=" + (x.numel() > 20)"),
        "suite.py": SUITE.replace("NAMES", "['first', 'second']"),
    }
    sides = write(tmp_path, files) / "old", tmp_path / "new"
    compared = cli("compare", *sides, "--suite", tmp_path / "suite.py", "--only", "numerics")
    causes = {
        (f["op"], c["symbol"], c["proven"]) for f in compared.found(status="regressed") for c in f["cause"]
    }
    assert causes == {("first", "first", True), ("second", "second", True)}


@pytest.fixture
def compare_double(cli, write, tmp_path):
    def compare(old, new, *flags):
        suite = SUITE.replace("NAMES", "['double']")
        write(tmp_path, {"old/toy/__init__.py": old, "new/toy/__init__.py": new, "suite.py": suite})
        return cli("compare", "old", "new", "--suite", "suite.py", "--only", "numerics", *flags, cwd=tmp_path)

    return compare


@pytest.mark.parametrize(
    ("old", "new", "status"),
    [
        ("wobble(2 * x)", "wobble(x + x)", "same"),
        ("2 * x", "wobble(2 * x)", "changed"),
        ("wobble(2 * x)", "wobble(2 * x) * (1 + 1e-4)", "regressed"),
    ],
)
def test_bits_that_already_varied_between_runs_are_no_change(compare_double, old, new, status):
    code = """
        import random, torch

        def wobble(y):
            return y.nextafter(2 * y) if random.SystemRandom().random() < 0.5 else y

        def double(x):
            return {}
    """
    done = compare_double(code.format(old), code.format(new), "--no-causes", "--cases", 6)
    assert done.found(id="numerics.double.forward.ordinary")[0]["status"] == status
    assert status != "same" or {f["status"] for f in done.found()} == {"same"}


@pytest.mark.parametrize(
    "error", ["choice([0, 1, 2])", "uniform(0, 6e-6)"], ids=["a race", "near the tolerance"]
)
@pytest.mark.extended
def test_a_result_that_is_right_by_luck_proves_no_cause(compare_double, error):
    code = "import random\nLUCK = random.Random(1)\n"  # In each fresh worker, its first result is right.
    code += "".join(f"\ndef part{n}(x):\n    return {{0}}\n" for n in range(8))
    code += "\ndef double(x):\n    x = " + "".join(f"part{n}(" for n in range(8)) + "x" + ")" * 8
    code += "\n    return x * {1}\n"
    flaky = f"(2 + LUCK.{error})"
    done = compare_double(code.format("x", 2), code.format("1 * x", flaky))
    causes = [cause for finding in done.found(status="regressed") for cause in finding["cause"]]
    assert {cause["symbol"] for cause in causes if cause["proven"]} == {"double"}


def test_a_rare_fault_is_not_blamed_on_memory_and_proves_no_cause(compare_double):
    code = "import itertools\n\nRUNS = {{}}\n\ndef double(x):\n    return x * {}\n"
    second_run = "(2 + (next(RUNS.setdefault(str(x.tolist()), itertools.count())) == 1))"
    done = compare_double(code.format(2), code.format(second_run))
    assert done.found(id="numerics.double.forward.ordinary.varies-from-run-to-run", status="regressed")
    assert done.found(kind="memory") == []
    assert {cause["proven"] for finding in done.found() for cause in finding["cause"]} == {False}


def test_an_interrupted_search_names_every_function_that_is_left(compare_double, monkeypatch):
    steps = "".join(f"    x = {{0}}\n    step{n} = {n}\n" for n in range(10))
    code = (
        "def cleared(x):\n    return {0}\n"
        f"\ndef long(x):\n{steps}    return x\n"
        "\ndef double(x):\n    return {1} * long(cleared(x))\n"
    )
    sizes, undone = [], HunkDiff.undone

    def interrupt_once_narrowed(diff, hunks, folder):
        if 11 in sizes:
            raise KeyboardInterrupt
        sizes.append(len(hunks))
        return undone(diff, hunks, folder)

    monkeypatch.setattr(HunkDiff, "undone", interrupt_once_narrowed)
    monkeypatch.setattr("harness.cli.progress._QUIET_SECONDS", -1)
    done = compare_double(code.format("x", 2), code.format("1 * x", 3))
    causes = [cause for finding in done.found(status="regressed") for cause in finding["cause"]]
    assert {(cause["symbol"], cause["proven"]) for cause in causes} == {("long", False), ("double", False)}
    assert "causes: double, 3 of at most 40 experiments" in done.err
