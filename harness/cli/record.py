"""`harness record`: saves a program's calls into a package."""

import argparse
import atexit
import importlib.util
import os
import signal
import sys
import tempfile
import threading
import traceback
from pathlib import Path

from harness.cli.run import build_extensions_on_demand, command_from, prefer_target
from harness.common.errors import HarnessError, UsageError
from harness.common.files import write_all
from harness.device.faults import DeviceUnavailable
from harness.report.formatting import counted, printable
from harness.targets.release import Release, mentions_cuda
from harness.targets.toolchain import require_working_emulator


def record(options: argparse.Namespace) -> int:
    command = command_from(options)
    if options.out.is_dir() or not os.access(options.out.parent, os.W_OK):
        raise UsageError(f"Cannot write {options.out}. Give --out a file in a folder that exists.")
    release = prefer_target(options, options.target or "installed")

    from harness.recording import file, journal
    from harness.recording.model import Program, Recording

    recording = Recording(release.package, release.module)
    with tempfile.TemporaryDirectory() as scratch:
        notes = Path(scratch, "journal")
        failure_file = Path(scratch, "failure")
        notes.touch()
        # In a process of its own, so that the calls outlive a crash.
        sys.stdout.flush()
        child = os.fork()
        if child == 0:
            _run_and_exit(options, command, release, notes, failure_file)
        status = _wait_for(child)
        journal.read_into(recording, notes)
        failure = (
            failure_file.read_text() if failure_file.exists() else f"its process ended with status {status}"
        )
    recording.programs.append(Program(Path(command[0]).name, failure=failure[:300], end=len(recording.calls)))

    for each in recording.unrecorded:
        _say(f"not recorded: {each.op} at {each.place}: {each.reason}")
    if not recording.calls:
        reason = failure or "does the program use that package?"
        raise HarnessError(f"No call into {release.module} was recorded, so nothing was saved: {reason}")
    write_all(options.out.parent, {options.out: file.to_bytes(recording)})
    ops = {call.op for call in recording.calls}
    _say(f"saved {counted(len(recording.calls), 'call')} of {counted(len(ops), 'op')} in {options.out}")
    if failure:
        _say(f"the program stopped early: {failure}")
    return status


def _say(text: str) -> None:
    print(f"harness: {printable(text)}", file=sys.stderr)


def _wait_for(child: int) -> int:
    """Ctrl-C reaches the program too, and SIGTERM is passed on. Either way its calls are then saved."""
    earlier = {
        signal.SIGINT: signal.signal(signal.SIGINT, signal.SIG_IGN),
        signal.SIGTERM: signal.signal(signal.SIGTERM, lambda *_: os.kill(child, signal.SIGTERM)),
    }
    try:
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
    return 128 - status if status < 0 else status


def _run_and_exit(
    options: argparse.Namespace, command: list[str], release: Release, notes: Path, failure_file: Path
) -> None:
    status = 1
    try:
        import torch

        from harness.device.backend.library import has_card
        from harness.recording.scripts import record_script
        from harness.worker.messages import RecordTo
        from harness.worker.programs.recording import start_recorder

        # A program for the CPU goes without the emulated GPU, and so needs no compiler.
        wants_cuda = release.wants_cuda or bool(options.module) or mentions_cuda([Path(command[0])])
        if wants_cuda and not torch.cuda.is_available() and importlib.util.find_spec("triton"):
            require_working_emulator(release.dependencies)

            from harness.worker import autotuning, emulation

            autotuning.install(emulated=True)
            emulation.install(options.architecture, has_card=True, takes_host_tensors=True)
            emulation.install_in_children(options.architecture)
        if torch.cuda.is_available():
            build_extensions_on_demand(options, release, is_emulated=has_card())
        recorder = start_recorder(release.module, RecordTo(str(notes), 0))
        atexit._clear()  # Those so far are the parent's.
        failure = record_script(recorder, command, is_module=bool(options.module))
        status = failure.status if failure else 0
        failure_file.write_text(failure.text if failure else "", errors="backslashreplace")
        threading._shutdown()  # type: ignore[attr-defined]
        atexit._run_exitfuncs()
        sys.stdout.flush()
        sys.stderr.flush()
    except (HarnessError, DeviceUnavailable) as error:
        failure_file.write_text(str(error), errors="backslashreplace")
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)
