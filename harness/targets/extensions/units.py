"""Compiles one source to an object, and caches that by its command and by all that it includes.

Commands have paths relative to the project, so another release, or an experiment with a hunk undone, finds
the object of any source that it has not changed.
"""

import hashlib
import os
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from harness.targets import cache
from harness.targets.extensions import line_flags
from harness.targets.extensions.commands import RUNTIME, Machine

_RECORD = "unit.json"
_OBJECT = "unit.o"
Run = Callable[[Sequence[str], Path], None]
"""Runs a command in a folder."""


class _Record(msgspec.Struct):
    files: dict[str, str]
    """The digest of each of the project's own that it read."""
    folders: dict[str, list[str]]
    """For each that it searched, the entries named like a header that it read. A new one could hide that."""
    headers: frozenset[str]
    lines: list[tuple[str, int]]
    checksum: str


@dataclass(frozen=True)
class Unit:
    object: Path
    symbol: str
    """That of its bytes for `lines`."""
    lines: list[tuple[str, int]]
    files: list[str]


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else ""


@dataclass(frozen=True)
class Source:
    folder: Path
    name: str
    command: list[str]
    machine: Machine
    counts_lines: bool = True

    @property
    def _entry(self) -> Path:
        command = [
            each.replace(str(RUNTIME), "") for each in self.command
        ]  # Wherever the harness is installed.
        identity = (
            command,
            self.machine.identity,
            _digest(self.folder / self.name),
            _digest(Path(line_flags.__file__)),
        )
        return cache.location("extensions", Path(self.name).name, *identity)

    def cached(self) -> Unit | None:
        return next(self._valid_variants(), None)

    def _valid_variants(self) -> Iterator[Unit]:
        """An entry has one for each state of the headers."""
        for variant in self._entry.glob("*[0-9a-f]"):
            try:
                record = msgspec.json.decode((variant / _RECORD).read_bytes(), type=_Record)
            except (OSError, msgspec.DecodeError):
                continue
            is_current = all(_digest(self.folder / name) == digest for name, digest in record.files.items())
            if (
                is_current
                and record.folders == self._listings(record.folders, record.headers)
                and record.checksum == _digest(variant / _OBJECT)
            ):
                yield Unit(
                    variant / _OBJECT, f"harness_lines_{variant.name}", record.lines, list(record.files)
                )

    def _listings(
        self, folders: Sequence[str] | dict[str, list[str]], headers: frozenset[str]
    ) -> dict[str, list[str]]:
        return {
            name: sorted(headers.intersection(each.name for each in (self.folder / name).glob("*")))
            for name in folders
        }

    def compiled(self, run: Run) -> Unit:
        entry = self._entry
        entry.mkdir(parents=True, exist_ok=True)
        with cache.lock(entry), cache.drafting(entry) as draft:
            unit = self.cached()  # The other release's worker may have been compiling it.
            if unit is None:
                self._compile(draft, entry, run)
                unit = self.cached()
        if unit is None:
            raise OSError(f"{self.name} or one of its headers changed while it was being compiled")
        return unit

    def _compile(self, draft: Path, entry: Path, run: Run) -> None:
        run([*self.command, "-MD", "-MF", str(draft / "unit.d"), "-o", str(draft / _OBJECT)], self.folder)
        listed = re.findall(
            r"(?:\\[ #]|[^\s\\])+", (draft / "unit.d").read_text(errors="replace").partition(":")[2]
        )
        paths = [re.sub(r"\\([ #])", r"\1", each) for each in listed]
        files = {name: _digest(self.folder / name) for name in sorted(set(map(self._own_name, paths)) - {""})}
        headers = frozenset(os.path.basename(each) for each in paths)
        searched = [each[2:] for each in self.command if each.startswith("-I")]
        folders = self._listings(sorted({*searched, *map(os.path.dirname, files)}), headers)
        key = hashlib.sha256(repr((entry.name, files, folders)).encode()).hexdigest()[:16]
        lines: list[tuple[str, int]] = []
        for assembly in draft.glob("*.s") if self.counts_lines else ():
            names = lambda path: name if (name := self._own_name(path)) in files else ""  # noqa: E731
            text, lines = line_flags.instrumented(
                assembly.read_text("latin-1"), f"harness_lines_{key}", names
            )
            assembly.write_text(text, "latin-1")
            run([*self.machine.host_compiler, "-c", str(assembly), "-o", str(draft / _OBJECT)], self.folder)
        kept = draft / key
        kept.mkdir()
        record = _Record(files, folders, headers, lines, _digest(draft / _OBJECT))
        (draft / _OBJECT).rename(kept / _OBJECT)
        (kept / _RECORD).write_bytes(msgspec.json.encode(record))
        shutil.rmtree(entry / key, ignore_errors=True)
        kept.rename(entry / key)

    def _own_name(self, path: str) -> str:
        """Relative to the project if it is inside. Empty for a header of torch's, CUDA's or the system's."""
        whole = Path(os.path.normpath(self.folder / path))
        if whole.is_relative_to(self.folder) and not os.path.isabs(path):
            return whole.relative_to(self.folder).as_posix()
        toolkit = self.machine.toolkit
        others = (
            *self.machine.system_folders,
            toolkit.home,
            *toolkit.beside_torch,
            RUNTIME / "include",
            "/usr/include",
            "/usr/lib",
        )
        if any(whole.is_relative_to(str(each)) for each in others):
            return ""
        return whole.relative_to(self.folder).as_posix() if whole.is_relative_to(self.folder) else str(whole)
