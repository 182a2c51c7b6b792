"""`harness init` finds the project, and writes down only what it saw work."""

import tomllib

import pytest
import yaml

from harness.targets.install import package_named_by
from harness.targets.spec import parse_target
from tests.support.local_index import wheel

PROJECT = '[project]\nname = "{}"\nversion = "1"\n'
KERNEL = "# @triton.jit\nWIDTH = 1\n"


@pytest.mark.slow
def test_the_project_in_a_subfolder_is_gated_on_the_tests_that_can_run(cli, git, write, tmp_path):
    wheel(tmp_path / "wheels", "1", name="checker")
    wheel(tmp_path / "wheels", "1", name="plugin")
    wheel(tmp_path / "wheels", "1", name="expecttest")  # Well known, so it need not be declared.
    top = write(
        tmp_path / "repository",
        {
            "site/pyproject.toml": PROJECT.format("pages"),
            "site/pages/__init__.py": "",
            "python/pyproject.toml": PROJECT.format("toy")
            + '[project.optional-dependencies]\ntest = ["checker", "plugin", "unused"]\n'
            + '[tool.setuptools]\npackages = ["toy"]\n[tool.pytest.ini_options]\naddopts = "-p plugin"\n',
            "python/toy/__init__.py": KERNEL,
            "python/unit/tests/test_a.py": "import checker, expecttest, toy\ndef test_a(): assert toy.WIDTH == 1\ndef test_b(): assert toy.WIDTH == 2",
            "python/serving/tests/test_b.py": "import a_library_that_is_not_installed\ndef test_c(): ...",
        },
    )
    git(top, "init")
    done = cli("init", "--offline", "--find-links", "../wheels", cwd=top)
    assert done.status == 0, done.err
    table = tomllib.loads((top / "python/pyproject.toml").read_text())["tool"]["harness"]
    assert table == {
        "package": "toy",
        "unchecked": "fail",
        "pytest": ["unit/tests"],
        "requires": ["checker", "expecttest", "plugin"],
    }
    for words in (
        "2 test functions can be collected",
        "1 passed",
        "1 failed",
        "a_library_that_is_not_installed",
    ):
        assert words in done.words
    workflow = yaml.safe_load((top / ".github/workflows/kernel-harness.yml").read_text())
    assert workflow["jobs"]["gate"]["steps"][-1]["with"] == {"folder": "python"}
    assert not (top / "python/harness_suite.py").exists()


def test_of_two_projects_with_kernels_the_user_chooses(cli, write, tmp_path):
    for name in ("one", "two"):
        write(tmp_path / name, {"pyproject.toml": PROJECT.format(name), f"{name}/__init__.py": KERNEL})
    done = cli("init", cwd=tmp_path)
    assert (done.status, "several projects here: one" in done.err) == (2, True)


@pytest.mark.slow
@pytest.mark.extended
def test_a_library_that_has_moved_on_is_capped(cli, write, tmp_path):
    for version, code in (("1.0", "NAME = 1"), ("1.1", "NAME = 1"), ("2.0", "")):
        wheel(tmp_path / "wheels", version, code, name="library")
    wheel(tmp_path / "wheels", "1", name="add_on")
    project = write(
        tmp_path / "project",
        {
            "pyproject.toml": PROJECT.format("toy")
            + 'dependencies = ["library"]\noptional-dependencies = {all = ["add-on"]}\n',
            "toy/__init__.py": "from library import NAME\ntry: import add_on\nexcept ImportError: raise ImportError('Run `pip install add-on`')",
        },
    )
    done = cli("init", "--offline", "--find-links", "../wheels", cwd=project)
    table = tomllib.loads((project / "pyproject.toml").read_text())["tool"]["harness"]
    assert (table["requires"], "does not import" in done.words) == (["add-on", "library<2"], False)


def test_the_name_is_read_from_setup_where_the_folders_do_not_tell(write, tmp_path):
    setup = 'NAME = "fast_ops"\nraise SystemExit\nsetuptools.setup(name=NAME)'
    write(tmp_path, {"setup.py": setup, "fast_ops/__init__.py": "", "hopper/__init__.py": ""})
    assert package_named_by(parse_target(str(tmp_path))) == "fast_ops"
