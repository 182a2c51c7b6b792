"""Runs a program that was written for a GPU, and tells its user what the device finds."""

import bdb
import contextlib
import json
import os
import runpy
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from harness.device import children, installing
from harness.device.backend.library import FreshMemory
from harness.device.callers import callers
from harness.device.cards import CARDS
from harness.device.faults import CannotExecute, DeviceFault, FaultKind
from harness.device.profile import Profile
from harness.device.ptx.launch import CudaLaunch, CudaMonitor
from harness.device.triton import benchmarking, breakpoints, driver
from harness.device.triton.execution import Traffic
from harness.device.triton.kernel import Kernel, TritonMonitor

_HEADINGS = {
    FaultKind.STRAY_READ: "reads out of bounds",
    FaultKind.STRAY_WRITE: "writes out of bounds",
    FaultKind.UNINITIALISED: "reads uninitialised memory",
    FaultKind.FALSE_HINT: "gives the compiler a false hint",
    FaultKind.RACE: "has a race",
    FaultKind.DIVERGENT_BARRIER: "has a barrier that not every thread reaches",
}
FAULT_STATUS = 1
CANNOT_EXECUTE_STATUS = 3
_NOT_A_GPU_S_TIMES = (
    "times on the emulated GPU are the CPU's, and say nothing about a GPU. Benchmarks run once, "
    "and long tables end in NaN. For counts that do hold, use `harness run --profile`."
)


@dataclass(frozen=True)
class RunOptions:
    architecture: str
    traces_writes: bool = False
    profiles: bool = False


class Notice(NamedTuple):
    place: str
    """What is said once, however often it happens."""
    status: int
    text: str


class ProgramMonitor(TritonMonitor, CudaMonitor):
    """Every process of the program writes to one file, which is printed at the end."""

    def __init__(self, path: str, traces_writes: bool) -> None:
        self.traces_writes = traces_writes
        self.profile: Profile | None = None
        self._path = path
        self._places: set[str] = set()
        self._taken: tuple[int, list[Notice]] | None = None

    @property
    def counts_bytes(self) -> bool:
        return self.profile is not None

    @contextlib.contextmanager
    def taking(self) -> Iterator[list[Notice]]:
        """What happens in this process meanwhile goes to the caller, and not to the file."""
        earlier = self._taken
        self._taken = (os.getpid(), [])
        try:
            yield self._taken[1]
        finally:
            self._taken = earlier

    def launched(self, kernel: Kernel, traffic: Traffic | None) -> None:
        if self.profile and traffic:
            self.profile.add(kernel, (each for _, each in traffic.moved), traffic.arithmetic)

    def launched_cuda(self, launch: CudaLaunch) -> None:
        if self.profile and launch.first_runs is not None:
            self.profile.add(launch.kernel, (each for _, each in launch.moved), None, launch.shared_bytes)

    def fault(self, fault: DeviceFault) -> None:
        text = describe(fault)
        for caller in set(callers()[:1]).difference(fault.lines):
            text += f"\nlaunched at\n{caller.quoted()}"
        self._write(Notice(repr((fault.kind, fault.what, fault.lines)), FAULT_STATUS, text))

    def cannot_execute(self, error: CannotExecute) -> None:
        if self.work_left >= 0:  # Or it is a benchmark that was cut short.
            self._write(Notice(str(error), CANNOT_EXECUTE_STATUS, str(error)))

    def timed(self) -> None:
        self._write(Notice("times", 0, _NOT_A_GPU_S_TIMES))

    def _write(self, entry: Notice) -> None:
        if entry.status and self._taken and self._taken[0] == os.getpid():
            if all(each.place != entry.place for each in self._taken[1]):
                self._taken[1].append(entry)
        elif entry.place not in self._places:
            self._places.add(entry.place)
            with open(self._path, "a", encoding="ascii") as file:
                file.write(json.dumps(entry) + "\n")


_session: ProgramMonitor | None = None


def current() -> ProgramMonitor | None:
    """If this process has the card."""
    return _session


def emulate(architecture: str, cache: str, log: str, traces_writes: bool) -> ProgramMonitor:
    """Gives this process the card."""
    global _session
    card = CARDS[architecture]
    _session = ProgramMonitor(log, traces_writes)
    installing.install(card, _session, Path(cache)).set_fresh(FreshMemory.TRACEABLE_NANS)
    driver.install(card, _session)
    breakpoints.install()
    benchmarking.install(_session)
    return _session


@contextlib.contextmanager
def emulating(options: RunOptions, cache: Path, say: Callable[[str], None]) -> Iterator[set[int]]:
    """For this process and its children. Afterwards, the set has the status of each entry that was said."""
    parent = os.getpid()
    descriptor, log = tempfile.mkstemp()
    statuses: set[int] = set()
    arguments = (options.architecture, str(cache), log, options.traces_writes)
    profile = Profile() if options.profiles else None
    try:
        emulate(*arguments).profile = profile
        children.call_with_torch(f"{__name__}:emulate", *arguments)
        yield statuses
    finally:
        if os.getpid() == parent:  # A child of a bare fork comes this way too.
            # At the end, since pytest captures what is printed earlier.
            sys.stdout.flush()
            with open(descriptor, encoding="ascii") as file:
                entries = {each[0]: Notice(*each) for each in map(json.loads, file)}
            os.unlink(log)
            for entry in sorted(entries.values(), key=lambda each: each.status):
                statuses.add(entry.status)
                say(entry.text)
            if profile:
                say(f"profile of the main process\n{profile.table()}")


def run_program(
    options: RunOptions, cache: Path, command: Sequence[str], is_module: bool, say: Callable[[str], None]
) -> int:
    """`command` is a script or a module, and its arguments. Returns the exit status."""
    with emulating(options, cache, say) as statuses:
        status = _run_as_main(command, is_module)
    if FAULT_STATUS in statuses:
        return FAULT_STATUS
    return CANNOT_EXECUTE_STATUS if status and CANNOT_EXECUTE_STATUS in statuses else status


def _run_as_main(command: Sequence[str], is_module: bool) -> int:
    sys.argv = list(command)
    try:
        if is_module:
            runpy.run_module(command[0], run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(command[0], run_name="__main__")
    except SystemExit as request:
        if request.code is None or isinstance(request.code, int):
            return request.code or 0
        print(request.code, file=sys.stderr)
        return 1
    except bdb.BdbQuit:
        return 1
    except CannotExecute:
        return CANNOT_EXECUTE_STATUS
    except Exception as error:
        _print_traceback(error)
        return 1
    return 0


def _print_traceback(error: Exception) -> None:
    """Without the frames of the device and of what started the program."""
    report = traceback.TracebackException.from_exception(error)
    own = os.path.dirname(__file__)
    report.stack[:] = [
        frame for frame in report.stack if not frame.filename.startswith((own, "<frozen runpy"))
    ]
    print(*report.format(), sep="", end="", file=sys.stderr)


def describe(fault: DeviceFault) -> str:
    lines = [f"{fault.kernel} {_HEADINGS[fault.kind]}, {fault.what}: {fault.detail}"]
    return "\n".join([*lines, *(each.quoted() for each in dict.fromkeys(fault.lines))])
