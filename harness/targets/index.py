"""The package index, reached through pip so that pip's own configuration applies."""

import bisect
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from urllib.parse import unquote

from packaging.specifiers import SpecifierSet
from packaging.tags import Tag
from packaging.utils import canonicalize_name, parse_wheel_filename
from packaging.version import InvalidVersion, Version

from harness.common.errors import HarnessError, UsageError
from harness.targets import pip

UNCONSTRAINED = {"PIP_CONSTRAINT": os.devnull}
"""For a release itself: the user's constraints may well pin the package to one version."""
_RETRY = "Try again. Without a network, pass --offline and --find-links with a folder of wheels."


@dataclass(frozen=True)
class Listing:
    """A package's releases, oldest first."""

    versions: list[Version]
    foreign: dict[Version, Tag]
    """Those with a wheel for another Python or platform, and what one such wheel is for."""
    trouble: str
    """Why some may be missing, and what to do about it."""

    def require_whole(self) -> None:
        if self.trouble:
            raise HarnessError(self.trouble)


def _show_nothing(step: str) -> None:
    """A function with a name, so that an index can be pickled for another process."""


@dataclass(frozen=True)
class Index:
    find_links: Sequence[Path] = ()
    offline: bool = False
    show: Callable[[str], None] = field(default=_show_nothing, compare=False, repr=False)
    """Takes each step of an install."""

    def __post_init__(self) -> None:
        for folder in self.find_links:
            if not folder.is_dir():
                raise UsageError(
                    f"--find-links {folder} is not a folder. Give one that holds wheels or sdists."
                )

    def showing(self, show: Callable[[str], None]) -> "Index":
        return replace(self, show=show)

    def pip(self, *arguments: str | Path, environment: Mapping[str, str] | None = None) -> str:
        links = [f"--find-links={folder.resolve().as_uri()}" for folder in self.find_links]
        reach = "--no-index" if self.offline else "--retries=2"
        return pip.run([*map(str, arguments), *links, reach], environment or {})

    def install(self, site: Path, *wanted: str | Path) -> None:
        """pip never writes to `site`: it outlives a killed run, and the next run reuses that folder."""
        with tempfile.TemporaryDirectory() as scratch:
            flags = ["--no-deps", "--no-compile", "--target", scratch]
            flags += ["--prefix=", "--root=/"]  # In place of any that pip's settings give.
            self.pip("install", *flags, *wanted, environment=UNCONSTRAINED)
            for path in list(Path(scratch).iterdir()):
                shutil.move(path, site / path.name)

    def listing(self, package: str) -> Listing:
        said = self._listed(package, "--pre")
        if "--pre cannot be used" in said:  # pip's settings say which releases count.
            said = self._listed(package)
        found = []
        for listed in re.findall(r"^Available versions: (.*)$", said, re.MULTILINE):
            for text in listed.split(","):
                with suppress(InvalidVersion):
                    found.append(Version(text))
        return Listing(sorted(found), _foreign(package, said), _trouble(package, said, bool(found)))

    def _listed(self, package: str, *flags: str) -> str:
        try:
            # Only at this verbosity does pip tell an index that failed from one that lacks the package.
            return self.pip("index", "versions", "-vv", package, *flags, "--ignore-requires-python")
        except pip.PipFailed as failure:
            return str(failure)

    def versions(self, package: str) -> list[Version]:
        """Every release that is not yanked, oldest first."""
        listing = self.listing(package)
        listing.require_whole()
        return listing.versions

    def not_found(self, package: str, wanted: str, known: Sequence[Version]) -> HarnessError:
        where = (
            "among the cached releases and --find-links (--offline is set)"
            if self.offline
            else "on the index"
        )
        if not known:
            return HarnessError(
                f"There is no release of {package} {where}. Check the name, or pass --find-links with "
                "its wheels."
            )
        at = len(known)
        for asked in list(SpecifierSet(wanted))[:1]:
            with suppress(InvalidVersion):  # Anything may follow ===.
                at = bisect.bisect(known, Version(asked.version.removesuffix(".*")))
        nearest = ", ".join(map(str, known[max(0, at - 2) : at + 2]))
        return HarnessError(
            f"{package} has no release {wanted.removeprefix('==')} {where}. Nearest: {nearest}."
        )


def _foreign(package: str, said: str) -> dict[Version, Tag]:
    found = {}
    for file in sorted(re.findall(r"Skipping link: none of the wheel's tags.*/([^/\s#?]+\.whl)", said)):
        with suppress(ValueError):
            name, version, _, tags = parse_wheel_filename(unquote(file))
            if name == canonicalize_name(package):
                found[version] = min(tags, key=str)
    return found


def _trouble(package: str, said: str, found: bool) -> str:
    for url, reason in re.findall(r"^Could not fetch URL (\S+): (.*)", said, re.MULTILINE):
        answered = re.search(r"^(\d{3}) \w+ Error|too many (\d{3}) error", reason)
        status = answered and (answered[1] or answered[2])
        index = f"The index at {pip.hosts_only(url)}"
        # An extra index need not have the package, and PyTorch's says so with a 403.
        if status == "404" or (status == "403" and found) or url.startswith("file:"):
            continue
        if status in ("401", "403"):
            return (
                f"{index} refused access to {package} (HTTP {status}). Check the name, and the credentials "
                "in PIP_INDEX_URL, pip.conf or .netrc."
            )
        if "CERTIFICATE_VERIFY_FAILED" in reason:
            return f"{index} has a certificate that pip does not trust. Set PIP_CERT to its authority's."
        return f"{index} {f'failed with HTTP {status}' if status else 'could not be reached'}. {_RETRY}"
    empty = re.search(r"^Fetched page (https?://\S+)", said, re.MULTILINE)
    # pip also takes the page's own address for a link, and skips it as not a file.
    has_links = re.search(r"^\s*(Found link|Skipping link(?!: not a file))", said, re.MULTILINE)
    if empty and not found and not has_links:
        index = f"The index at {pip.hosts_only(empty[1])}"
        return f"{index} gave an empty page for {package}. Check the name. {_RETRY}"
    if found or "No matching distribution found" in said:
        return ""
    return f"pip could not list the releases of {package}:\n{pip.last_words(said)}\n{_RETRY}"
