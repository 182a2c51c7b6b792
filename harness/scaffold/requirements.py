"""Works out from a failed import what else to install: a development dependency, or an older library."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from harness.common.files import read_toml
from harness.targets.dependencies import SHARED
from harness.targets.index import Index
from harness.targets.release import Release
from harness.targets.resolving import applicable

MISSING = re.compile(r"(?:needs the module|No module named|pip install) '?(\w[\w-]*)")
_MOVED_ON = re.compile(r"written for another (\S+) than (\S+)\. ")
"""As `worker/moved_dependency.py` words it."""
_WELL_KNOWN = (
    "absl-py", "einops", "expecttest", "hypothesis", "matplotlib", "pandas", "parameterized", "psutil",
    "PyYAML", "scipy", "tabulate", "tqdm", "transformers",
)  # fmt: skip
"""Tests often import these without declaring them, and there is no doubt which package each module is."""


def amended(requires: Sequence[str], problems: Sequence[str], release: Release, index: Index) -> list[str]:
    """The requirements to try next. They are the same if none of these problems can be mended."""
    missing = {name.replace("-", "_") for text in problems for name in MISSING.findall(text)}
    found = {*requires, *(str(need) for need in _declared(release) if missing & _modules_of(need))}
    for name, version in (each for text in problems for each in _MOVED_ON.findall(text)):
        limit = _step_back(Version(version), index.versions(name))
        if limit and canonicalize_name(name) not in SHARED:
            found = {each for each in found if not each.startswith(f"{name}<")} | {f"{name}<{limit}"}
    return sorted(found)


def _step_back(current: Version, published: Sequence[Version]) -> str:
    """A cap that leaves out the newest major version, or else the later quarter of the minor ones."""
    series = sorted({(each.major, each.minor) for each in published})
    earlier = [each for each in series if each < (current.major, current.minor)]
    if not earlier:
        return ""
    if current.major > earlier[0][0] and current.major == series[-1][0]:
        return str(current.major)
    major, minor = earlier[len(earlier) * 3 // 4]
    return f"{major}.{minor + 1}"


def _declared(release: Release) -> Iterator[Requirement]:
    """In any extra, dependency group or requirements file, or well known. Others could be anyone's."""
    texts = [re.sub(r";.*\bextra\b.*", "", each) for each in release.requires]
    if Path("pyproject.toml").is_file():
        groups = read_toml(Path("pyproject.toml")).get("dependency-groups", {})
        texts += [each for group in groups.values() for each in group if isinstance(each, str)]
    for pattern in ("*requirements*.txt", "requirements/*.txt", "test*/*requirements*.txt"):
        texts += [
            line.partition(" #")[0]
            for file in Path().glob(pattern)
            for line in file.read_text("utf-8-sig", "replace").splitlines()
        ]
    first: dict[str, Requirement] = {}
    for need in applicable([*texts, *_WELL_KNOWN]):
        first.setdefault(canonicalize_name(need.name), need)
    return (need for name, need in first.items() if name not in SHARED)


def _modules_of(need: Requirement) -> set[str]:
    """The names that a package is likely to be imported by."""
    name = canonicalize_name(need.name).replace("-", "_")
    return {name, re.sub(r"^py(thon_)?|_py(thon)?$", "", name)}
