"""The gate fails whenever a test passes on the base and fails on the branch under plain pytest.

The package's function takes a callback, so no recorded call can show the fault in place of the tests.
"""

import pytest

from harness.project.programs import parse_programs

INIT, TESTS = "toy/__init__.py", "tests/test_toy.py"
PACKAGE = "def apply(f, x):\n    return f(x) * 2\n"
BREAK = ("* 2", "* 3")
HARMLESS = ("f(x) * 2", "2 * f(x)")
ZERO = "def test_zero():\n    assert apply(abs, 0) == 0\n"
ONE = "def test_one():\n    assert apply(abs, 1) == 2\n"
HEAD = "import pytest\nfrom toy import apply\n"
FILES = {INIT: PACKAGE, TESTS: HEAD + ZERO + ONE}


def statuses(done):
    return {f["op"].rpartition("::")[2].removeprefix("test_"): f["status"] for f in done.found(aspect="test")}


@pytest.mark.slow
@pytest.mark.parametrize(
    "edits",
    [
        {TESTS: ("import apply", "import apply, extra")},
        {"tests/conftest.py": "from toy import extra"},
        {TESTS: ("== 2", "== 4")},
    ],
    ids=["an import in the file", "an import in conftest.py", "an assertion that neither release meets"],
)
def test_an_edit_of_the_tests_hides_no_regression(pull_request, edits):
    done = pull_request(FILES, {INIT: PACKAGE.replace(*BREAK) + "extra = 1\n", **edits})
    assert (done.status, statuses(done)) == (1, {"zero": "same", "one": "regressed"})


@pytest.mark.slow
@pytest.mark.parametrize("line", ["import a_missing_library", "1 / 0"])
def test_a_file_that_stops_importing_fails_the_gate(pull_request, line):
    done = pull_request(FILES, {TESTS: ("import pytest", line)})
    assert (done.status, statuses(done)["one"]) == (1, "regressed")


@pytest.mark.slow
def test_a_file_that_was_never_collected_is_not_checked(pull_request):
    done = pull_request(FILES | {"tests/test_old.py": "1 / 0"}, {INIT: HARMLESS})
    assert (done.status, statuses(done)["tests/test_old.py"]) == (0, "not-checked")
    assert "tests/test_old.py could not be collected: ZeroDivisionError" in done.words


@pytest.mark.slow
def test_a_new_test_of_a_new_function_must_pass(pull_request):
    test = "import toy\ndef test_new():\n    assert toy.new() == 1"
    done = pull_request(FILES, {INIT: PACKAGE + "def new():\n    return 2", "tests/test_new.py": test})
    assert (done.status, statuses(done)["new"]) == (1, "regressed")


PARTS = """
import unittest, pytest
from toy import apply

class Case(unittest.TestCase):
    def test_beside_an_old_failure(self):
        for x, wanted in (1, 2), (2, 5):
            with self.subTest(x=x):
                self.assertEqual(apply(abs, x), wanted)

def test_fixture(subtests):
    with subtests.test("one"):
        assert apply(abs, 1) == 2

@pytest.fixture
def checked_afterwards():
    yield
    assert apply(abs, 1) == 2

def test_teardown(checked_afterwards):
    pass

SEEN = []
def test_first():
    SEEN.append(apply(abs, 1))

def test_after_another():
    assert 3 not in SEEN
"""


@pytest.mark.slow
def test_any_part_of_a_test_can_fail_it(pull_request):
    done = pull_request({INIT: PACKAGE, TESTS: PARTS}, {INIT: BREAK})
    assert {name for name, status in statuses(done).items() if status == "regressed"} == {
        "beside_an_old_failure",
        "fixture",
        "teardown",
        "after_another",
    }


@pytest.mark.slow
def test_the_project_s_options_hold_but_for_those_that_cannot(pull_request, git, tmp_path):
    options = "--import-mode=importlib -x --ff -n 2 --emulate-gpu -m 'not slow' --strict-markers --unheard-of value --junitxml=out.xml"
    files = {
        INIT: PACKAGE,
        "pytest.ini": f"[pytest]\naddopts = {options}\nmarkers = slow",
        "tests/a/test_toy.py": HEAD + ONE,
        "tests/b/test_toy.py": HEAD + ONE.replace("one", "more") + "@pytest.mark.slow\n" + ZERO,
    }
    done = pull_request(files, {INIT: BREAK})
    assert statuses(done) == {"one": "regressed", "more": "regressed"}
    assert "pytest ran without --unheard-of" in done.words
    assert git(tmp_path, "status", "--porcelain") == f" M {INIT}\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    "edits",
    [
        {TESTS: (ONE, "")},
        {TESTS: (ONE, "@pytest.mark.skip\n" + ONE)},
        {"pyproject.toml": ('"tests"', '"tests -k zero"')},
        {TESTS: None},
    ],
    ids=["deleted", "skipped", "deselected", "its folder emptied"],
)
def test_a_test_that_is_taken_away_still_runs_under_the_base_s_policy(pull_request, edits):
    done = pull_request(FILES, {INIT: BREAK, **edits}, "--base-policy")
    assert (done.status, statuses(done)["one"]) == (1, "regressed")


