"""How the checkout that holds the tests differs from the base's, where the new release is that checkout."""

import contextlib
import filecmp
import functools
import re
import tomllib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.changes.source_index import parse_text
from harness.changes.top_level import code_of
from harness.targets import git, trees
from harness.targets.spec import Origin, Spec

PYTEST_FILES = ("pytest.ini", ".pytest.ini", "pytest.toml", ".pytest.toml", "tox.ini", "setup.cfg")
"""With pyproject.toml, those that pytest takes its configuration from."""
_DOCUMENT = re.compile(
    r"\.(md|mdx|rst|adoc)$|(^|/)(AUTHORS|CHANGELOG|CITATION|CODEOWNERS|LICEN[CS]E|NOTICE|README)(\.txt|\.cff)?$"
    r"|^\.github/|^(docs?|assets|images|figures)/.*\.(png|jpe?g|gif|svg|webp|ico|pdf|css|html)$"
    r"|^docs?/.*\.(txt|ipynb|js)$"
)


@dataclass(frozen=True)
class FileEdit:
    """One file that was added, removed or changed."""

    root: Path
    name: str
    read_base: Callable[[str], bytes | None]

    @property
    def path(self) -> Path:
        return self.root / self.name

    @functools.cached_property
    def before(self) -> bytes | None:
        return self.read_base(self.name)

    @functools.cached_property
    def after(self) -> bytes | None:
        return self.path.read_bytes() if self.path.is_file() else None

    @property
    def is_python(self) -> bool:
        return self.name.endswith(".py")

    @functools.cached_property
    def is_prose(self) -> bool:
        """Whether it is to a document, or only to the comments, docstrings and formatting of a module."""
        if not self.is_python:
            return bool(_DOCUMENT.search(self.name))
        with contextlib.suppress(RecursionError, ValueError):
            old, new = (None if text is None else parse_text(text) for text in (self.before, self.after))
            return old is not None and new is not None and code_of(old) == code_of(new)
        return False

    @property
    def reconfigures_pytest(self) -> bool:
        if self.path.name != "pyproject.toml":
            texts = (self.before, self.after) if self.path.name in PYTEST_FILES else ()
            return any(
                self.path.name.lstrip(".").startswith("pytest") or b"pytest" in (each or b"")
                for each in texts
            )
        old, new = tool_tables(self.before), tool_tables(self.after)
        arguments = [each.get("harness", {}).get("pytest") for each in (old, new)]
        return old.get("pytest") != new.get("pytest") or bool(arguments[0] and arguments[0] != arguments[1])


def tool_tables(pyproject: bytes | None) -> dict[str, Any]:
    """None of them if the file is broken."""
    with contextlib.suppress(ValueError, AttributeError, RecursionError):
        tools = tomllib.loads((pyproject or b"").decode()).get("tool", {})
        return {name: table for name, table in tools.items() if isinstance(table, dict)}
    return {}


@dataclass(frozen=True)
class Checkouts:
    """The working tree, and the commit or the folder that it is compared with."""

    root: Path
    base: str | Path

    @functools.cached_property
    def edits(self) -> list[FileEdit]:
        if isinstance(self.base, str):
            names = git.changed_since(self.root, self.base)
        else:
            old, new = (
                {path.relative_to(each).as_posix() for path in trees.source_files(each)}
                for each in (self.base, self.root)
            )
            _, differing, missing = filecmp.cmpfiles(self.base, self.root, sorted(old | new), shallow=False)
            names = [*differing, *missing]
        present = {path.relative_to(self.root).as_posix() for path in trees.source_files(self.root)}
        # What is on disk and is no source file is an earlier report.
        kept = (name for name in names if name in present or not (self.root / name).is_file())
        return [FileEdit(self.root, name, self._read_base) for name in kept]

    def _read_base(self, name: str) -> bytes | None:
        if isinstance(self.base, str):
            return git.content(self.root, self.base, name)
        return (self.base / name).read_bytes() if (self.base / name).is_file() else None


def checkouts(old: Spec, new: Spec) -> Checkouts | None:
    """None if the old release brings no copy of the tests, so that both are judged by the same ones."""
    here = Path.cwd().resolve()
    is_folder = new.kind is Origin.FOLDER and here.is_relative_to(new.place)
    is_head = (
        new.kind is Origin.GIT
        and not new.place
        and git.commit_of(here, new.wanted) == git.commit_of(here, "HEAD")
    )
    if not (is_folder or is_head):
        return None
    if old.kind is Origin.GIT and not old.place:
        return Checkouts(Path(git.git(here, "rev-parse", "--show-toplevel")), git.commit_of(here, old.wanted))
    if old.kind is Origin.FOLDER and not Path(old.place).is_relative_to(here):
        return Checkouts(Path(new.place) if is_folder else here, Path(old.place))
    return None
