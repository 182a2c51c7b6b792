"""A gate runs the tests that the change can reach, and takes the base's results from the cache."""

import os
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

INIT, TESTS = "toy/__init__.py", "tests/test_toy.py"
PACKAGE = "def double(x):\n    return x * 2\ndef halve(x):\n    return x / 2\n"
BREAK = ("* 2", "* 3")
FLAGS = ["--only", "numerics", "--no-causes", "--cases", 1]
# Each test notes that it ran, and on which release.
NOTING = """
import logging, torch, toy
def note(name):
    logging.FileHandler({log!r}).stream.write(f"{{name}}:{{toy.__file__}}\\n")
def test_double():
    note("double")
    assert toy.double(torch.ones(2)).sum() == 4
def test_halve():
    note("halve")
    assert toy.halve(torch.ones(2)).sum() == 1
def test_computed_double():
    assert getattr(toy, "DOUBLE".lower())(1) == 2
def test_computed_halve():
    assert getattr(toy, "HALVE".lower())(2) == 1
"""


def statuses(done):
    return {f["op"].rpartition("::test_")[2]: f["status"] for f in done.found(aspect="test")}


@pytest.fixture
def log(tmp_path_factory):
    return tmp_path_factory.mktemp("log") / "ran"


def taken(log):
    names = sorted(line.partition(":")[0] for line in log.read_text().splitlines())
    log.write_text("")
    return names


def test_only_the_tests_and_the_calls_that_reach_the_change_run(pull_request, cli, tmp_path, log):
    done = pull_request({INIT: PACKAGE, TESTS: NOTING.format(log=str(log))}, {INIT: BREAK, "toy/new.py": ""})
    assert statuses(done) == {"double": "regressed", "computed_double": "regressed"}
    assert (done.report["run"]["ops"], "halve" in taken(log)) == (["toy.double"], False)
    assert "LEFT OUT 2 test functions: not run" in done.words

    full = cli("gate", "git:HEAD", ".", *FLAGS, "--full", "--op", "toy.halve", cwd=tmp_path)
    assert (len(statuses(full)), full.report["unreached_tests"]) == (4, 0)


def test_the_base_s_results_come_from_the_cache_while_they_hold(pull_request, cli, tmp_path, log):
    def gate(before, after):
        (tmp_path / INIT).write_text(PACKAGE.replace(before, after))
        return cli("gate", "git:HEAD", ".", *FLAGS, cwd=tmp_path)

    earlier = set(Path(os.environ["HARNESS_CACHE"]).glob("tests/*/*.part"))
    filled = pull_request({INIT: PACKAGE, TESTS: NOTING.format(log=str(log))}, {}, "--fill-cache")
    assert ("results of 4 tests" in filled.words, taken(log)) == (True, ["double", "halve"])

    harmless = gate("x * 2", "2 * x")
    assert (harmless.status, taken(log), harmless.report["run"]["ops"]) == (0, ["double"], ["toy.double"])
    assert statuses(harmless) == {"double": "same", "computed_double": "same"}

    (part,) = set(Path(os.environ["HARNESS_CACHE"]).glob("tests/*/*.part")) - earlier
    part.write_bytes(part.read_bytes().replace(b"passed", b"failed"))
    assert (statuses(gate("x * 2", "x + x")), taken(log)) == (statuses(harmless), ["double", "double"])


KERNELS = """
import triton, triton.language as tl
@triton.jit
def one(out):
    tl.store(out, 1.0)
@triton.jit
def two(out):
    tl.store(out, 2.0)
"""
LAUNCHING = """
import torch, toy
def launch(name):
    out = torch.zeros(1, device="cuda")
    getattr(toy, name.lower())[(1,)](out)
    return out.item()
def test_one():
    assert launch("ONE") == 1
def test_two():
    assert launch("TWO") == 2
"""


def test_a_trace_has_the_kernels_that_a_test_launches(pull_request):
    pytest.importorskip("triton")
    done = pull_request({INIT: KERNELS, TESTS: LAUNCHING}, {INIT: ("2.0", "3.0")})
    assert (statuses(done), done.report["unreached_tests"]) == ({"two": "regressed"}, 1)


