"""Runs a user's script under a recorder, and says why a script did not run to its end."""

import inspect
import os
import runpy
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import NamedTuple

from harness.common.errors import HarnessError, first_line
from harness.device.faults import CannotExecute
from harness.recording import names
from harness.recording.recorder import Recorder


class ScriptFailure(NamedTuple):
    status: int
    """The exit status."""
    text: str
    place: str = ""
    exception: str = ""


def record_script(recorder: Recorder, command: Sequence[str], is_module: bool) -> ScriptFailure | None:
    earlier = set(sys.modules)
    sys.argv = list(command)
    # As Python sets it. The release's own names are served ahead of any path.
    sys.path.insert(0, os.getcwd() if is_module else os.path.dirname(os.path.realpath(command[0])))
    if is_module:
        return failure_of(
            lambda: runpy.run_module(command[0], run_name="__main__", alter_sys=True), command[0]
        )
    recorder.note_names(command[0])
    failure = failure_of(lambda: runpy.run_path(command[0], run_name="__main__"), command[0])
    recorder.note_attributes([command[0], *files_imported_since(earlier, recorder.module)])
    return failure


def files_imported_since(earlier: set[str], module: str) -> list[str]:
    """Without the package's own. Any of them may import one of its submodules on the script's behalf."""
    top = module.partition(".")[0]
    modules = [
        each
        for name, each in list(sys.modules.items())
        if name not in earlier and name.partition(".")[0] != top
    ]
    # A lazy module would be loaded by an ordinary look at its attributes.
    files = [inspect.getattr_static(each, "__file__", None) for each in modules]
    return [file for file in files if isinstance(file, str) and file.endswith(".py")]


def failure_of(run: Callable[[], object], script: str) -> ScriptFailure | None:
    """None if it ran to its end. A traceback goes to standard error."""
    try:
        run()
    except SystemExit as request:
        if not request.code:
            return None
        place = _place(request, script)
        if isinstance(request.code, int):
            return ScriptFailure(request.code, f"it exited with status {request.code}", place, "SystemExit")
        print(request.code, file=sys.stderr)
        return ScriptFailure(1, f"it exited: {str(request.code).strip()}", place, "SystemExit")
    except KeyboardInterrupt:
        return ScriptFailure(130, "it was interrupted")
    except Exception as error:
        report = traceback.TracebackException.from_exception(error)
        report.stack[:] = [
            frame for frame in report.stack if not frame.filename.startswith(names.NOT_THE_PROGRAM_S)
        ]
        print(*report.format(), sep="", end="", file=sys.stderr)
        place = _place(error, script)
        where = f" at {place}" if place else ""
        said = first_line(str(error))
        if isinstance(error, CannotExecute):
            text = f"the emulator could not go on{where}: {said}"
            return ScriptFailure(HarnessError.exit_status, text, place, CannotExecute.__name__)
        kind = type(error).__name__
        return ScriptFailure(1, f"it raised {kind}{where}" + (f": {said}" if said else ""), place, kind)
    return None


def _place(error: BaseException, script: str) -> str:
    """The last line of the script that the error passed through."""
    lines = [
        line for frame, line in traceback.walk_tb(error.__traceback__) if frame.f_code.co_filename == script
    ]
    return str(names.Place(script, lines[-1])) if lines else ""
