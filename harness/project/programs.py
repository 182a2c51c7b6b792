"""The programs that a run is given: scripts, the package's own tests, and saved recordings."""

import os
import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from harness.common.errors import UsageError

_FLAGS_WITH_A_VALUE = {
    "-k", "-m", "-o", "-c", "-p", "-n", "-r", "-W", "--deselect", "--ignore", "--ignore-glob", "--rootdir",
    "--confcutdir", "--config-file", "--basetemp", "--cov",
}  # fmt: skip


@dataclass(frozen=True)
class Programs:
    scripts: Sequence[Sequence[str]] = ()
    """Each with its arguments."""
    pytest: Sequence[str] = ()
    """Paths, node ids and flags."""
    calls: Sequence[Path] = ()
    may_be_gone: bool = False
    """Whether the tests are those that the base's policy lists, which the change may have deleted."""

    def __bool__(self) -> bool:
        return bool(self.scripts or self.pytest or self.calls)

    def or_else(self, configured: "Programs") -> "Programs":
        """Each flag replaces its own list in the configuration. Selection flags alone narrow that."""
        pytest = self.pytest if self.test_paths else [*configured.pytest, *self.pytest]
        may_be_gone = configured.may_be_gone and not self.test_paths
        return Programs(
            self.scripts or configured.scripts, pytest, self.calls or configured.calls, may_be_gone
        )

    @property
    def test_paths(self) -> list[Path]:
        return [Path(self.pytest[index].partition("::")[0]) for index in _positional(self.pytest)]

    def with_existing_tests(self) -> "Programs":
        """Without the test paths that are not here, and without pytest's flags too if that leaves none."""
        gone = {index for index in _positional(self.pytest) if not _exists(self.pytest[index])}
        left = [word for index, word in enumerate(self.pytest) if index not in gone]
        return replace(self, pytest=left if _positional(left) else [])

    def check(self) -> None:
        for script, *_ in self.scripts:
            if not os.path.isfile(script):
                raise UsageError(
                    f"There is no script {script}. Give a Python file, with any arguments in the same quotes."
                )
        for path in self.test_paths:
            if not os.path.exists(path):
                raise UsageError(
                    f"--pytest {path} does not exist. Give a file or a folder of tests, or a node id."
                )
        if self.pytest and not self.test_paths:
            raise UsageError("Say which tests to choose from, as in --pytest tests/.")

    def sources(self) -> Iterator[Path]:
        """Their own Python files."""
        yield from (Path(script) for script, *_ in self.scripts)
        for path in self.test_paths:
            yield from path.rglob("*.py") if path.is_dir() else path.parent.glob("*.py")


def parse_programs(
    scripts: Sequence[str], pytest: Sequence[str], calls: Sequence[str], folder: Path | None = None
) -> Programs:
    """Paths are relative to `folder`, or else to the current one."""

    def located(path: str) -> str:
        if folder is None:
            return path
        file, marker, rest = path.partition("::")
        return os.path.relpath(folder / file.replace("\\", "/")) + marker + rest

    def words(text: str) -> list[str]:
        """A path may hold spaces, and a node id anything."""
        if os.path.exists(located(text).partition("::")[0]) and " -" not in text.rpartition("]")[2]:
            return [text]
        try:
            return shlex.split(text) or [text]
        except ValueError as error:
            raise UsageError(f"{text!r} is neither a path nor a command line: {error}.") from None

    commands = [[located(script), *arguments] for script, *arguments in map(words, scripts)]
    arguments = [word for text in pytest for word in words(text)]
    for index in _positional(arguments, lambda word: _exists(located(word))):
        arguments[index] = located(arguments[index])
    return Programs(commands, arguments, [Path(located(path)) for path in calls])


def _exists(test: str) -> bool:
    return os.path.exists(test.partition("::")[0])


def _positional(arguments: Sequence[str], exists: Callable[[str], bool] = _exists) -> list[int]:
    """Any plugin's option may take a value, so the word after one is a path only if it exists."""
    found = []
    for index, word in enumerate(arguments):
        flag = arguments[index - 1] if index else ""
        may_be_value = flag.startswith("--") and "=" not in flag and not exists(word)
        if not (word.startswith("-") or flag in _FLAGS_WITH_A_VALUE or may_be_value):
            found.append(index)
    return found
