"""Keeps what a project's tests did on the base: their results, the code that each ran, and their calls.

A cache entry is for one release in one environment. Each run that had to start tests on the base adds a part
to it. A part is written once, under a name of its own and with a checksum, so runs can share an entry without
a lock, and one that is damaged is only a miss. A test file's results are used while it and all that it
imports are unchanged.
"""

import contextlib
import hashlib
import os
import platform
import re
import sys
import uuid
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import msgspec
from msgspec import Struct

from harness.common.errors import HarnessError
from harness.common.files import write_all
from harness.programs.checkout_code import CheckoutCode
from harness.programs.edits import PYTEST_FILES, tool_tables
from harness.recording.model import Recording
from harness.suite.files import files_of
from harness.suite.loading import BUILT_IN, HARNESS
from harness.targets import cache
from harness.worker.messages import RunTests, TestEvent
from harness.worker.process import Worker

_MOST_ENTRIES = 8
_MOST_PARTS = 8
_SETTINGS = ("PYTEST_ADDOPTS", "PYTEST_PLUGINS", "TORCH_", "TRITON_")
"""The starts of environment variables that count whether or not the project's code names them."""


class FileResults(Struct):
    digest: str
    left_out: list[str] = []
    """The functions and classes that were not run, since that run's change could not reach them."""
    collected: dict[str, str] = {}
    events: list[TestEvent] = []
    """Without those that were left out for their cost."""


class Part(Struct):
    root: str
    """pytest's root folder, from the current one."""
    files: dict[str, FileResults]
    recording: Recording


class BaseCache:
    def __init__(self, folder: Path, code: CheckoutCode) -> None:
        self._folder = folder
        self._code = code

    def digest_of(self, file: Path) -> str:
        return _digest(self._code.dependencies(file), Path.cwd())

    def parts(self) -> Iterator[Part]:
        """The largest first."""
        found = []
        for path in self._folder.glob("*.part"):
            with contextlib.suppress(OSError, msgspec.DecodeError):
                content = memoryview(path.read_bytes())
                if zlib.crc32(content[4:]).to_bytes(4) == content[:4]:
                    found.append((len(content), msgspec.msgpack.decode(content[4:], type=Part)))
                else:
                    path.unlink()
        with contextlib.suppress(OSError):
            os.utime(self._folder)
        return (part for _, part in sorted(found, key=lambda each: -each[0]))

    def add(self, part: Part) -> bool:
        """False if the cache cannot be written to, which only makes later runs slower."""
        data = msgspec.msgpack.encode(part)
        try:
            write_all(
                self._folder, {self._folder / f"{uuid.uuid4().hex}.part": zlib.crc32(data).to_bytes(4) + data}
            )
        except HarnessError:
            return False
        with contextlib.suppress(OSError):  # Another run may be removing the same.
            # The largest is the one that every change can use.
            _, *others = sorted(self._folder.glob("*.part"), key=os.path.getsize, reverse=True) or [
                self._folder
            ]
            for stale in sorted(others, key=os.path.getmtime)[: 1 - _MOST_PARTS]:
                stale.unlink()
            entries = (each for each in self._folder.parent.iterdir() if each.is_dir())
            for stale in sorted(entries, key=os.path.getmtime)[:-_MOST_ENTRIES]:
                cache.remove(stale)
        return True

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            cache.remove(self._folder)


def cache_for(
    worker: Worker, request: RunTests, code: CheckoutCode, suites: Sequence[Path]
) -> BaseCache | None:
    """Only on the CPU, whose results repeat, and for a cached release, which cannot change."""
    release = worker.release
    if worker.pool.device != "cpu" or not release.root.is_relative_to(cache.cache_root()):
        return None
    installed = sorted(entry.name for folder in sys.path for entry in Path(folder).glob("*-info"))
    toolchain = (sys.version, platform.machine(), installed, [each.name for each in release.dependencies])
    own = [*sorted(HARNESS.rglob("*.py")), *sorted(BUILT_IN.rglob("*.py"))]
    harness = (_digest(own, HARNESS), _digest(file for suite in suites for file in files_of(suite)))
    # A result says which of the removed methods ran.
    device = (worker.pool.architecture, release.wants_cuda, worker.pool.watchlist_of(release).removed_methods)
    python = [path for name, path in release.files().items() if name.endswith(".py")]
    python += {each for file in code.test_files for each in code.dependencies(file)}
    tests = (
        request.arguments,
        request.saves_time,
        _configuration(code),
        _digest(code.data_files, Path.cwd()),
    )
    identity = (release.root.name, toolchain, harness, device, tests, _environment(python))
    return BaseCache(cache.location("tests", release.package, *identity), code)


def _digest(files: Iterable[Path], base: Path | None = None) -> str:
    """With `base`, their paths from there count too."""
    digest = hashlib.sha256()
    for file in files:
        digest.update(os.fsencode(os.path.relpath(file, base)) if base else b"")
        with contextlib.suppress(OSError), file.open("rb") as content:
            digest.update(hashlib.file_digest(content, "sha256").digest())
    return digest.hexdigest()


def _configuration(code: CheckoutCode) -> list[object]:
    folders = sorted({folder for path in code.test_paths for folder in (path, *path.parents)})
    projects = [folder / "pyproject.toml" for folder in folders if (folder / "pyproject.toml").is_file()]
    tables = [tool_tables(path.read_bytes()).get("pytest") for path in projects]
    return [_digest(folder / name for folder in folders for name in PYTEST_FILES), *filter(None, tables)]


def _environment(python: Iterable[Path]) -> list[tuple[str, str]]:
    """The variables that these files may read."""
    texts = (text for text in map(Path.read_bytes, python) if b"env" in text.lower())
    named = {name.decode() for text in texts for name in re.findall(rb"""["'](\w+)["']""", text)}
    return sorted(each for each in os.environ.items() if each[0] in named or each[0].startswith(_SETTINGS))
