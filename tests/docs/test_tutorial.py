"""docs/gating.md, step by step, with the harness installed as its users install it."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from harness.targets.git import working_files
from harness.targets.trees import copy_files

pytestmark = pytest.mark.slow

pytest.importorskip("triton")
ROOT = Path(__file__).parents[2]
KERNEL = re.search(r"```python\n(.*?)```", (ROOT / "docs/gating.md").read_text(), re.DOTALL)[1]
PYPROJECT = """
    [project]
    name = "my-fast-kernels"
    version = "1.0"

    [tool.setuptools.packages.find]
    where = ["src"]
"""


def commit(git, folder):
    for step in (["init", "-b", "main"], ["add", "."], ["commit", "-m", "A step"]):
        git(folder, *step)


def install(git, folder, source):
    """The harness in a folder of its own, from a copy of this checkout."""
    checkout, pip = folder / "checkout", [sys.executable, "-m", "pip", "--quiet"]
    copy_files(ROOT, working_files(ROOT), checkout)
    commit(git, checkout)
    requirement = f"git+{checkout.as_uri()}"
    if source == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", folder, checkout], check=True)
        (requirement,) = folder.glob("*.whl")
    subprocess.run([*pip, "install", "--no-deps", "--target", folder / "site", requirement], check=True)
    shutil.rmtree(checkout)
    return folder / "site"


@pytest.mark.parametrize("source", [pytest.param("wheel", marks=pytest.mark.extended), "git URL"])
def test_from_init_to_a_red_gate_and_back(source, git, write, tmp_path):
    site, project = install(git, tmp_path, source), tmp_path / "my projéct"
    theirs = "raise SystemExit('the harness imported a folder of the project')"
    write(
        project, {"pyproject.toml": PYPROJECT, "src/mykernels/__init__.py": KERNEL, ".gitignore": "reports/"}
    )
    write(project, {"impl/__init__.py": theirs, "suites/__init__.py": theirs})
    module = project / "src/mykernels/__init__.py"

    def harness(*arguments):
        environment = {**os.environ, "PYTHONPATH": str(site), "GITHUB_BASE_REF": ""}
        environment.pop("PYTHONDONTWRITEBYTECODE", None)
        done = subprocess.run(
            [site / "bin/harness", *arguments], cwd=project, env=environment, capture_output=True, text=True
        )
        return done.returncode, " ".join((done.stdout + done.stderr).split())

    status, said = harness("init")
    assert (status, "1 of 1 public functions" in said) == (0, True), said
    commit(git, project)
    git(project, "checkout", "-b", "change")

    module.write_text(KERNEL.replace("    x, y = x.contiguous(), y.contiguous()\n", ""))
    status, said = harness("gate") if source == "wheel" else harness("gate", "--cases", "1")
    assert (status, "REGRESSED mykernels/__init__.py:15, add - x, y =" in said) == (1, True), said
    assert git(project, "status", "--porcelain") == " M src/mykernels/__init__.py\n"
    assert (
        "::error file=src/mykernels/__init__.py,line=15," in harness("report", "--format", "annotations")[1]
    )
    assert ": 1 op regressed</h1>" in harness("report", "--format", "html")[1]

    if source == "wheel":  # The rest does not depend on how the harness was installed.
        assert list(site.glob("**/test_*.py")) == []
        with (project / "pyproject.toml").open("a") as policy:
            policy.write('fail_on = ["api"]\n')
        for flags, expected, words in (
            ([], 0, "The edited copies were used"),
            (["--base-policy"], 1, "The base's copies"),
        ):
            status, said = harness("gate", "--no-causes", "--cases", "1", "--only", "numerics,api", *flags)
            assert (status, words in said) == (expected, True), said
        git(project, "checkout", "pyproject.toml")

        module.write_text(KERNEL.replace("add_kernel", "summing").replace("inside", "mask"))
        status, said = harness("gate", "--cases", "1")
        assert (status, "no regression" in said) == (0, True), said
