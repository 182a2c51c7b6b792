"""Runs a program that was written for a GPU, and tells its user what the device finds."""

import json
import linecache
import os
import runpy
import sys
import tempfile
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path

from harness.device import children, driver
from harness.device.backend import installing
from harness.device.backend.library import Fresh
from harness.device.cards import CARDS
from harness.device.faults import CannotExecute, DeviceFault, FaultKind, Monitor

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


class _Log(Monitor):
    """Every process of the program writes to one file, which is printed at the end."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._places: set[str] = set()

    def fault(self, fault: DeviceFault) -> None:
        self._write(FAULT_STATUS, repr((fault.kind, fault.what, fault.lines)), describe(fault))

    def cannot_execute(self, error: CannotExecute) -> None:
        self._write(CANNOT_EXECUTE_STATUS, str(error), str(error))

    def _write(self, status: int, place: str, text: str) -> None:
        if place not in self._places:
            self._places.add(place)
            with open(self._path, "a", encoding="ascii") as file:
                file.write(json.dumps([place, status, text]) + "\n")


def emulate(architecture: str, cache: str, log: str) -> None:
    """Gives this process the card."""
    card = CARDS[architecture]
    monitor = _Log(log)
    installing.install(card, monitor, Path(cache)).set_fresh(Fresh.TRACEABLE_NANS)
    driver.install(card, monitor)


def run_program(
    architecture: str, cache: Path, command: Sequence[str], is_module: bool, say: Callable[[str], None]
) -> int:
    """`command` is a script or a module, and its arguments. Returns the exit status."""
    os.environ["TORCHDYNAMO_DISABLE"] = "1"  # Inductor needs a real GPU, so `torch.compile` runs eagerly.
    parent = os.getpid()
    descriptor, log = tempfile.mkstemp()
    entries: dict[str, tuple[int, str]] = {}
    try:
        arguments = [architecture, str(cache), log]
        emulate(*arguments)
        children.call_with_torch(f"{__name__}:emulate", *arguments)
        status = _run_as_main(command, is_module)
    finally:
        # At the end, since pytest captures what is printed earlier.
        sys.stdout.flush()
        if os.getpid() == parent:  # A child of a bare fork comes this way too.
            with open(descriptor, encoding="ascii") as file:
                for place, kind, text in map(json.loads, file):
                    entries.setdefault(place, (kind, text))
            os.unlink(log)
        for _, text in sorted(entries.values(), key=lambda entry: entry[0]):
            say(text)
    kinds = {kind for kind, _ in entries.values()}
    if FAULT_STATUS in kinds:
        return FAULT_STATUS
    return CANNOT_EXECUTE_STATUS if status and kinds else status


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
    for file, number in dict.fromkeys(fault.lines):
        lines += [f'  File "{file}", line {number}', f"    {linecache.getline(file, number).strip()}"]
    return "\n".join(lines)
