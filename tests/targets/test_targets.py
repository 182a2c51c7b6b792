import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from harness.common.errors import BrokenRelease, UsageError
from harness.targets import cache
from harness.targets.spec import Spec, parse_target
from harness.worker.process import Pool
from tests.support.local_index import install

pytestmark = pytest.mark.slow

PROJECT = {
    "pyproject.toml": '[project]\nname = "Toy.Kernels"\nversion = "1.0"\ndependencies = ["torch", "roman==4.2"]',
    "src/toy/__init__.py": "import roman\nMARK = 'first'",
}


@pytest.mark.parametrize(
    ("text", "spec"),
    [
        ("v1.10.2", Spec("index", wanted="==1.10.2")),
        ("Latest", Spec("index")),
        ("liger_kernel==0.5.2", Spec("index", "liger_kernel", "==0.5.2")),
        ("git:feature/x", Spec("git", wanted="feature/x")),
        ("git+https://example.com/a.git@v1", Spec("git", wanted="v1", place="https://example.com/a.git")),
        ("git+ssh://git@example.com/a.git", Spec("git", wanted="HEAD", place="ssh://git@example.com/a.git")),
        ("git+git@example.com:a.git@x/y", Spec("git", wanted="x/y", place="git@example.com:a.git")),
    ],
)
def test_parsing(text, spec):
    assert parse_target(text) == spec


@pytest.mark.parametrize("text", ["", "main", "git:", "git:--upload-pack=x", "no/such/folder", "missing.whl"])
def test_what_is_no_target_is_refused(text):
    with pytest.raises(UsageError):
        parse_target(text)


def test_a_project_as_a_folder_an_sdist_a_wheel_and_a_version(write, tmp_path):
    project, links = write(tmp_path / "toy_kernels-1.0", PROJECT), tmp_path / "my wheels"
    folder = install(project, "toy-kernels")
    assert sorted(path.name for path in project.iterdir()) == ["pyproject.toml", "src"]
    with tarfile.open(sdist := tmp_path / "toy_kernels-1.0.tar.gz", "w:gz") as archive:
        archive.add(project, project.name)
    subprocess.run(
        [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", links, project], check=True
    )
    releases = [
        folder,
        install(sdist, "toy-kernels"),
        install(next(links.iterdir()), "toy-kernels"),
        install("1.0", "toy-kernels", find_links=[links], offline=True),
    ]
    assert {(release.module, release.version) for release in releases} == {("toy", "1.0")}
    assert [path.name for path in folder.dependencies[0].glob("*.dist-info")] == ["roman-4.2.dist-info"]
    shutil.rmtree(links)
    assert {install(text, "toy-kernels", offline=True).root for text in ("1.0.0", "latest")} == {
        releases[-1].root
    }


def test_a_compiled_extension_is_built_and_a_failed_build_gives_the_compiler_s_reason(write, tmp_path):
    setup = "from setuptools import *\nimport torch\nsetup(name='native', version='1', ext_modules=[Extension('native.core', ['core.c'])], packages=['native'])"
    write(tmp_path, {"setup.py": setup, "native/__init__.py": "", "core.c": "int answer = 42;"})
    assert list(install(tmp_path, "native").root.glob("native/core.*.so"))
    write(tmp_path, {"core.c": "int answer = unheard_of;"})
    with pytest.raises(BrokenRelease, match="unheard_of"):
        install(tmp_path, "native")


def test_git_refs_and_a_shallow_clone(cli, git, write, tmp_path, monkeypatch):
    repository = write(tmp_path / "repository", {"toy/__init__.py": "MARK = 1"})
    for step in (["init", "-b", "main"], ["add", "."], ["commit", "-m", "One"], ["checkout", "-b", "next"]):
        git(repository, *step)
    write(repository, {"toy/__init__.py": "MARK = 2"})
    git(repository, "commit", "-am", "Two")
    monkeypatch.chdir(repository)
    for target, mark in (("git:main", "1"), (f"git+{repository.as_uri()}@next", "2")):
        assert (install(target, "toy").root / "toy/__init__.py").read_text() == f"MARK = {mark}"
    git(tmp_path, "clone", "--depth=1", repository.as_uri(), "shallow")
    monkeypatch.delenv("GITHUB_BASE_REF", raising=False)
    git(tmp_path / "shallow", "update-ref", "--no-deref", "-d", "refs/remotes/origin/HEAD")
    done = cli("gate", cwd=tmp_path / "shallow")
    assert (done.status, "git fetch --unshallow" in done.err) == (3, True)


def test_a_worker_imports_the_release_and_not_an_installed_copy(write, tmp_path):
    """`rich` is installed here, and this release of it would be told apart by its error."""
    ours = install(write(tmp_path / "a", {"rich/__init__.py": "raise ValueError('the release')"}), "rich")
    assert Path(install("installed", "rich").root, "rich", "console.py").is_file()
    redirect = "import sys, json\nsys.modules['rich'] = json"
    impostor = install(write(tmp_path / "b", {"rich/__init__.py": redirect}), "rich")
    with Pool([], "cpu") as pool:
        for release, words in (
            (ours, "ValueError: the release"),
            (impostor, "not the release that was asked for"),
        ):
            with pytest.raises(BrokenRelease, match=words):
                pool.worker(release).ready()


def test_a_half_finished_install_is_never_used():
    def interrupted(draft):
        (draft / "half").touch()
        raise KeyboardInterrupt

    place = cache.location("releases", "interrupted")
    with pytest.raises(KeyboardInterrupt):
        cache.entry(place, interrupted)
    assert [path.name for path in cache.entry(place, lambda draft: (draft / "whole").touch()).iterdir()] == [
        "whole"
    ]


def test_bisecting_commits_steps_around_a_broken_one(cli, git, write, tmp_path):
    git(tmp_path, "init", "-b", "main")
    good, bad = "def f(a): ...", "def f(a, b): ..."
    for number, text in enumerate([good, good, good, good, good, bad, bad]):
        write(
            tmp_path,
            {"toy/__init__.py": text, "step.txt": str(number), "pyproject.toml": "[project" * (number == 3)},
        )
        git(tmp_path, "add", ".")
        git(tmp_path, "commit", "-m", str(number))
    done = cli("bisect", "git:main~6", "git:main", "--only", "api", cwd=tmp_path)
    assert "skipped" in done.out
    culprit = git(tmp_path, "rev-parse", "main~1").strip()
    assert (done.status, done.out.splitlines()[-1]) == (0, f"The first bad one is git:{culprit}."), done.out