def test_a_cached_failure_does_not_make_a_new_one_old(pull_request, cli, tmp_path, log):
    test = f"import os, toy\ndef test_it():\n    assert os.access({str(log)!r}, 0) and toy.double(1) == 2\n"
    pull_request({INIT: PACKAGE, TESTS: test}, {INIT: BREAK}, "--fill-cache")
    log.touch()
    assert statuses(cli("gate", "git:HEAD", ".", *FLAGS, cwd=tmp_path)) == {"it": "regressed"}


def test_a_test_that_was_left_out_runs_when_another_needs_it(pull_request):
    tests = "import os, toy\ndef test_first():\n    os.umask(0o11)\n"
    tests += "def test_second():\n    assert os.umask(0o22) == 0o11 and toy.double(1) == 2\n"
    done = pull_request({INIT: PACKAGE, TESTS: tests}, {INIT: BREAK})
    assert statuses(done) == {"first": "same", "second": "regressed"}


def test_a_module_that_stops_importing_takes_the_tests_that_were_left_out(pull_request):
    files = {INIT: PACKAGE, "toy/extra.py": "def one():\n    return 1\n"}
    files[TESTS] = "from toy.extra import one\ndef test_one():\n    assert one() == 1\n"
    done = pull_request(files, {"toy/extra.py": files["toy/extra.py"] + "X = 1 / 0\n"})
    assert (done.status, statuses(done)["one"]) == (1, "regressed")


def test_a_change_that_no_test_reaches_is_not_checked(pull_request):
    files = {INIT: PACKAGE, TESTS: "import toy\ndef test_halve():\n    assert toy.halve(2) == 1\n"}
    done = pull_request(
        files, {INIT: ("def double(x):\n    return x * 2", "import os\ndef double(x):\n    return 0")}
    )
    assert (done.status, statuses(done), [each["symbol"] for each in done.report["unchecked"]]) == (
        3,
        {},
        ["double"],
    )
    assert "the change can reach no test and no op" in done.words


def test_documents_and_comments_are_answered_without_running_anything(pull_request):
    files = {INIT: PACKAGE + "raise SystemExit\n", TESTS: "import toy\ndef test_it(): ...\n"}
    done = pull_request(
        files, {INIT: ("    return x * 2", '    "Twice."\n    return x * 2  # Exact.'), "README.md": "New."}
    )
    assert (done.status, done.report["findings"], done.report["run"]["stages"]) == (0, [], {})
    assert "the change can reach no test and no op, so none was run" in done.words


def test_a_budget_ends_the_tests_and_blames_none(pull_request):
    files = {INIT: PACKAGE, TESTS: "import time, toy\ndef test_it():\n    time.sleep(999 * toy.double(1))\n"}
    done = pull_request(files, {INIT: BREAK}, "--budget", 4)
    assert (done.status, statuses(done)) == (3, {})
    assert "The budget ran out before the tests had finished" in done.words


@pytest.mark.parametrize(
    ("edit", "status", "far_tests"), [("x * 3", 1, 0), ("x * 2 if x else 1", 1, 61), ("x + x", 0, 61)]
)
def test_the_nearest_tests_run_first_and_a_regression_in_them_ends_the_gate(
    pull_request, edit, status, far_tests
):
    files = {
        INIT: "def double(x):\n    return x * 2\ndef model(x):\n    return double(x)\n",
        TESTS: "import toy\ndef test_near(): assert toy.double(1) == 2",
        "tests/test_far.py": "import toy\n"
        + "".join(f"def test_{n}(): assert toy.model({n}) == {2 * n}\n" for n in range(61)),
    }
    done = pull_request(files, {INIT: ("x * 2", edit)})
    assert (done.status, len(statuses(done))) == (status, 1 + far_tests), done.out
    assert ("Only the tests nearest" in done.words) == (not far_tests)
