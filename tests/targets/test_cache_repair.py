"""A cache entry is verified before it is used, and is repaired if it is damaged."""

import errno
import os
import shutil
import subprocess
import sys

import pytest

from harness.common.errors import HarnessError
from harness.targets import cache, lease, manifest
from tests.support.local_index import install, wheel

FILES = {"toy/__init__.py": "", "toy/ops.py": "SCALE = 2", "toy/table.json": "[1, 2]"}


def rewrite_unnoticeably(path):
    before = path.stat()
    path.write_text("SCALE = 3")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def hide_ops(root):
    (root / "toy/ops").mkdir()
    (root / "toy/ops/__init__.py").touch()


DAMAGE = {
    "missing": lambda root: (root / "toy/ops.py").unlink(),
    "missing folder": lambda root: shutil.rmtree(root / "toy"),
    "truncated data": lambda root: (root / "toy/table.json").write_text("[1"),
    "same size and time": lambda root: rewrite_unnoticeably(root / "toy/ops.py"),
    "hidden by a package": hide_ops,
    "added module": lambda root: (root / "numpy.py").touch(),
}


def contents(root):
    return {path.relative_to(root).as_posix(): path.read_text() for path in root.rglob("*") if path.is_file()}


@pytest.fixture
def hold(write, tmp_path, monkeypatch):
    """One run's use of an entry. `during` is what its package writes, and `hold.fills` counts installs."""
    monkeypatch.setenv("HARNESS_CACHE", str(tmp_path / "cache"))

    def fill(draft):
        run.fills += 1
        write(draft, FILES)

    def run(during=None):
        with lease.run():
            root = lease.held(cache.location("releases", "toy"), fill)
            return write(root, during or {})

    run.fills = 0
    return run


@pytest.fixture
def make_read_only(monkeypatch):
    """File modes would not stop root."""

    def refuse(*_):
        raise OSError(errno.EROFS, "Read-only file system")

    return lambda: monkeypatch.setattr(cache, "lock", refuse)


@pytest.mark.parametrize("has_manifest", [True, False])
@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_repaired_once(hold, damage, has_manifest):
    root = hold()
    DAMAGE[damage](root)
    if not has_manifest:
        cache.manifest_path(root).write_text("{")
    assert contents(hold()) == FILES
    fills = hold.fills
    assert (contents(hold()), hold.fills) == (FILES, fills)


@pytest.mark.parametrize("has_manifest", [True, False])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_read_only_cache_serves_until_it_is_damaged(hold, make_read_only, damage, has_manifest):
    root = hold()
    if not has_manifest:
        cache.manifest_path(root).unlink()
    make_read_only()
    assert hold() == root
    DAMAGE[damage](root)
    with pytest.raises(HarnessError, match=r"is damaged in the cache .* Set HARNESS_CACHE"):
        hold()


def test_what_a_package_writes_as_it_runs_is_kept(hold):
    written = {"toy/__pycache__/ops.pyc": "code", "toy/made.py": "", "toy/table.json": "[3]", "toy/log": ""}
    hold(during=written)
    assert (contents(hold()), hold.fills) == (FILES | written, 1)


def test_damaged_bytecode_is_dropped_without_an_install(hold):
    root = hold(during={"toy/__pycache__/ops.pyc": "code"})
    (root / "toy/__pycache__/ops.pyc").write_text("co")
    assert (contents(hold()), hold.fills) == (FILES, 1)


def test_a_copied_cache_stays_valid_and_is_read_only_once(hold, tmp_path, monkeypatch):
    hold()
    shutil.copytree(tmp_path / "cache", tmp_path / "copy", copy_function=shutil.copy)
    monkeypatch.setenv("HARNESS_CACHE", str(tmp_path / "copy"))
    root = hold()
    for _ in range(1000):  # Until the file system's clock has moved on.
        if all(any(file.stamp) for file in manifest.load(hold()).installed.values()):
            break
    monkeypatch.setattr(manifest, "_digest", None)
    assert (hold(), hold.fills) == (root, 1)


@pytest.mark.slow
def test_a_repair_leaves_another_run_its_files(hold, write):
    root = hold()
    code = "import sys, pathlib, harness.targets.lease as lease; lease.held(pathlib.Path(sys.argv[1]), None); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, root], **pipes) as other:
        other.stdout.readline()
        written = {"toy/made.py": ""}
        write(root, written)
        assert (contents(hold()), hold.fills) == (FILES | written, 1)
        untouched = (root / "toy/__init__.py").stat().st_ino
        DAMAGE["missing"](root)
        hide_ops(root)
        assert (contents(hold()), (root / "toy/__init__.py").stat().st_ino) == (FILES | written, untouched)
        other.communicate(b"\n")


@pytest.mark.slow
def test_a_release_and_its_dependencies_from_an_index(index):
    wheel(index.folder, "1.0", metadata="Requires-Dist: toyhelper\n")
    wheel(index.folder, "1.0", "X = 1", name="toyhelper")
    release = install("1.0")
    names = list(release.files())
    helper = release.dependencies[0] / "toyhelper/__init__.py"
    helper.write_text("")
    (release.root / "toy/log").touch()
    assert (list(install("1.0").files()), helper.read_text()) == (names, "X = 1")

    for entry in cache.entries():
        cache.manifest_path(entry).unlink()
    with pytest.raises(HarnessError, match=r"its list of files is missing.*could not be installed again"):
        install("1.0", offline=True)
    assert install("1.0") == release
    assert install("1.0", offline=True) == release

    (release.root / "toy/__init__.py").unlink()
    with pytest.raises(HarnessError, match=r"toy/__init__.py is missing.*could not be installed again"):
        install("1.0", offline=True)
