"""Changed files whose lines cannot be counted: native code, data, and Python that cannot be parsed."""

import filecmp
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import PurePosixPath

from harness.changes.files import differing_files, is_packaging, is_test
from harness.changes.package import PackageSource
from harness.changes.source_index import top_of
from harness.targets import native_sources
from harness.targets.extensions.recipe import Recipe
from harness.targets.release import Release

_BINARIES = {".so", ".pyd", ".dll", ".dylib"}
_NEVER_READ = {".pyi", ".typed", ".pyc"}


class FileKind(Enum):
    NATIVE = auto()
    DATA = auto()
    UNPARSED = auto()


@dataclass(frozen=True)
class OtherFile:
    path: str
    kind: FileKind


def other_files(
    old: Release, new: Release, package: PackageSource, moved_folders: Collection[tuple[str, str]]
) -> list[OtherFile]:
    """Those that are shipped with the package, or built into it. One that only moved is left out."""
    sources = [native_sources.of_release(release.root, release.files()) for release in (old, new)]
    moved = _moved_sources(*sources) | _moved_with_code(old, new, moved_folders)
    changed = [
        name
        for name in sorted(sources[0] | sources[1])
        if sources[0].get(name) != sources[1].get(name) and name not in moved
    ]
    if "setup.py" not in changed and _defines_other_macros(old, new):
        changed.append("setup.py")
    found = [OtherFile(name, FileKind.NATIVE) for name in changed if _counts(new, name)]
    # Two builds of the same source seldom give the same bytes, so where the source is known it decides.
    knows_sources = all(native_sources.was_built_here(release.root) for release in (old, new))
    for name, _, after in differing_files(old, new):
        suffixes = PurePosixPath(name).suffixes
        if (
            not _counts(new, name)
            or native_sources.is_source(name)
            or name in moved
            or name in changed
            or _NEVER_READ.intersection(suffixes[-1:])
        ):
            continue
        if _BINARIES.intersection(suffixes):
            found += [] if knows_sources else [OtherFile(name, FileKind.NATIVE)]
        elif name.endswith(".py"):
            if after and name in package.paths and package.module(name) is None:
                found.append(OtherFile(name, FileKind.UNPARSED))
        elif top_of(name) in package.tops or new.version:  # All that a wheel holds is shipped.
            found.append(OtherFile(name, FileKind.DATA))
    return found


def _defines_other_macros(old: Release, new: Release) -> bool:
    """For an extension that both build. A macro that holds the package's version does not count."""
    versions = {old.version, new.version} - {""}
    before, after = ({each.name: _macros(each, versions) for each in side.recipes()} for side in (old, new))
    return any(before[name] != after[name] for name in before.keys() & after.keys())


def _macros(recipe: Recipe, ignored_values: Collection[str]) -> set[str]:
    flags = (each for each in (*recipe.host_flags, *recipe.cuda_flags) if each.startswith(("-D", "-U")))
    return {each for each in flags if each.partition("=")[2].strip('\\"') not in ignored_values}


def _moved_sources(old: dict[str, str], new: dict[str, str]) -> set[str]:
    """Both names of each. The arguments have each source's digest."""
    gone = {name: digest for name, digest in old.items() if name not in new}
    arrived = {name: digest for name, digest in new.items() if name not in old}
    before, after = Counter(gone.values()), Counter(arrived.values())
    return {name for name, digest in (gone | arrived).items() if before[digest] == after[digest]}


def _moved_with_code(old: Release, new: Release, folders: Collection[tuple[str, str]]) -> set[str]:
    """Data is found by its path from a module, so it is the same only at the same place beside that."""
    before, after = old.files(), new.files()
    found = set()
    for name in (each for each in before.keys() - after.keys() if not each.endswith(".py")):
        for source, destination in folders:
            there = destination + name.removeprefix(source)
            is_new_there = name.startswith(f"{source}/") and there in after and there not in before
            if is_new_there and filecmp.cmp(before[name], after[there], shallow=False):
                found |= {name, there}
    return found


def _counts(release: Release, name: str) -> bool:
    is_hidden = PurePosixPath(name).name.startswith(".")
    return release.matters(name) and not (is_hidden or is_test(name) or is_packaging(name))