@pytest.mark.slow
def test_a_deleted_test_is_mentioned(pull_request):
    done = pull_request(FILES, {TESTS: (ONE, "")})
    assert (
        done.status,
        "1 removed or disabled test did not run tests/test_toy.py::test_one" in done.words,
    ) == (0, True)


@pytest.mark.slow
def test_tests_and_scripts_may_move_under_the_base_s_policy(pull_request, tmp_path):
    script = "import torch, toy\ntoy.same(torch.ones(3))"
    files = {**FILES, INIT: PACKAGE + "def same(x):\n    return x + 0", "a.py": script}
    table = '[tool.harness]\npackage = "toy"\npytest = ["checks"]\nscripts = ["b.py"]'
    moves = {
        TESTS: None,
        "checks/test_toy.py": FILES[TESTS],
        "a.py": None,
        "b.py": script,
        "pyproject.toml": table,
    }
    done = pull_request(files, moves, "--base-policy", settings='pytest = ["tests"]\nscripts = ["a.py"]')
    assert (done.status, statuses(done), "removed" in done.words) == (
        0,
        {"zero": "same", "one": "same"},
        False,
    )


@pytest.mark.slow
def test_tests_may_follow_a_private_name_that_moved(pull_request):
    double = "def double(x):\n    return x * 2\n"
    test = "import torch\nfrom toy._a import double\ndef test_a():\n    assert double(torch.ones(2)).sum() == 4\n"
    files = {INIT: "", "toy/_a.py": double, TESTS: test + "def test_gone():\n    import toy._a\n"}
    edits = {"toy/_a.py": None, "toy/_b.py": double, TESTS: test.replace("toy._a", "toy._b")}
    done = pull_request(files, edits, "--base-policy")
    assert (done.status, statuses(done)) == (0, {"a": "same", "gone": "not-checked"}), done.out


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["prepend", "importlib"])
def test_tests_inside_the_package_run_against_each_release(pull_request, mode):
    files = {
        INIT: "",
        "toy/ops/__init__.py": "",
        "toy/ops/scale.py": PACKAGE + 'def doc():\n    """\n    >>> apply(abs, 1)\n    2\n    """',
        "toy/ops/scale_test.py": "from toy.ops.scale import apply\n" + ONE,
        "toy/tests/__init__.py": "",
        "toy/tests/helpers.py": "from ..ops.scale import apply",
        "toy/tests/test_more.py": "from .helpers import apply\n" + ONE.replace("one", "more"),
    }
    edits = {"toy/ops/scale.py": BREAK, "toy/tests/test_new.py": "from .helpers import apply\n" + ZERO}
    done = pull_request(files, edits, settings=f'pytest = ["toy --doctest-modules --import-mode={mode}"]')
    assert statuses(done) == {
        "one": "regressed",
        "more": "regressed",
        "toy.ops.scale.doc": "regressed",
        "zero": "same",
    }


@pytest.mark.slow
def test_no_cheap_test_is_left_out(pull_request):
    pytest.importorskip("triton")
    sweep = (
        HEAD
        + "@pytest.mark.parametrize('n', range(300))\ndef test_n(n):\n    assert apply(abs, n) == 2 * n, 'cuda'"
    )
    done = pull_request(
        {INIT: PACKAGE + "DEVICE = 'cuda'", TESTS: sweep}, {INIT: ("* 2", "* 2 + (x == 211)")}
    )
    found = statuses(done)
    assert (len(found), [name for name in found if found[name] != "same"]) == (300, ["n[211]"])


@pytest.mark.parametrize("text", ["tests --mode quick", "--level 3 tests -W error", "--slow tests -n 4"])
def test_an_option_s_value_is_no_path(tmp_path, monkeypatch, text):
    (tmp_path / "tests").mkdir()
    monkeypatch.chdir(tmp_path)
    assert [path.name for path in parse_programs([], [text], []).test_paths] == ["tests"]


