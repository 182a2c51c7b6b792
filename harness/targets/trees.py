"""Source trees on disk: which files count, and which package they hold."""

import hashlib
import os
import re
import shutil
from pathlib import Path

from packaging.utils import canonicalize_name

from harness.common.errors import UsageError
from harness.targets import git

MAX_FILES = 100_000
NOT_PACKAGES = {
    "tests",
    "test",
    "docs",
    "examples",
    "benchmarks",
    "scripts",
    "bin",
    "setup",
    "conftest",
    "noxfile",
}


def source_files(folder: Path) -> list[Path]:
    found = git.working_files(folder)
    if found is None:
        found = []
        for parent, folders, names in os.walk(folder):
            folders[:] = [
                name
                for name in folders
                if not (name.startswith(".") or name == "__pycache__" or name.endswith(".egg-info"))
                and not Path(parent, name, "pyvenv.cfg").exists()
                and not (name == "build" and Path(parent) == folder)
            ]
            paths = (Path(parent, name) for name in (*names, *folders))
            found += [path for path in paths if path.is_file() or path.is_symlink()]
            if len(found) > MAX_FILES:
                break
    if len(found) > MAX_FILES:
        raise UsageError(f"{folder} holds more than {MAX_FILES} files. Name the project's own folder.")
    # Earlier reports are no part of a release, and would make every run look like a new one.
    reports = {path.parent for path in found if path.parent != folder and _is_report(path)}
    return sorted({p for p in found if "__pycache__" not in p.parts and reports.isdisjoint(p.parents)})


def _is_report(path: Path) -> bool:
    """One of the harness's own, and not any file of that name."""
    if path.name != "report.json" or not path.is_file():
        return False
    with path.open("rb") as file:
        return bool(re.match(rb'{\s*"schema": \d+,\s*"package": .*,\s*"verdict": ', file.read(1000)))


def _stays_a_link(base: Path, path: Path) -> bool:
    """As in a git export. Only a link to a file elsewhere has to be copied, or it would lead nowhere."""
    if not path.is_symlink():
        return False
    is_inside = not os.path.isabs(os.readlink(path)) and Path(os.path.realpath(path)).is_relative_to(base)
    return is_inside or not path.is_file()


def fingerprint(base: Path, files: list[Path]) -> str:
    digest = hashlib.sha256()
    for path in files:
        if _stays_a_link(base, path):
            digest.update(bytes(path.relative_to(base)) + b"\1" + os.fsencode(os.readlink(path)))
            if not path.is_file():
                continue
        with path.open("rb") as content:
            digest.update(
                bytes(path.relative_to(base)) + b"\0" + hashlib.file_digest(content, "sha256").digest()
            )
    return digest.hexdigest()


def copy_files(base: Path, files: list[Path], tree: Path) -> None:
    for path in files:
        copy = tree / path.relative_to(base)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, copy, follow_symlinks=not _stays_a_link(base, path))


def copy_tree(source: Path, place: Path) -> None:
    """Links are followed, but for those that lead nowhere or back into a folder that is being copied."""

    def endless(folder: str, names: list[str]) -> list[str]:
        above = {os.path.realpath(path) for path in (Path(folder), *Path(folder).parents)}
        paths = {name: os.path.join(folder, name) for name in names}
        return [n for n, path in paths.items() if not os.path.exists(path) or os.path.realpath(path) in above]

    place.mkdir(exist_ok=True)
    mode = place.stat().st_mode
    shutil.copytree(source, place, ignore=endless, dirs_exist_ok=True)
    place.chmod(mode)  # A scratch folder's own would shut out the cache's other users.


def importable_names(root: Path) -> list[str]:
    names = [path.stem for path in root.glob("*.py")]
    names += [path.name for path in root.iterdir() if path.is_dir() and any(path.rglob("*.py"))]
    return sorted(
        name for name in names if name.isidentifier() and name not in NOT_PACKAGES and name[0] != "_"
    )


def module_of(root: Path, package: str) -> str | None:
    """The name that a distribution is imported by, if its files make that plain."""
    names = importable_names(root)
    same = [name for name in names if canonicalize_name(name) == canonicalize_name(package)]
    packages = [name for name in names if (root / name / "__init__.py").is_file()]
    return next((found[0] for found in (same, packages, names) if len(found) == 1), None)
