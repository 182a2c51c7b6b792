"""Runs a user's script on a release, as often as a comparison needs, each time from a clean start."""

import os
import shutil
import stat
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from harness.common.errors import BrokenRelease
from harness.model.states import State
from harness.programs.notebooks import is_notebook, read_notebook
from harness.targets.release import Release
from harness.worker.messages import Done, RecordTo, RunScript, WorkerOptions
from harness.worker.process import Pool, WorkerFailed
from harness.worker.script_messages import End, Ending, Instructions, load_ending

_LEAST_WAIT = 60.0
_TIMES_AS_LONG = 10
# This run may have found in a cache what the next one has to compile and tune.
_WAIT_FOR_A_KERNEL = {"cpu": 20.0, "cuda": 120.0}
_WAIT_FOR_TORCH_COMPILE = 600.0


@dataclass(frozen=True)
class ScriptExecution:
    folder: Path
    """It holds the trace."""
    ending: Ending
    patience: float
    """After this many seconds, another run of the same script has hung."""

    @property
    def is_whole(self) -> bool:
        """Whether it ran as far as it was asked to."""
        return self.ending.end in (End.FINISHED, End.STOPPED)


class Script:
    def __init__(self, command: Sequence[str], pool: Pool, scratch: Path, wants_cuda: bool) -> None:
        self.command = list(command)
        self.name = Path(command[0]).name
        self.notebook = read_notebook(Path(command[0])) if is_notebook(command[0]) else None
        self.runs = 0
        self._pool = pool
        self._scratch = scratch.resolve()
        self.wants_cuda = wants_cuda

    def run(
        self, release: Release, instructions: Instructions, seconds: float, record: RecordTo | None = None
    ) -> ScriptExecution:
        """The folder in `instructions` is chosen here. The run is ended after `seconds`.

        Runs take turns, since a script may need the whole GPU, or a port.
        """
        self.runs += 1
        folder = self._scratch / f"run-{self.runs}"
        # Every run gets the same path, in case the script's results depend on where it is.
        private = self._scratch / "files"
        for each in (folder, private):
            each.mkdir()
        request = RunScript(
            self.command,
            self.notebook.source if self.notebook else None,
            str(private),
            msgspec.structs.replace(instructions, folder=str(folder)),
            record,
        )
        release = replace(release, wants_cuda=release.wants_cuda or self.wants_cuda)
        worker = self._pool.worker(release, WorkerOptions(runs_programs=True, leaves_the_import=True))
        died = Ending(End.FAILED, "it ended without a word")
        started = time.monotonic()
        try:
            worker.ready()
            started = time.monotonic()
            worker.ask(request, Done, seconds)
        except BrokenRelease as broken:
            died = Ending(End.FAILED, str(broken))
        except WorkerFailed as failed:
            died = Ending(End.FAILED, failed.failure.message)
            if failed.failure.state is State.HUNG:
                died = Ending(End.HUNG, f"it was stopped after {seconds:.0f} s")
        finally:
            worker.stop()
            _remove(private)
        ending = load_ending(folder) or died
        failure = ending.failure
        for prefix in (f"{private}/root{Path.cwd()}/", f"{private}/root", f"{release.root}/"):
            failure = failure.replace(
                prefix, ""
            )  # A report holds no path of this machine's that it can spare.
        took = time.monotonic() - started
        patience = _LEAST_WAIT + took * (1 if ending.end is End.HUNG else _TIMES_AS_LONG)
        patience += ending.kernels * _WAIT_FOR_A_KERNEL[self._pool.device]
        patience += _WAIT_FOR_TORCH_COMPILE if instructions.as_written else 0
        return ScriptExecution(folder, msgspec.structs.replace(ending, failure=failure[:300]), patience)

    def shown(self, text: str) -> str:
        """With a notebook's places as its cells."""
        return self.notebook.with_cells(text) if self.notebook else text


def _remove(folder: Path) -> None:
    """The script may have left folders read-only. Links are removed and never followed."""
    for parent, subfolders, _ in os.walk(folder):
        for path in (os.path.join(parent, name) for name in subfolders):
            if not os.path.islink(path):
                os.chmod(path, stat.S_IRWXU)
    shutil.rmtree(folder, ignore_errors=True)
