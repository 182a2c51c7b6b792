"""The package index, reached through pip so that pip's own configuration applies."""

import bisect
import os
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from harness.errors import HarnessError, UsageError

_UNREACHABLE = re.compile(r"Retrying \(Retry|ConnectionError|ProxyError|SSLError|Could not fetch URL")


class PipFailed(HarnessError):
    pass


def without_credentials(text: str) -> str:
    return re.sub(r"(?<=://)[^/\s]+@", "", text)


@dataclass(frozen=True)
class Index:
    find_links: Sequence[Path] = ()
    offline: bool = False

    def __post_init__(self) -> None:
        for folder in self.find_links:
            if not folder.is_dir():
                raise UsageError(
                    f"--find-links {folder} is not a folder. Give one that holds wheels or sdists."
                )

    def pip(self, *arguments: str | Path, environment: Mapping[str, str] | None = None) -> str:
        command = [
            sys.executable,
            "-P",
            "-m",
            "pip",
            *map(str, arguments),
            "--disable-pip-version-check",
            "--no-input",
        ]
        command += [f"--find-links={folder.resolve().as_uri()}" for folder in self.find_links]
        command += ["--no-index"] if self.offline else ["--retries=2"]
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={**os.environ, "PIP_USER": "0", "PIP_REQUIRE_VIRTUALENV": "0", **(environment or {})},
            encoding="utf-8",
            errors="replace",
            check=False,
        )
        if done.returncode:
            raise PipFailed(without_credentials(done.stdout))
        return done.stdout

    def versions(self, package: str) -> list[Version]:
        """Every release that is not yanked, oldest first."""
        try:
            listing = self.pip("index", "versions", package, "--pre", "--ignore-requires-python")
        except PipFailed as failure:
            if _UNREACHABLE.search(str(failure)):
                raise HarnessError(
                    f"The package index could not be reached for {package}. Without a network, "
                    "pass --offline and --find-links with a folder of wheels."
                ) from None
            return []
        found = []
        for listed in re.findall(r"^Available versions: (.*)$", listing, re.MULTILINE):
            for text in listed.split(","):
                with suppress(InvalidVersion):
                    found.append(Version(text))
        return sorted(found)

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
        asked = next(iter(SpecifierSet(wanted)), None)
        at = bisect.bisect(known, Version(asked.version.removesuffix(".*"))) if asked else len(known)
        nearest = ", ".join(map(str, known[max(0, at - 2) : at + 2]))
        return HarnessError(
            f"{package} has no release {wanted.removeprefix('==')} {where}. Nearest: {nearest}."
        )


def last_words(output: str) -> str:
    """The lines of pip's or a compiler's output that say what went wrong."""
    lines = [line.strip() for line in output.splitlines() if line.strip()]
    telling = [
        line
        for line in lines
        if re.search(r"error|requires|conflict", line, re.IGNORECASE)
        and not re.search(r"subprocess|not a problem with pip|^raise |^File |^WARNING", line)
    ]
    return "\n".join(f"  {line[:300]}" for line in list(dict.fromkeys(telling))[:8] or lines[-8:])
