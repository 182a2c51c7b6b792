"""Kills, full disks and other runs, in real processes."""

import contextlib
import os
import pkgutil
import signal
import subprocess
import sys
import time

import pytest

from harness.model.report import Report, Target
from harness.report import store
from harness.targets import cache
from tests.support.local_index import install, project, wheel

pytestmark = pytest.mark.slow

SAVE = """
import os, resource, signal, sys
from pathlib import Path
from harness.report import store
from harness.model.report import Report
from harness.model.report import Target
def save(name):
    report = Report(1, name, "clean", [], Target("p", "1"), notices=["x" * 100_000])
    store.save(report, Path(sys.argv[1]), {f"reproduce/numerics_{name}.py": name})
"""
INSTALL = """
import os, resource, sys
from tests.support.local_index import install
"""
# The kernel then refuses to let any file grow past 50 kB, as it does on a full disk.
FULL = "resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))\n"


@pytest.fixture
def python():
    with contextlib.ExitStack() as stack:

        def start(code, *arguments):
            pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
            process = subprocess.Popen([sys.executable, "-c", code, *arguments], text=True, **pipes)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield start


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def is_alive(group):
    listed = subprocess.check_output(["ps", "-A", "-o", "pgid=,stat="], text=True).splitlines()
    return any(int(pgid) == group and state[0] != "Z" for pgid, state in map(str.split, listed))


def wait_until(condition):
    deadline = time.monotonic() + 40
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture
def earlier(tmp_path):
    store.save(
        Report(1, "first", "clean", [], Target("p", "1")), tmp_path, {"reproduce/numerics_first.py": ""}
    )
    return contents(tmp_path)


def test_a_kill_while_saving_leaves_the_previous_report(python, tmp_path, earlier):
    # At that limit, this signal ends the process in the middle of a write, with no clean-up.
    fatal = (
        "resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); signal.signal(signal.SIGXFSZ, signal.SIG_DFL)\n"
    )
    assert python(f"{SAVE}{fatal}{FULL}save('second')", tmp_path).wait() == -signal.SIGXFSZ
    assert earlier.items() < contents(tmp_path).items()
    assert python(f"{SAVE}save('third')", tmp_path).wait() == 0
    assert sorted(contents(tmp_path)) == ["report.json", "reproduce/numerics_third.py"]


def test_a_full_disk_leaves_the_previous_report(python, tmp_path, earlier):
    assert "Free some room" in python(f"{SAVE}{FULL}save('second')", tmp_path).communicate()[1]
    assert contents(tmp_path) == earlier


def test_two_runs_share_an_output_folder(python, tmp_path, earlier):
    runs = [python(f"{SAVE}for _ in range(40): save({name!r})", tmp_path) for name in "ab"]
    while any(run.poll() is None for run in runs):
        store.load(tmp_path / "report.json")
    assert [run.returncode for run in runs] == [0, 0]
    last = store.load(tmp_path / "report.json").package
    assert sorted(contents(tmp_path)) == ["report.json", f"reproduce/numerics_{last}.py"]


@pytest.fixture
def building(python, index, tmp_path):
    """Starts a run and waits for its build. Gives the run, its project, and the process group of its pip."""
    began = tmp_path / "began"
    stall = f"os.path.exists({str(began)!r}) or (open({str(began)!r}, 'w').write(str(os.getpgrp())), __import__('time').sleep(60))"
    folder = project(tmp_path / "project", "1.0", stall)

    def start(code):
        run = python(code, folder)
        wait_until(lambda: began.exists() and began.read_text())
        return run, folder, int(began.read_text())

    return start


def test_sigterm_during_a_build_ends_the_build_and_leaves_a_report_and_no_draft(building, tmp_path):
    flags = ["--package=toy", f"--out={tmp_path / 'out'}"]
    run, _, group = building(
        f"import harness.cli, sys; sys.exit(harness.cli.main(['check', sys.argv[1], *{flags}]))"
    )
    run.terminate()
    assert ("The run was interrupted." in run.communicate()[0], run.returncode) == (True, 3)
    assert store.load(tmp_path / "out/report.json").verdict == "incomplete"
    assert list(cache.entries()) == []
    wait_until(lambda: not is_alive(group))


