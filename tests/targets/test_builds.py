"""A project is built as pip would build it, and with the indexes and the Triton that the user has."""

import os
import tomllib
from pathlib import Path

import pytest

from harness.common.errors import HarnessError
from harness.targets import dependencies
from harness.targets.index import Index
from tests.support.local_index import install, project, wheel

pytestmark = pytest.mark.slow

VERSIONINGIT = """
    [build-system]
    requires = ["setuptools", "versioningit"]
    build-backend = "setuptools.build_meta"
    [project]
    name = "toy"
    dynamic = ["version"]
    [tool.versioningit]
"""
SCM = VERSIONINGIT.replace('"versioningit"', '"setuptools-scm"').replace("versioningit]", "setuptools_scm]")


def tagged(git, folder):
    for step in (["init", "-b", "main"], ["add", "."], ["commit", "-m", "One"], ["tag", "v1.5"]):
        git(folder, *step)
    git(folder, "commit", "--allow-empty", "-m", "Two")
    return folder


def test_a_back_end_finds_the_repository_with_its_tags(git, write, tmp_path, monkeypatch):
    monkeypatch.chdir(tagged(git, write(tmp_path, {"pyproject.toml": VERSIONINGIT, "toy/__init__.py": ""})))
    before = git(tmp_path, "for-each-ref") + git(tmp_path, "count-objects")
    versions = [install(target).version for target in ("git:v1.5", ".", f"git+{tmp_path.as_uri()}@main")]
    assert [version.partition("+")[0] for version in versions] == ["1.5", "1.5.post1", "1.5.post1"]
    assert (
        git(tmp_path, "for-each-ref") + git(tmp_path, "count-objects") + git(tmp_path, "status", "-s")
        == before
    )


def test_tracked_data_files_are_in_the_release_on_both_sides(git, write, tmp_path, monkeypatch):
    files = {"pyproject.toml": SCM + "root = '..'", "toy/__init__.py": "", "toy/tuned.json": "{}"}
    monkeypatch.chdir(write(tmp_path / "python", files))
    tagged(git, tmp_path)
    write(tmp_path / "python", {"toy/new.json": "{}"})
    held = [sorted(name for name in install(target).files() if name.endswith("json") and "-info" not in name) for target in ("git:main", ".")]  # fmt: skip
    assert held == [["toy/tuned.json"], ["toy/new.json", "toy/tuned.json"]]


def test_a_back_end_gets_what_it_asks_for(index, tmp_path):
    wheel(index.folder, "1.0", name="asked")
    folder = project(tmp_path / "project", "1.0", "import asked")
    with (folder / "backend.py").open("a") as backend:
        backend.write("def get_requires_for_build_wheel(*_, **__):\n    return ['asked']\n")
    assert install(folder).version == "1.0"


@pytest.mark.parametrize("place", ["UV_DEFAULT_INDEX", "uv.toml", "pyproject.toml"])
def test_an_index_that_only_uv_knows_is_said_to_be_unread(index, tmp_path, monkeypatch, place):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pip.conf").write_text(f"[global]\nindex-url = {os.environ['PIP_INDEX_URL']}")
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    monkeypatch.delenv("PIP_INDEX_URL")
    if place.isupper():
        monkeypatch.setenv(place, "https://user:secret@example.invalid/simple")
        with pytest.raises(HarnessError, match=f"no release of toy(?s:.*){place} gives to uv is not read"):
            install("2.0")
    else:
        (tmp_path / place).write_text(f"[[{'tool.uv.' * (place != 'uv.toml')}index]]\nurl = 'https://example.invalid'")  # fmt: skip
    wheel(index.folder, "1.0")
    (notice,) = install("1.0").notices
    assert f"{place} gives to uv is not read" in notice and "example" not in notice


def test_a_triton_under_another_name_is_never_replaced(index, monkeypatch):
    pytest.importorskip("triton")
    version = dependencies.installed_version
    monkeypatch.setattr(
        dependencies, "installed_version", lambda name: None if name == "triton" else version(name)
    )
    wheel(index.folder, "99", name="triton")
    wheel(index.folder, "1.0", name="helper", metadata="Requires-Dist: triton>=99\n")
    (folder,) = dependencies.overlay(["triton", "helper"], Index())
    assert [path.name for path in folder.glob("*.dist-info")] == ["helper-1.0.dist-info"]
    own = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]["dependencies"]
    assert [need for need in own if "triton" in need] == []


def test_where_there_is_no_triton_a_release_that_needs_one_gets_it(index, write, tmp_path, monkeypatch):
    monkeypatch.setattr(dependencies, "has_triton", lambda: False)
    monkeypatch.setattr(dependencies, "_TRITON_FOR_TORCH", {})
    monkeypatch.setattr(dependencies, "_ANY_TRITON", "triton==99")
    folder = write(tmp_path / "project", {"toy/__init__.py": "import triton"})
    assert install(folder, offline=True).dependencies == ()  # Its kernels are then not checked.
    wheel(index.folder, "99", name="triton")
    assert [path.name for path in install(folder).dependencies[0].glob("*.dist-info")] == [
        "triton-99.dist-info"
    ]


def test_a_setup_file_that_needs_pkg_resources_builds(write, tmp_path):
    setup = "import pkg_resources, setuptools\nsetuptools.setup(name='toy', version='3', packages=['toy'])"
    assert install(write(tmp_path, {"setup.py": setup, "toy/__init__.py": ""})).version == "3"


def test_a_build_that_updates_its_submodules_finds_nothing_to_do(git, tmp_path, monkeypatch):
    update = "import subprocess; subprocess.run('git submodule update --init vendor'.split(), check=True)"
    project(tmp_path, "1", update)
    (tmp_path / ".gitmodules").write_text('[submodule "its name"]\npath = vendor\nurl = ./nowhere\n')
    git(tmp_path, "init", "-b", "main")
    git(tmp_path, "add", ".")
    git(tmp_path, "update-index", "--add", "--cacheinfo", f"160000,{'1' * 40},vendor")
    git(tmp_path, "commit", "-m", "One")
    monkeypatch.chdir(tmp_path)
    assert install("git:main").version == "1"
