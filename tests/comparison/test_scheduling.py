"""What a run spends its time on, what it says meanwhile, and what it leaves when it is cut short."""

import contextlib
import itertools
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from harness.cli import progress
from harness.common.progress import time_left
from harness.report import store
from harness.search.runner import Runner
from harness.trial import execute

SUITE = """
    from harness import Binding, Op, Workload, lookup
    from harness.strategies import alike, same_shape, shapes

    binding = Binding("toy")
    for name in {names}:
        globals()[name] = Op(
            name, alike(["x"], shapes()), lambda x: 2 * x, dtypes=["float32"],
            workload=lambda: same_shape(["x"], [64]), workloads=[Workload("small", {{}})],
        )
        binding.op(name)(lambda x, name=name: lookup("toy." + name)(x))
"""
STRIDED = "return x + x if x.is_contiguous() else 3 * x"


@pytest.fixture
def pair(write, tmp_path):
    """Arguments for a package whose ops all double, but for those that are given another body."""

    def make(names, both=None, **new):
        def module(bodies):
            return "import time\n" + "".join(
                f"def {n}(x):\n    {bodies.get(n, 'return x + x')}\n" for n in names
            )

        files = {"old/toy/__init__.py": module(both or {}), "new/toy/__init__.py": module((both or {}) | new)}
        write(tmp_path, {**files, "suite.py": SUITE.format(names=list(names))})
        return [tmp_path / "old", tmp_path / "new", "--suite", tmp_path / "suite.py", "--cases", "1"]

    return make


def test_a_log_hears_of_each_stage_and_of_a_silent_one(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0.05)
    with progress.progress() as say:
        say.followed_by(["timing"])("numerics: 1 of 9")
        say.found("f regressed\n::error::x")
        said = ""
        while "so far" not in said:
            time.sleep(0.01)
            said += capsys.readouterr().err
    assert said.startswith("numerics: 1 of 9 (then timing)")
    assert "found: f regressed ::error::x\n" in said


@pytest.mark.slow
def test_a_changed_op_goes_first_and_its_regression_is_told_at_once(cli, pair, tmp_path):
    calls = tmp_path / "calls"
    note = f"open({str(calls)!r}, 'a').write('%s'); "
    both = {name: note % name + "return x + x" for name in "ab"}
    done = cli("gate", *pair("ab", both, b=note % "b" + STRIDED), "--full", "--jobs", 1, "--only", "numerics", "--no-causes")  # fmt: skip
    # After a first class of each, which shows what they run. The last calls write the reproducers.
    assert "".join(name for name, _ in itertools.groupby(calls.read_text())) == "abab"
    assert "found: b regressed: forward, input" in done.err
    assert "numerics " in cli("report", done.folder, "--all").words.partition("TIME")[2]


@pytest.mark.slow
def test_nothing_is_told_as_found_of_an_op_that_never_returned(cli, pair, write, tmp_path):
    """Its old release raised for every input, so it only seemed to refuse the invalid one."""
    flags = pair("a", {"a": "[][0]"}, a="return x if x.dim() == 3 else [][0]")
    refuses = 'refuses={"three axes": alike(["x"], shapes(3))}, dtypes='
    write(tmp_path, {"suite.py": SUITE.format(names=["a"]).replace("dtypes=", refuses)})
    done = cli("gate", *flags, "--only", "numerics", "--no-causes")
    assert (done.status, "found:" in done.err) == (3, False)
    assert [finding["status"] for finding in done.found(kind="numerics")] == ["not-checked"]


@pytest.mark.slow
def test_an_op_that_hangs_is_waited_for_twice_in_all(cli, pair, monkeypatch, tmp_path):
    monkeypatch.setattr(execute, "_FIRST_WAIT", {"cpu": 1.0, "cuda": 1.0})
    monkeypatch.setattr(execute, "_LEAST_WAIT", {"cpu": 1.0, "cuda": 1.0})
    monkeypatch.setattr(execute, "_PATIENCE", 1)
    calls = tmp_path / "calls"
    done = cli(
        "gate", *pair("a", a=f"open({str(calls)!r}, 'a').write('x'); time.sleep(999)"), "--device", "cpu"
    )
    assert (done.status, calls.read_text()) == (1, "xx")
    assert {f["summary"] for f in done.found(kind="performance")} == {"not timed: the op hung"}


@pytest.mark.slow
def test_processes_find_what_one_does_and_leave_it_when_they_are_cancelled(cli, pair, tmp_path):
    flags = [*pair("abcdef", c=STRIDED), "--only", "numerics", "--no-causes"]
    alone = cli("gate", *flags, "--jobs", 1)
    command = [sys.executable, "-m", "harness", "gate", *flags, "--jobs", "3", "--budget", "900", "--out", tmp_path / "out"]  # fmt: skip
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as run:
        assert any(line.startswith("found: c regressed") for line in run.stderr)
        run.send_signal(signal.SIGINT)
        run.send_signal(signal.SIGTERM)
        assert run.wait(60) == 1
    report = store.load(tmp_path / "out/report.json")
    regressed = {finding.id for finding in report.findings if finding.status == "regressed"}
    assert regressed and regressed <= {finding["id"] for finding in alone.found(status="regressed")}
    assert report.unfinished[0] == "The run was interrupted."


