"""What the user typed for a target."""

import os
import re
from collections.abc import Collection
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from urllib.parse import urlsplit

from packaging.requirements import Requirement
from packaging.version import Version

from harness.common.errors import UsageError

_ARCHIVES = (".whl", ".tar.gz", ".tgz", ".tar.bz2", ".zip")
_FORMS = (
    "A target is a version (1.10.2), a requirement (name==1.2), latest, a wheel, an sdist, a folder, "
    "git:REF, git+URL@REF, installed, or a name that `harness list` gives as a target."
)


class Origin(StrEnum):
    INDEX = "index"
    ARCHIVE = "archive"
    FOLDER = "folder"
    GIT = "git"
    INSTALLED = "installed"
    DECLARED = "declared"  # A package that comes with a suite.


@dataclass(frozen=True)
class Spec:
    kind: Origin
    package: str | None = None
    """The distribution, where the text itself names it."""
    wanted: str = ""
    """A version specifier (empty for the latest), or a git ref."""
    place: str = ""
    """A path, or a git URL."""


def parse_target(text: str, declared: Collection[str] = ()) -> Spec:
    """`declared` are the names of the packages that come with a suite."""
    text = text.strip()
    if re.search(r"[\x00-\x1f]", text):
        raise UsageError(f"A target cannot hold a line break or another control character. {_FORMS}")
    word = text.lower()
    if word == "installed":
        return Spec(Origin.INSTALLED)
    if word == "latest":
        return Spec(Origin.INDEX)
    for package in declared:
        if word == package.lower():
            return Spec(Origin.DECLARED, package)
    if text.startswith("git:") and not text.startswith("git://"):
        return _git("", text.removeprefix("git:"))
    if text.startswith("git+"):
        # The ref follows the first @ of the path; one before that belongs to the user name.
        parts = re.fullmatch(r"git\+(\w+://[^/]*/[^@]*|[^@]*@[^@:/]*:[^@]*|[^@]*)(?:@(.*))?", text)
        assert parts
        if not parts[1]:
            raise UsageError("git+ needs a repository, as in git+URL@v1.2. For this one, write git:REF.")
        return _git(parts[1], "HEAD" if parts[2] is None else parts[2])
    try:
        return Spec(Origin.INDEX, wanted=f"=={Version(text)}")
    except ValueError:
        pass
    if re.match(r"\w+://", text):
        raise UsageError(f"{text} is a URL. Download the file, or write a repository as git+URL@REF.")
    path = Path(os.path.expanduser(text))
    if text and os.path.isdir(path):  # Unlike Path's, these tests do not raise on a name that is too long.
        return Spec(Origin.FOLDER, place=str(path.resolve()))
    if word.endswith(_ARCHIVES):
        if not os.path.isfile(path):
            raise UsageError(f"There is no file {text}. {_FORMS}")
        name = re.match(r"(.+?)-\d", path.name)
        return Spec(Origin.ARCHIVE, name[1] if name else None, place=str(path.resolve()))
    try:
        requirement = Requirement(text)
    except ValueError:
        problem = f"There is no folder {text}." if "/" in text else f"{text!r} is not a target."
        raise UsageError(f"{problem} {_FORMS}") from None
    # A bare word is more often a typo or a branch than a package, and installing it would run its code.
    if not requirement.specifier or requirement.url:
        raise UsageError(f"{text!r} is not a target. {_FORMS}")
    return Spec(Origin.INDEX, requirement.name, str(requirement.specifier))


def _git(url: str, ref: str) -> Spec:
    if not ref or ref.startswith("-") or url.startswith("-"):
        raise UsageError("A git target needs a branch, tag or commit, as in git:main or git+URL@v1.2.")
    try:
        urlsplit(url).port  # noqa: B018 - reading it is the check
    except ValueError:  # The text is not repeated: where its password ends is just what cannot be told.
        raise UsageError(
            "A git target's URL has no valid host and port. Percent-encode any /, # or ? in a password."
        ) from None
    return Spec(Origin.GIT, wanted=ref, place=url)
