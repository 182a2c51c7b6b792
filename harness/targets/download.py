"""Fetches one release from the index without running any of it, or says exactly why it cannot be had."""

import re
from dataclasses import dataclass
from pathlib import Path

from packaging.specifiers import SpecifierSet
from packaging.tags import Tag
from packaging.version import Version

from harness.common.errors import HarnessError
from harness.targets.index import UNCONSTRAINED, Index
from harness.targets.pip import PipFailed, last_words, other_python


@dataclass(frozen=True)
class Download:
    archive: Path
    yanked: str
    """The index's reason; empty if the release is in good standing."""


def download(name: str, version: Version, index: Index, folder: Path, source_only: bool) -> Download:
    """A wheel before an sdist. For its source alone, an sdist before a wheel, for any Python and platform."""

    def fetch(*flags: str) -> Download | None:
        try:
            said = index.pip(
                "download",
                *("--no-deps", "--no-build-isolation", "--dest", folder, f"{name}=={version}"),
                *flags,
                *["--ignore-requires-python"] * source_only,
                environment=UNCONSTRAINED,
            )
        except PipFailed as failure:
            mismatch = other_python(str(failure), str(version))
            if mismatch:
                raise HarnessError(f"{name} {version} {mismatch}") from None
            if failure.unmet:
                return None
            raise _not_fetched(name, version, last_words(str(failure))) from None
        return Download(next(folder.iterdir()), _yanked(said))

    got = (source_only and fetch("--no-binary=:all:")) or fetch()
    if got:
        return got
    listing = index.listing(name)
    wanted = SpecifierSet(f"=={version}", prereleases=True)
    listing.require_whole()
    if any(wanted.filter(listing.versions)):
        raise _not_fetched(name, version, "  The index lists it, and did not a moment ago.")
    foreign = next(iter(wanted.filter(listing.foreign)), None)
    if not foreign:
        raise index.not_found(name, f"=={version}", listing.versions)
    if source_only:
        got = fetch(*_as_if_on(listing.foreign[foreign]))
        if got:
            return got
    raise HarnessError(
        f"{name} {version} has no sdist, and no wheel for this Python and platform. Run the harness "
        "where one of its wheels installs, or name its source as git+URL@REF."
    )


def _not_fetched(name: str, version: Version, reason: str) -> HarnessError:
    return HarnessError(
        f"{name} {version} could not be fetched:\n{reason}\n"
        "Try again, or pass --find-links with a folder that holds its wheel."
    )


def _yanked(said: str) -> str:
    reason = re.search(r"is a yanked version:.*\n(?:Reason for being yanked: (\S.*))?", said)
    if not reason:
        return ""
    return "no reason was given" if reason[1] in (None, "<none given>") else reason[1][:300]


def _as_if_on(tag: Tag) -> list[str]:
    return [
        "--only-binary=:all:",
        f"--implementation={tag.interpreter[:2]}",
        f"--python-version={tag.interpreter[2:]}",
        f"--abi={tag.abi}",
        f"--platform={tag.platform}",
    ]
