"""Fetches one release from the index, or says exactly why it cannot be had."""

import re
from dataclasses import dataclass
from pathlib import Path

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from harness.errors import HarnessError
from harness.suite.loading import Package
from harness.targets import build
from harness.targets.index import UNCONSTRAINED, Index
from harness.targets.pip import PipFailed, last_words, other_python

_NO_MATCH = "No matching distribution found"


@dataclass(frozen=True)
class Download:
    archive: Path
    yanked: str
    """The index's reason; empty if the release is in good standing."""


def download(package: Package, version: Version, index: Index, folder: Path) -> Download:
    title = f"{package.name} {version}"
    fetch = ["download", "--no-deps", "--dest", str(folder), f"{package.name}=={version}"]
    try:
        try:
            said = index.pip(*fetch, "--only-binary=:all:", environment=UNCONSTRAINED)
        except PipFailed as failure:
            if _NO_MATCH not in str(failure) or other_python(str(failure), str(version)):
                raise
            _require_sdist(package.name, version, index)
            # pip asks an sdist for its metadata, which must not pull in a torch of its own.
            tools = build.tool_environment(["setuptools", *package.build_requires], index)
            try:
                said = index.pip(*fetch, "--no-build-isolation", environment=tools | UNCONSTRAINED)
            except PipFailed:
                said = index.pip(*fetch, environment=UNCONSTRAINED)
    except PipFailed as failure:
        if mismatch := other_python(str(failure), str(version)):
            raise HarnessError(f"{title} {mismatch}") from None
        raise HarnessError(
            f"{title} could not be fetched:\n{last_words(str(failure))}\n"
            "Try again, or pass --find-links with a folder that holds its wheel."
        ) from None
    reason = re.search(r"is a yanked version:.*\n(?:Reason for being yanked: (\S.*))?", said)
    yanked = (reason[1] or "<none given>").replace("<none given>", "no reason was given") if reason else ""
    return Download(next(folder.iterdir()), yanked[:300])


def _require_sdist(name: str, version: Version, index: Index) -> None:
    listing, wanted = index.listing(name), SpecifierSet(f"=={version}", prereleases=True)
    if any(wanted.filter([*listing.versions, *listing.yanked])):
        return
    if any(wanted.filter(listing.foreign)):
        raise HarnessError(
            f"{name} {version} has no sdist, and no wheel for this Python and platform. Run the harness "
            "where one of its wheels installs, or name its source as git+URL@REF."
        )
    listing.require_whole()
    raise index.not_found(name, f"=={version}", listing.versions)
