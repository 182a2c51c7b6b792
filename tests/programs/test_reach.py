"""Which tests a change can reach, by their source alone. The package's `a` changes, and its `b` does not."""

import shutil

import pytest

from harness.changes.impact import analyse_impact
from harness.programs.checkout_code import CheckoutCode
from harness.programs.edits import Checkouts
from harness.programs.reach import Reachability, reach_of_tests
from harness.targets.release import Release

INIT, TESTS, CONFTEST = "toy/__init__.py", "tests/test_toy.py", "tests/conftest.py"
PACKAGE = "LIMIT = 5\ndef a(x):\n    return x + 1\ndef b(x):\n    return x\n"
CHANGE = {INIT: PACKAGE.replace("+ 1", "+ 2")}
HEAD = "import pytest, toy\n"
OF_B = "def test_it():\n    toy.b(1)\n"
WITH_FIXTURE = "def test_it(made):\n    toy.b(made)\n"
BY_NAME = "def test_it():\n    getattr(toy, 'xb'[1])(1)\n"
READS = "def test_it():\n    open('README.md')\n"


def fixture(options="", body="toy.a(1)"):
    return f"{HEAD}@pytest.fixture({options})\ndef made():\n    return {body}\n"


CASES = {
    "another function": (OF_B, {}, CHANGE, Reachability.NONE),
    "the function": ("def test_it():\n    toy.a(1)\n", {}, CHANGE, Reachability.DIRECT),
    "under another name": ("from toy import a as c\ndef test_it():\n    c(1)\n", {}, CHANGE, Reachability.DIRECT),
    "in a patch": ("def test_it(mocker):\n    mocker.spy('toy.a')\n", {}, CHANGE, Reachability.DIRECT),
    "a constant": ("def test_it():\n    assert toy.LIMIT\n", {}, {INIT: PACKAGE.replace("5", "0")}, Reachability.DIRECT),
    "a helper": ("from util import run\ndef test_it():\n    run()\n", {"tests/util.py": HEAD + "def run():\n    toy.a(1)\n"}, CHANGE, Reachability.DIRECT),
    "a fixture": (WITH_FIXTURE, {CONFTEST: fixture()}, CHANGE, Reachability.DIRECT),
    "a fixture that it does not use": (OF_B, {CONFTEST: fixture()}, CHANGE, Reachability.NONE),
    "an automatic fixture": (OF_B, {CONFTEST: fixture("autouse=True")}, CHANGE, Reachability.DIRECT),
    "a plugin's fixture": (WITH_FIXTURE, {CONFTEST: "pytest_plugins = ['shared']", "shared.py": fixture()}, CHANGE, Reachability.DIRECT),
    "a call at import": ("toy.a(1)\n" + OF_B, {}, CHANGE, Reachability.DIRECT),
    "shared state": ("SEEN = []\ndef test_first():\n    SEEN.append(toy.a(1))\ndef test_it():\n    assert SEEN\n", {}, CHANGE, Reachability.DIRECT),
    "a computed name": (BY_NAME, {}, CHANGE, Reachability.UNKNOWN),
    "a computed name, where no trace would show": (BY_NAME, {}, {INIT: PACKAGE.replace("5", "0")}, Reachability.POSSIBLE),
    "a computed name in a shared fixture": (WITH_FIXTURE, {CONFTEST: fixture("scope='session'", "vars(toy)")}, CHANGE, Reachability.POSSIBLE),
    "a name from its parameters": ("@pytest.mark.parametrize('name', ['b'])\ndef test_it(name):\n    getattr(toy, name)\n", {}, CHANGE, Reachability.NONE),
    "an unknown library": ("import not_here\ndef test_it():\n    not_here.run()\n", {}, CHANGE, Reachability.UNKNOWN),
    "a process": ("from subprocess import run\ndef test_it():\n    run('ls')\n", {}, {"README.md": "new"}, Reachability.POSSIBLE),
    "a file, when code changes": (READS, {}, CHANGE, Reachability.POSSIBLE),
    "the document that it reads": (READS, {}, {"README.md": "new"}, Reachability.POSSIBLE),
    "another document": (READS, {}, {"docs/page.rst": "new"}, Reachability.NONE),
    "its own edit": (OF_B, {}, {TESTS: HEAD + OF_B.replace("1", "2")}, Reachability.DIRECT),
    "its own comment": (OF_B, {}, {TESTS: HEAD + OF_B + "# New."}, Reachability.NONE),
    "an edited conftest.py": (OF_B, {}, {CONFTEST: "X = 1"}, Reachability.DIRECT),
    "edited data": (OF_B, {}, {"tests/data/sizes.json": "1"}, Reachability.DIRECT),
    "another test file": (OF_B, {}, {"tests/test_new.py": HEAD + OF_B}, Reachability.NONE),
    "another test file's effect": (OF_B, {}, {"tests/test_new.py": "import os\nos.environ['X'] = '1'"}, Reachability.DIRECT),
    "another tool's settings": (OF_B, {}, {"pyproject.toml": "[tool.ruff]\nline-length = 1"}, Reachability.NONE),
    "pytest's settings": (OF_B, {}, {"pyproject.toml": "[tool.pytest]\naddopts = ['-Werror']"}, Reachability.DIRECT),
}  # fmt: skip


@pytest.mark.parametrize(("test", "others", "edits", "expected"), CASES.values(), ids=CASES)
def test_what_reaches_a_test(write, tmp_path, monkeypatch, test, others, edits, expected):
    old = write(tmp_path / "old", {INIT: PACKAGE, "README.md": "", TESTS: HEAD + test, **others})
    new = write(shutil.copytree(old, tmp_path / "new"), edits)
    monkeypatch.chdir(new)
    impact = analyse_impact(*(Release("toy", "", "", root, "toy") for root in (old, new)))
    reach = reach_of_tests(CheckoutCode([new / "tests"], "toy"), impact, Checkouts(new, old).edits)
    assert (impact is not None, reach[new / TESTS]["test_it"]) == (True, expected)
