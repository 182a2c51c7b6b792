"""A release's outcomes, kept on disk so that the next run against it need not produce them again."""

import contextlib
import hashlib
import os
import platform
import sys
import zlib
from collections.abc import Sequence
from pathlib import Path

import torch

from harness.cases.case import Case
from harness.suite.files import files_of
from harness.suite.loading import BUILT_IN, HARNESS
from harness.targets import cache
from harness.worker import wire
from harness.worker.messages import RunRequest
from harness.worker.outcome import Outcome
from harness.worker.process import Worker

MOST_RELEASES = 4
MOST_BYTES = 512 * 2**20
"""For one release."""


class OutcomeCache:
    """Each op's first reusable outcome is produced afresh instead, as a check on the rest."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.reused = 0
        self._trusted: dict[str, bool] = {}
        self._earlier = {file: file.stat().st_size for file in folder.iterdir()}
        self._room = MOST_BYTES - sum(self._earlier.values())

    def load(self, request: RunRequest) -> Outcome | None:
        if not self._trusted.get(request.case.case().op):
            return None
        data = self._read(self._path(request))
        if not data:
            return None
        self.reused += 1
        return wire.unpack(data, Outcome)

    def store(self, request: RunRequest, outcome: Outcome) -> None:
        """What the machine's load may have caused is not kept."""
        failures = (outcome.forward.failure, outcome.backward.failure)
        if (
            outcome.died
            or outcome.was_too_costly
            or any(failure and failure.out_of_memory for failure in failures)
        ):
            return
        data = wire.pack(outcome)
        case = request.case.case()
        path = self._path(request)
        earlier = self._read(path)
        if earlier and case.op not in self._trusted:
            self._trusted[case.op] = _comparable(earlier) == _comparable(data)
            if not self._trusted[case.op]:
                for doubtful in self.folder.glob(f"{_digest(case.op)}*"):
                    doubtful.unlink(missing_ok=True)
        if earlier != data and len(data) < self._room:
            self._room -= len(data)
            with contextlib.suppress(OSError):
                path.write_bytes(zlib.crc32(data).to_bytes(4) + data)

    def was_right(self, case: Case) -> bool:
        """Whether an earlier run held this release to the case's reference, and found no fault."""
        return bool(self._trusted.get(case.op)) and self._verdict_path(case) in self._earlier

    def note_right(self, case: Case) -> None:
        with contextlib.suppress(OSError):
            self._verdict_path(case).touch()

    def _verdict_path(self, case: Case) -> Path:
        return self.folder / (_digest(case.op) + _digest(f"{case.key} was right"))

    def _path(self, request: RunRequest) -> Path:
        case = request.case.case()
        upstream = request.upstream and sorted(request.upstream)
        return self.folder / (_digest(case.op) + _digest(f"{case.key} {request.poison} {upstream}"))

    def _read(self, path: Path) -> bytes:
        """The checksum rules out a file that was cut short, or that another run is writing."""
        if path not in self._earlier:
            return b""
        try:
            content = path.read_bytes()
        except OSError:
            return b""
        checksum = content[:4]
        data = content[4:]
        return data if zlib.crc32(data).to_bytes(4) == checksum else b""


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def _comparable(data: bytes) -> bytes:
    """Without the list of what ran, since a process's first call also imports and fills caches."""
    outcome = wire.unpack(data, Outcome)
    outcome.ran = []
    outcome.forward.marks = []
    outcome.backward.marks = []
    return wire.pack(outcome)


def _code_digest(suites: Sequence[Path]) -> str:
    """Of the harness and of every suite module that was imported, its helpers included."""
    files = {file for root in (HARNESS, BUILT_IN) for file in root.rglob("*.py")}
    for suite in suites:
        files.update(files_of(suite))
    for name, module in list(sys.modules.items()):
        if name.startswith("_suite_") and getattr(module, "__file__", None):
            files.add(Path(str(module.__file__)))
    digest = hashlib.sha256()
    for file in sorted(files):
        with contextlib.suppress(FileNotFoundError):
            digest.update(file.read_bytes())
    return digest.hexdigest()


def cache_for(worker: Worker, suites: Sequence[Path]) -> OutcomeCache | None:
    """Only on the CPU, whose results repeat to the bit, and for a cached release, which cannot change."""
    release = worker.release
    if worker.pool.device != "cpu" or not release.root.is_relative_to(cache.cache_root()):
        return None
    installed = sorted(entry.name for folder in sys.path for entry in Path(folder).glob("*-info"))
    machine = (sys.version, platform.machine(), torch.backends.cpu.get_cpu_capability())
    where = (release.root, release.dependencies, worker.facts.libraries, installed, machine)
    removed_methods = worker.pool.watchlist_of(release).removed_methods  # Outcomes say which of these ran.
    device = (worker.pool.architecture, release.wants_cuda, removed_methods)
    folder = cache.location(
        "outcomes", f"{release.package}-{release.version}", where, device, _code_digest(suites)
    )
    try:
        folder.mkdir(parents=True, exist_ok=True)
        os.utime(folder)
        others = sorted((path for path in folder.parent.iterdir() if path.is_dir()), key=os.path.getmtime)
        for stale in others[:-MOST_RELEASES]:
            cache.remove(stale)
        return OutcomeCache(folder)
    except OSError:  # A cache that cannot be written to only makes the run slower.
        return None
