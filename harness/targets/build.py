"""Turns a wheel, an sdist or a source tree into importable files."""

import os
import re
import shutil
import sys
import tarfile
import tempfile
import tomllib
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from harness.errors import BrokenRelease, HarnessError
from harness.suite.loading import Package
from harness.targets.dependencies import overlay
from harness.targets.index import Index, PipFailed, last_words

# From this version setuptools builds wheels without the `wheel` package.
_SETUPTOOLS = "setuptools>=70.1"


def is_project(folder: Path) -> bool:
    """A pyproject.toml that only configures tools does not make a folder something to build."""
    if (folder / "setup.py").is_file():
        return True
    return (folder / "pyproject.toml").is_file() and bool(
        {"project", "build-system"} & set(pyproject(folder))
    )


def pyproject(folder: Path) -> dict[str, Any]:
    try:
        return tomllib.loads((folder / "pyproject.toml").read_text("utf-8-sig"))
    except FileNotFoundError:
        return {}
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise BrokenRelease(f"The pyproject.toml of {folder.name} cannot be read: {error}") from None


def unpack(archive: Path, folder: Path) -> None:
    """Neither extractor writes outside `folder`, whatever names the archive holds."""
    try:
        if zipfile.is_zipfile(archive):
            with zipfile.ZipFile(archive) as zipped:
                zipped.extractall(folder)
        else:
            with tarfile.open(archive) as tarred:
                tarred.extractall(folder, filter="data")
    except (tarfile.TarError, zipfile.BadZipFile, EOFError) as error:
        reason = str(error).splitlines()[0].rstrip(":")
        raise HarnessError(
            f"{archive.name} cannot be unpacked ({reason}). Download or build it again."
        ) from None


def tool_environment(requires: Sequence[str], index: Index) -> dict[str, str]:
    """Build tools on top of this environment: an extension must compile against the torch it will run on."""
    floor = [_SETUPTOOLS] if any(re.fullmatch(r"setuptools\s*(>[^,]*)?", need) for need in requires) else []
    tools = overlay([*requires, *floor], index)
    programs = [*(tool / "bin" for tool in tools), Path(sys.executable).parent, os.environ.get("PATH", "")]
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, [*map(str, tools), os.environ.get("PYTHONPATH")])),
        "PATH": os.pathsep.join(map(str, programs)),
    }


def install_archive(archive: Path, site: Path, index: Index, package: Package) -> None:
    if archive.suffix.lower() == ".whl":
        try:
            index.pip("install", "--no-deps", "--no-compile", "--target", site, archive)
        except PipFailed as failure:
            raise HarnessError(f"{archive.name} does not install here:\n{last_words(str(failure))}") from None
        return
    with tempfile.TemporaryDirectory() as scratch:
        unpack(archive, Path(scratch))
        inside = list(Path(scratch).iterdir())
        install_tree(inside[0] if len(inside) == 1 else Path(scratch), archive.name, site, index, package)


def install_tree(tree: Path, title: str, site: Path, index: Index, package: Package) -> None:
    """`tree` is a scratch copy: a build may write to it."""
    if not is_project(tree):
        shutil.copytree(tree / "src" if (tree / "src").is_dir() else tree, site, dirs_exist_ok=True)
        return
    declared = pyproject(tree).get("build-system", {}).get("requires", ["setuptools"])
    environment = tool_environment([*declared, *package.build_requires], index)
    if includes := [str(tree / folder) for folder in package.build_includes]:
        environment["CPATH"] = os.pathsep.join(filter(None, [*includes, os.environ.get("CPATH")]))
    if not (tree / "PKG-INFO").exists():  # A copy without its git history has no version to derive.
        environment["SETUPTOOLS_SCM_PRETEND_VERSION"] = "0"
    with tempfile.TemporaryDirectory() as wheels:
        try:
            index.pip(
                "wheel",
                "--no-deps",
                "--no-build-isolation",
                "--wheel-dir",
                wheels,
                tree,
                environment=environment,
            )
        except PipFailed as failure:
            raise BrokenRelease(f"{title} does not build:\n{last_words(str(failure))}") from None
        install_archive(next(Path(wheels).glob("*.whl")), site, index, package)