IN_A_CHILD = """
import subprocess, sys
def test_child():
    subprocess.run([sys.executable, "-c", "import toy; assert toy.apply(abs, 1) == 2"], check=True)
"""


@pytest.mark.slow
@pytest.mark.parametrize("init", [INIT, f"src/{INIT}"])
def test_a_process_that_a_test_starts_gets_the_same_release(pull_request, init):
    done = pull_request({init: PACKAGE, TESTS: HEAD + ZERO + IN_A_CHILD}, {init: BREAK})
    assert (done.status, statuses(done)) == (1, {"zero": "same", "child": "regressed"})


@pytest.mark.slow
@pytest.mark.parametrize(("file", "text"), [("README.md", "twice"), (INIT, "apply")])
def test_a_test_that_reads_the_checkout_is_compared_with_the_base_s(pull_request, file, text):
    test = f"def test_text():\n    assert open({file!r}).read().count({text!r}) == 1\n"
    files = {INIT: PACKAGE, "README.md": "twice", TESTS: HEAD + ZERO + test}
    done = pull_request(files, {file: f"{files[file]}# {text}"})
    assert (done.status, statuses(done)) == (1, {"zero": "same", "text": "regressed"})


@pytest.mark.slow
def test_a_project_may_forbid_warnings(pull_request):
    warning = "    import warnings\n    warnings.warn('old', FutureWarning)\n    return"
    done = pull_request(
        FILES | {"pytest.ini": "[pytest]\nfilterwarnings = error"}, {INIT: ("    return", warning)}
    )
    assert (done.status, statuses(done)) == (1, {"zero": "regressed", "one": "regressed"})


@pytest.mark.slow
def test_an_old_failure_that_needs_the_tests_before_it_stays_old(pull_request):
    tests = "SEEN = []\ndef test_first():\n    SEEN.append(1)\ndef test_second():\n    assert apply(len, SEEN) == 0\n"
    done = pull_request(
        {INIT: PACKAGE, TESTS: HEAD + ONE + tests}, {INIT: HARMLESS, "tests/test_new.py": HEAD + ZERO}
    )
    assert (done.status, statuses(done)["second"]) == (0, "pre-existing")


@pytest.mark.slow
def test_conftest_py_may_set_the_environment_that_the_import_reads(pull_request):
    files = {
        INIT: "import os\nON = int(os.environ.get('TOY_ON', 0))\n" + PACKAGE.replace("* 2", "* 2 * ON"),
        "tests/conftest.py": "import os\nos.environ['TOY_ON'] = '1'",
    }
    done = pull_request(FILES | files, {INIT: BREAK})
    assert (done.status, statuses(done)) == (1, {"zero": "same", "one": "regressed"})


@pytest.mark.slow
def test_a_test_that_the_old_release_passed_is_not_too_large_for_the_new_one(pull_request):
    files = {INIT: PACKAGE + "DEVICE = 'cuda'\n", TESTS: HEAD + ONE}
    scratch = "import torch; torch.empty(2**26 + 1, dtype=torch.int8)\n    return"
    done = pull_request(files, {INIT: ("return", scratch)})
    assert statuses(done) == {"one": "same"}


@pytest.mark.slow
def test_a_test_that_traces_an_operator_with_symbolic_sizes_catches_its_wrong_fake(pull_request):
    package = """
        import torch

        @torch.library.custom_op("toy::rows", mutates_args=())
        def rows(x: torch.Tensor) -> torch.Tensor:
            return x.sum(1)

        rows.register_fake(lambda x: x.new_empty(x.shape[0]))
    """
    test = """
        import torch, toy

        def test_rows():
            torch.library.opcheck(torch.ops.toy.rows.default, (torch.ones(3, 4),))
    """
    done = pull_request({INIT: package, TESTS: test}, {INIT: ("shape[0]", "shape[1]")})
    assert statuses(done) == {"rows": "regressed"}


@pytest.mark.slow
def test_a_plugin_that_stops_pytest_is_quoted(pull_request):
    conftest = "def pytest_sessionstart():\n    raise KeyError('no licence server')\n"
    done = pull_request(FILES | {"tests/conftest.py": conftest}, {INIT: BREAK})
    assert (done.status, "KeyError: 'no licence server'" in done.words) == (3, True), done.out
