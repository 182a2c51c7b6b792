"""Each check in on_device/ as a test of its own. The selected ones share a process, which has the emulated GPU."""

import ast
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

pytest.importorskip("triton")
pytestmark = pytest.mark.xdist_group("on_device")
FOLDER = Path(__file__).with_name("on_device")
CHECKS = [
    f"{file.name}::{node.name}"
    for file in sorted(FOLDER.glob("check_*.py"))
    for node in ast.parse(file.read_text()).body
    if isinstance(node, ast.FunctionDef) and node.name.startswith("test_")
]


@pytest.fixture(scope="session")
def results(request, tmp_path_factory):
    """For each check, the JUnit elements of its parameter sets."""
    selected = [
        item.callspec.params["check"] for item in request.session.items if item.path == Path(__file__)
    ]
    junit = tmp_path_factory.mktemp("checks") / "junit.xml"
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        f"--junitxml={junit}",
        *(f"{FOLDER}/{each}" for each in selected),
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED), done.stdout + done.stderr
    found = {}
    for case in ElementTree.parse(junit).iter("testcase"):
        check = f"{case.get('classname').rpartition('.')[2]}.py::{case.get('name').partition('[')[0]}"
        found.setdefault(check, []).append(case)
    return found


@pytest.mark.parametrize("check", CHECKS)
def test_on_the_device(results, check):
    cases = results[check]
    failures = [
        f"{case.get('name')}\n{each.text}"
        for case in cases
        for each in case
        if each.tag in ("failure", "error")
    ]
    if failures:
        pytest.fail("\n\n".join(failures), pytrace=False)
    if all(case.find("skipped") is not None for case in cases):
        pytest.skip(cases[0].find("skipped").get("message"))
