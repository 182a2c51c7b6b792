"""Turns a wheel, an sdist or a source tree into importable files."""

import ast
import os
import re
import sys
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import build

from harness.common.errors import BrokenRelease, HarnessError, UsageError
from harness.common.files import read_toml
from harness.suite.loading import Package
from harness.targets import archives, excerpt, git, native_sources, trees
from harness.targets.dependencies import overlay
from harness.targets.extensions import capture, recipe
from harness.targets.index import UNCONSTRAINED, Index
from harness.targets.pip import PipFailed, last_words, other_python, run_tool

# From this version setuptools builds wheels without the `wheel` package.
_SETUPTOOLS = "setuptools>=70.1"
_WITH_PKG_RESOURCES = "setuptools<81"


class _Uninstallable(HarnessError):
    pass


def is_project(folder: Path) -> bool:
    """A pyproject.toml that only configures tools does not make a folder something to build."""
    if (folder / "setup.py").is_file():
        return True
    return (folder / "pyproject.toml").is_file() and bool(
        {"project", "build-system"} & set(pyproject(folder))
    )


def pyproject(folder: Path) -> dict[str, Any]:
    path = folder / "pyproject.toml"
    if not path.is_file():
        return {}
    try:
        document = read_toml(path)
    except UsageError as error:
        raise BrokenRelease(str(error).replace(str(path), "The release's pyproject.toml")) from None
    match {"project": {}, "build-system": {}} | document:
        case {"project": dict(project), "build-system": dict(system)}:
            requires = system.get("requires", [])
            if isinstance(requires, list) and all(
                isinstance(t, str) for t in [*requires, project.get("name", "")]
            ):
                return document
    raise BrokenRelease(
        "The release's pyproject.toml needs text for project.name, and a list of text for "
        "build-system.requires."
    )


def name_in_setup(folder: Path) -> str | None:
    """The name that `setup.py` passes to `setup`, as text or through a constant. The file is not run."""
    try:
        nodes = list(ast.walk(ast.parse((folder / "setup.py").read_bytes())))
    except (OSError, SyntaxError, ValueError, RecursionError):
        return None
    constants = {ast.unparse(each.targets[0]): each.value for each in nodes if isinstance(each, ast.Assign)}
    calls = (
        each for each in nodes if isinstance(each, ast.Call) and ast.unparse(each.func).endswith("setup")
    )
    for given in (each.value for call in calls for each in call.keywords if each.arg == "name"):
        value = constants.get(ast.unparse(given), given)
        if isinstance(value, ast.Constant) and isinstance(value.value, str):
            return value.value
    return None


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
    if archive.suffix.lower() == ".whl" and not excerpt.is_wanted(package):
        archives.check_wheel(archive)
        try:
            index.install(site, archive)
        except PipFailed as failure:
            reason = other_python(str(failure)) or f"does not install here:\n{last_words(str(failure))}"
            raise _Uninstallable(f"{archive.name} {reason}") from None
        return
    with tempfile.TemporaryDirectory() as scratch:
        tree = Path(scratch)
        archives.unpack(archive, tree)
        inside = list(tree.iterdir())
        if len(inside) == 1 and inside[0].is_dir():
            tree = tree if (inside[0] / "__init__.py").is_file() and not is_project(inside[0]) else inside[0]
        install_tree(tree, archive.name, site, index, package)


def install_tree(
    tree: Path, title: str, site: Path, index: Index, package: Package, has_history: bool = False
) -> None:
    """`tree` is a scratch copy: a build may write to it."""
    if excerpt.is_wanted(package):
        excerpt.copy(tree, title, site, package)
    elif is_project(tree):
        index.show("building")
        listing = native_sources.listing_of(tree)  # Before the build generates any.
        with tempfile.TemporaryDirectory() as wheels:
            wheel = _build(tree, title, Path(wheels), index, package, has_history)
            try:
                install_archive(wheel, site, index, package)
            except _Uninstallable as failure:
                raise BrokenRelease(str(failure).replace(wheel.name, title, 1)) from None
        native_sources.save(listing, site)
        if any(recipe.read(path) for path in site.rglob("*.so") if path.is_file()):
            native_sources.keep(tree, site)
    else:
        trees.copy_tree(tree / "src" if (tree / "src").is_dir() else tree, site)


def _build(tree: Path, title: str, wheels: Path, index: Index, package: Package, has_history: bool) -> Path:
    declared = pyproject(tree).get("build-system", {}).get("requires", ["setuptools"])
    requires = [*declared, *package.build_requires]
    if (tree / "setup.py").is_file() and b"pkg_resources" in (tree / "setup.py").read_bytes():
        requires.append(_WITH_PKG_RESOURCES)
    environment = dict(UNCONSTRAINED)
    includes = [str(tree / folder) for folder in package.build_includes]
    if includes:
        environment["CPATH"] = os.pathsep.join(filter(None, [*includes, os.environ.get("CPATH")]))
    if not has_history and not (tree / "PKG-INFO").exists():  # There is no version to derive.
        environment["SETUPTOOLS_SCM_PRETEND_VERSION"] = "0"
        # That tool puts every tracked file in the wheel, modules that no package lists among them.
        if any(re.match(r"setuptools[-_]scm", need, re.IGNORECASE) for need in declared):
            git.make_repository(tree)

    if (tree / "setup.py").is_file() and native_sources.has_cuda(tree):
        environment |= capture.environment(tree, wheels, index)

    def run_hook(
        cmd: Sequence[str], cwd: str | None = None, extra_environ: Mapping[str, str] | None = None
    ) -> None:
        tools = tool_environment(requires, index)
        path = os.pathsep.join(filter(None, [environment.get("PYTHONPATH"), tools["PYTHONPATH"]]))
        run_tool(cmd, {**tools, **environment, "PYTHONPATH": path, **(extra_environ or {})}, cwd)

    try:
        with warnings.catch_warnings(action="ignore"):  # The back end's own, which `build` repeats.
            builder = build.ProjectBuilder(tree, runner=run_hook)
            requires += sorted(builder.get_requires_for_build("wheel"))
            return Path(builder.build("wheel", wheels))
    except build.BuildBackendException as failure:
        cause = failure.exception
        if isinstance(cause, HarnessError) and not isinstance(cause, PipFailed):
            raise cause from None  # The tools could not be had, which is not the release's fault.
        raise BrokenRelease(f"{title} does not build:\n{last_words(str(cause) or str(failure))}") from None
    except build.BuildException as failure:
        raise BrokenRelease(
            f"{title} does not build: {str(failure).replace(str(tree), 'its folder')}"
        ) from None
