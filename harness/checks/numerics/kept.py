"""A release's outcomes, kept on disk so that the next run against it need not produce them again."""

import contextlib
import hashlib
import io
import os
import platform
import sys
import zlib
from collections.abc import Sequence
from pathlib import Path

import torch

from harness.cases.case import Case
from harness.suite.loading import BUILT_IN, HARNESS
from harness.targets import cache
from harness.worker import wire
from harness.worker.outcome import Outcome
from harness.worker.process import Worker

MOST_RELEASES = 4
MOST_BYTES = 512 * 2**20
"""For one release."""


class Kept:
    """Each op's first reusable outcome is produced afresh instead, as a check on the rest."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.reused = 0
        self._trusted: dict[str, bool] = {}
        self._earlier = {file: file.stat().st_size for file in folder.iterdir()}
        self._room = MOST_BYTES - sum(self._earlier.values())

    def recall(self, case: Case, poison: tuple[int, int]) -> Outcome | None:
        if not self._trusted.get(case.op) or not (data := self._read(case, poison)):
            return None
        self.reused += 1
        return Outcome.from_message(wire.unpacked(io.BytesIO(data).readinto))

    def keep(self, case: Case, poison: tuple[int, int], outcome: Outcome) -> None:
        """What the machine's load may have caused is not kept."""
        if outcome.died or any("emory" in half.message for half in (outcome.forward, outcome.backward)):
            return
        data = wire.packed(outcome.to_message())
        if (earlier := self._read(case, poison)) and case.op not in self._trusted:
            self._trusted[case.op] = _gist(earlier) == _gist(data)
            for doubtful in () if self._trusted[case.op] else self.folder.glob(f"{_digest(case.op)}*"):
                doubtful.unlink(missing_ok=True)
        if earlier != data and len(data) < self._room:
            self._room -= len(data)
            with contextlib.suppress(OSError):
                self._path(case, poison).write_bytes(zlib.crc32(data).to_bytes(4) + data)

    def _path(self, case: Case, poison: tuple[int, int]) -> Path:
        return self.folder / (_digest(case.op) + _digest(f"{case.key} {poison}"))

    def _read(self, case: Case, poison: tuple[int, int]) -> bytes:
        """The checksum rules out a file that was cut short, or that another run is writing."""
        with contextlib.suppress(OSError):
            data = path.read_bytes() if (path := self._path(case, poison)) in self._earlier else b""
            if zlib.crc32(data[4:]).to_bytes(4) == data[:4]:
                return data[4:]
        return b""


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def _gist(data: bytes) -> bytes:
    """Without the list of what ran, since a process's first call also imports and fills caches."""
    return wire.packed(wire.unpacked(io.BytesIO(data).readinto) | {"ran": []})


def kept_for(worker: Worker, suites: Sequence[Path]) -> Kept | None:
    """Only on the CPU, whose results repeat to the bit, and for a cached release, which cannot change."""
    release = worker.release
    if worker.pool.device != "cpu" or not release.root.is_relative_to(cache.cache_root()):
        return None
    code = hashlib.sha256()
    for root in (HARNESS, BUILT_IN, *suites):
        for file in sorted(root.rglob("*.py")) if root.is_dir() else sorted(root.parent.glob("*.py")):
            code.update(file.read_bytes())
    installed = sorted(entry.name for folder in sys.path for entry in Path(folder).glob("*-info"))
    machine = (sys.version, platform.machine(), torch.backends.cpu.get_cpu_capability())
    where = (release.root, release.dependencies, worker.facts["libraries"], installed, machine)
    folder = cache.location("outcomes", f"{release.package}-{release.version}", where, code.hexdigest())
    try:
        folder.mkdir(parents=True, exist_ok=True)
        os.utime(folder)
        others = sorted((p for p in folder.parent.iterdir() if p.is_dir()), key=os.path.getmtime)
        for stale in others[:-MOST_RELEASES]:
            cache.remove(stale)
        return Kept(folder)
    except OSError:  # A cache that cannot be written to only makes the run slower.
        return None