def test_an_install_that_was_killed_is_done_again(building):
    run, folder, group = building(f"{INSTALL}install(sys.argv[1])")
    run.kill()
    os.killpg(group, signal.SIGKILL)
    (draft,) = cache.entries()
    (draft / "half.py").touch()
    release = install(folder)
    assert (release.version, "half.py" in release.files(), list(cache.entries())) == (
        "1.0",
        False,
        [release.root],
    )


@pytest.mark.parametrize("form", ["wheel", "folder"])
def test_a_full_disk_leaves_the_cache_whole_and_blames_no_release(python, index, write, tmp_path, form):
    kept, large = install(write(tmp_path / "a", {"toy/__init__.py": ""})), "#" * 100_000
    target = (
        wheel(tmp_path, "1.0", large)
        if form == "wheel"
        else write(tmp_path / "b", {"toy/__init__.py": large})
    )
    said = python(f"{INSTALL}{FULL}install(sys.argv[1])", target).communicate()[1]
    assert "HarnessError: The install ran out of room" in said
    assert list(cache.entries()) == [kept.root]


def test_a_cache_that_cannot_be_written_names_the_way_out(cli, write, tmp_path, monkeypatch):
    write(tmp_path, {"toy/toy/__init__.py": "", "a file": ""})
    monkeypatch.setenv("HARNESS_CACHE", str(tmp_path / "a file"))
    done = cli("compare", tmp_path / "toy", tmp_path / "toy", "--only", "api")
    assert (done.status, "Set HARNESS_CACHE" in done.err) == (3, True)


def test_two_runs_share_one_install_and_pruning_spares_it_until_they_end(python, cli, index, write, tmp_path):
    builds = tmp_path / "builds"
    folder = project(tmp_path / "project", "1.0", f"open({str(builds)!r}, 'a').write('x')")
    runs = [
        python(f"{INSTALL}print(install(sys.argv[1]).root.name, flush=True); input()", folder) for _ in "ab"
    ]
    (used,) = {run.stdout.readline().strip() for run in runs}
    idle = install(write(tmp_path / "other", {"idle/__init__.py": "#" * 2000}), "idle").root
    shown = cli("cache").words
    assert (builds.read_text(), f"2 kB releases/{idle.name}" in shown, used in shown) == ("x", True, True)
    assert "Nothing in the cache matches" in cli("cache", "--prune", "absent-*").out
    assert "(kept: a run is using it)" in cli("cache", "--prune").out
    assert [entry.name for entry in cache.entries()] == [used]
    for run in runs:
        run.communicate("\n")
    assert (cli("cache", "--prune", "toy-*").status, list(cache.entries())) == (0, [])


def test_a_signal_that_lands_in_a_finaliser_is_not_lost(python):
    code = """
import os, signal, sys, time, harness.cli, harness.cli.report
class Dropped:
    def __del__(self):
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(5)
harness.cli.report.report = lambda _: (Dropped() and None) or time.sleep(30) or 0
sys.exit(harness.cli.main(["report"]))
"""
    run = python(code)
    assert (run.communicate()[1], run.returncode) == ("harness: interrupted.\n", 3)


def interrupt_once(monkeypatch, name):
    stock = pkgutil.resolve_name(name)
    calls = []

    def interrupted(*arguments):
        if not calls:
            calls.append(arguments)
            raise KeyboardInterrupt
        return stock(*arguments)

    monkeypatch.setattr(name, interrupted)


TESTED = {
    "toy/__init__.py": "def f(x):\n    return x * 2\n",
    "tests/test_toy.py": "import torch, toy\ndef test_f():\n    assert toy.f(torch.ones(1)) == 2\n",
}


@pytest.mark.parametrize(
    "step",
    [
        "harness.comparison.tests_stage._consult_base",
        "harness.changes.coverage.Coverage.unchecked",
        "harness.comparison.run.build_report",
        "harness.report.store.save",
    ],
)
def test_an_interruption_loses_no_regression_that_was_found(pull_request, monkeypatch, step):
    interrupt_once(monkeypatch, step)
    done = pull_request(TESTED, {"toy/__init__.py": ("2", "3")})
    assert (done.status, done.classes(status="regressed", aspect="test")) == (1, {""})


def test_an_interrupted_run_says_so_and_asks_for_nothing(pull_request, monkeypatch):
    interrupt_once(monkeypatch, "harness.programs.selection.Selection.run")
    done = pull_request(TESTED, {"toy/__init__.py": ("2", "3")})
    assert (done.status, ": the run was interrupted" in done.words, "--pytest" in done.words) == (
        3,
        True,
        False,
    )
