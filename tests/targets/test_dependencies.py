"""A release gets its dependencies, whatever they ask of torch and however pip is set up."""

import pytest

from harness.common.errors import HarnessError
from harness.targets.resolving import installed_version
from harness.worker.moved_dependency import advice_on
from tests.support.local_index import install, wheel


def beside(release):
    return sorted(path.stem for folder in release.dependencies for path in folder.glob("*.dist-info"))


@pytest.mark.slow
def test_a_dependency_that_caps_torch_gets_the_installed_one(index):
    wheel(index.folder, "1.0", metadata="Requires-Dist: helper[more]\n")
    wheel(index.folder, "1", name="helper")
    wheel(index.folder, "2", name="helper", metadata="Requires-Dist: torch<2\nRequires-Dist: inner; extra == 'more'\n")  # fmt: skip
    wheel(index.folder, "1", name="inner", metadata="Requires-Dist: triton==1.0\n")
    assert [each for each in beside(install("1.0")) if "triton" not in each] == ["helper-2", "inner-1"]


@pytest.mark.slow
def test_a_dependency_that_is_built_for_each_torch_gets_the_version_for_this_one(index):
    wheel(index.folder, "1.0", metadata="Requires-Dist: vision\n")
    wheel(index.folder, "1", name="vision", metadata=f"Requires-Dist: torch=={installed_version('torch')}\n")
    wheel(index.folder, "2", name="vision", metadata="Requires-Dist: torch==99.0\n")
    assert "vision-1" in beside(install("1.0"))


@pytest.mark.slow
def test_a_conflict_is_settled_although_another_dependency_pins_torch(index):
    needs = ["pinned==1", "helper", "vision"]
    wheel(index.folder, "1.0", metadata="".join(f"Requires-Dist: {need}\n" for need in needs))
    wheel(index.folder, "1", name="vision", metadata="Requires-Dist: torch==1.0\n")
    for version in "123":
        wheel(index.folder, version, name="pinned")
        wheel(index.folder, version, name="helper", metadata=f"Requires-Dist: pinned>={version}\n")
    chosen = [each for each in beside(install("1.0")) if "triton" not in each]
    assert chosen == ["helper-1", "pinned-1", "vision-1"]


@pytest.mark.slow
def test_a_conflict_that_no_older_version_settles_is_named(index):
    wheel(index.folder, "1.0", metadata="Requires-Dist: pinned==1\nRequires-Dist: helper\n")
    for version in "12":
        wheel(index.folder, version, name="pinned")
        wheel(index.folder, version, name="helper", metadata="Requires-Dist: pinned>=2\n")
    with pytest.raises(HarnessError, match="They do not go together"):
        install("1.0")


@pytest.mark.slow
def test_settings_for_the_users_own_installs_do_not_apply(index, tmp_path, monkeypatch):
    wheel(index.folder, "1.0", metadata="Requires-Dist: helper\n")
    wheel(index.folder, "1", name="helper")
    elsewhere = tmp_path / "elsewhere"
    settings = tmp_path / "pip.conf"
    settings.write_text(
        f"[install]\ndry-run = true\nno-deps = true\nprefix = {elsewhere}\nroot = {elsewhere}\n"
    )
    monkeypatch.setenv("PIP_CONFIG_FILE", str(settings))
    monkeypatch.setenv("PIP_TARGET", str(elsewhere))
    release = install("1.0")
    assert ("toy/__init__.py" in release.files(), "helper-1" in beside(release)) == (True, True)
    assert not elsewhere.exists()


@pytest.mark.parametrize(
    ("code", "advice"),
    [
        ("from numpy import a_name_that_moved", "--old-with 'numpy<"),
        ("import numpy; numpy.a_name_that_moved", "--old-with 'numpy<"),
        ("import numpy.a_module_that_moved", "--old-with 'numpy<"),
        ("import a_library_that_is_not_installed", "does not declare it"),
        ("import toy.its_own_module", ""),
        ("from os import a_name_that_moved", ""),
    ],
)
def test_a_failed_import_names_the_dependency_to_pin(code, advice):
    with pytest.raises((ImportError, AttributeError)) as caught:
        exec(code)
    said = advice_on(caught.value, "toy")
    assert advice in said if advice else said == ""


@pytest.mark.slow
def test_a_backport_does_not_hide_the_standard_library(index):
    wheel(index.folder, "1.0", metadata="Requires-Dist: helper\n")
    wheel(index.folder, "1", name="helper", files={"argparse.py": "", "enum/__init__.py": ""})
    names = {path.stem for folder in install("1.0").dependencies for path in folder.iterdir()}
    assert names & {"helper", "argparse", "enum"} == {"helper"}


@pytest.mark.slow
def test_a_pinned_numpy_gets_the_libraries_of_ours_that_work_with_it(index):
    wheel(index.folder, "1.0", metadata="Requires-Dist: numpy==1.0\n")
    wheel(index.folder, "1.0", name="numpy")
    wheel(index.folder, "0.5.0.1", name="ml_dtypes", metadata="Requires-Dist: numpy\n")
    wheel(index.folder, "99", name="ml_dtypes", metadata="Requires-Dist: numpy>=2\n")
    assert [each for each in beside(install("1.0")) if "triton" not in each] == [
        "ml_dtypes-0.5.0.1",
        "numpy-1.0",
    ]