@pytest.mark.slow
@pytest.mark.extended
def test_processes_that_take_ops_as_they_are_free_search_each_once(cli, pair, tmp_path):
    calls = tmp_path / "calls"
    noted = {name: f"open({str(calls)!r}, 'a').write({name!r}); return x + x" for name in "abdef"}
    flags = [*pair("abcdef", c=STRIDED, **noted), "--only", "numerics", "--no-causes", "--full"]
    seen = []
    for jobs in (1, 3):
        calls.write_text("")
        done = cli("gate", *flags, "--jobs", jobs)
        seen.append(
            ([(each["id"], each["status"]) for each in done.report["findings"]], sorted(calls.read_text()))
        )
        assert done.status == 1
    assert seen[0] == seen[1]


@pytest.mark.slow
def test_the_ops_that_no_process_began_are_reported_as_not_run(pair, tmp_path):
    slow = dict.fromkeys("bcdefg", "time.sleep(0.2); return x + x")
    flags = [*pair("abcdefg", a=STRIDED, **slow), "--only", "numerics", "--jobs", "3"]
    command = [sys.executable, "-m", "harness", "gate", *flags, "--out", tmp_path / "out"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as run:
        assert any(line.startswith("found: a regressed") for line in run.stderr)
        run.send_signal(signal.SIGINT)
        assert run.wait(60) == 1
    findings = store.load(tmp_path / "out/report.json").findings
    assert [each.summary for each in findings if each.op == "g"] == ["not run: the run ended first"]


def searching_processes(parent):
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):  # It has ended since.
            is_child = f"PPid:\t{parent}\n".encode() in (process / "status").read_bytes()
            if is_child and b"search_processes" in (process / "cmdline").read_bytes():
                yield int(process.name)


@pytest.mark.slow
@pytest.mark.extended
def test_a_printed_regression_is_kept_though_its_process_is_too_slow_to_answer(pair, tmp_path):
    flags = [*pair("abcdef", c=STRIDED), "--only", "numerics", "--jobs", "3", "--budget", "900"]
    command = [sys.executable, "-m", "harness", "gate", *flags, "--out", tmp_path / "out"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as run:
        assert any(line.startswith("found: c regressed") for line in run.stderr)
        searching = list(searching_processes(run.pid))
        assert searching
        for pid in searching:
            os.kill(pid, signal.SIGSTOP)
        run.send_signal(signal.SIGINT)
        assert run.wait(60) == 1
    report = store.load(tmp_path / "out/report.json")
    assert {finding.op for finding in report.findings if finding.status == "regressed"} == {"c"}


KERNEL = """
    import torch, triton, triton.language as tl
    {above}
    @triton.jit
    def kernel(x, out, count):
        at = tl.program_id(0) * 64 + tl.arange(0, 64)
        tl.store(out + at, {doubled}, at < count)

    def a(x):
        x = x.contiguous()
        out = torch.{allocate}(x)
        kernel[(triton.cdiv(x.numel(), 64),)](x, out, x.numel())
        return out
"""
USUAL = {"above": "", "doubled": "2 * tl.load(x + at, at < count)", "allocate": "empty_like"}


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(
    ("edit", "is_same"),
    [
        ({"above": "UNUSED = 1\n    # The kernel moves down."}, True),
        ({"allocate": "zeros_like"}, False),
        ({"doubled": "tl.load(x + at, at < count) / 0.5 + 0.0"}, False),
    ],
)
def test_the_same_launches_are_not_sampled_further(cli, pair, write, tmp_path, edit, is_same):
    flags = pair("a")
    write(tmp_path, {"old/toy/__init__.py": KERNEL.format(**USUAL), "new/toy/__init__.py": KERNEL.format(**USUAL | edit)})  # fmt: skip
    done = cli("compare", *flags, "--only", "performance", "--no-causes")
    measured = done.found(id="performance.a.forward.small.device_time")[0]["measurement"]
    assert (measured["same_launches"], len(measured["samples"]["old"]) == 1) == (is_same, is_same)


@pytest.mark.parametrize(
    ("taken", "done", "words"),
    [(1, 50, ""), (60, 1, ""), (19, 50, "about 20 s left"), (60, 20, "about 4 min left")],
)
def test_the_time_left_is_said_once_the_pace_is_known(taken, done, words):
    assert time_left(time.monotonic() - taken, done, 100).removeprefix(", ") == words


@pytest.mark.slow
def test_a_bug_of_ours_in_one_op_loses_no_other_finding_and_is_no_pass(cli, pair, monkeypatch):
    run = Runner.run

    def broken_for_a(self, case, *rest, **options):
        return {}["oops"] if case.op == "a" else run(self, case, *rest, **options)

    monkeypatch.setattr(Runner, "run", broken_for_a)
    for new, status in (({"b": STRIDED}, 1), ({}, 3)):
        done = cli("gate", *pair("ab", **new), "--only", "numerics", "--no-causes", "--jobs", 1)
        assert (done.status, "a ended early, on a bug in kernel-harness (KeyError" in done.words) == (
            status,
            True,
        )
