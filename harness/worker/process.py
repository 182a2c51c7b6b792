"""The main process's handles on workers. A crash or a hang is an answer, never the end of the run."""

import contextlib
import json
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any, Literal

from harness.errors import BrokenRelease, HarnessError, UsageError
from harness.targets.release import Release
from harness.worker import appetite, wire

IMPORT_SECONDS = 300.0
_LOOK_MILLISECONDS = 200
# The first of these keeps `torch.cuda.is_available()` from starting CUDA, which does not survive a fork.
_ENVIRONMENT = {
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
    "PYTHONHASHSEED": "0",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
}


class WorkerDied(Exception):
    def __init__(self, state: Literal["crashed", "hung"], message: str) -> None:
        super().__init__(message)
        self.state = state


def _last_line(log: IO[bytes]) -> str:
    log.seek(max(0, log.seek(0, os.SEEK_END) - 2000))
    return (log.read().decode(errors="replace").strip().splitlines() or [""])[-1][:300]


class Launcher:
    """A process that holds torch and one set of dependencies, and forks workers."""

    def __init__(self, dependencies: Sequence[Path], suites: Sequence[Path], device: str) -> None:
        self.device = device
        self._paths = json.dumps([list(map(str, dependencies)), list(map(str, suites)), device])
        self._turn = threading.Lock()
        self._start()

    def _start(self) -> None:
        environment = {**os.environ, **_ENVIRONMENT}
        environment.pop("TRITON_INTERPRET", None)
        if self.device == "cpu":
            environment["CUDA_VISIBLE_DEVICES"] = ""
        self._control, theirs = socket.socketpair()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - closed by close()
        script = Path(__file__).with_name("launcher.py")
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", script, str(theirs.fileno()), self._paths],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                env=environment,
                start_new_session=True,
            )

    def ask(self, request: str, descriptors: Sequence[int] = ()) -> int:
        try:
            with self._turn:
                socket.send_fds(self._control, [request.encode()], descriptors)
                return int(self._control.recv(64))
        except (OSError, ValueError):
            raise HarnessError(f"A worker could not be started: {_last_line(self._log)}") from None

    def restart(self) -> None:
        self.close()
        self._start()

    def close(self) -> None:
        self._control.close()
        try:
            self._process.wait(2)
        except subprocess.TimeoutExpired:  # Still importing, so it has no workers to end.
            self._process.kill()
            self._process.wait()
        self._log.close()


class Worker:
    """One release in a process of its own, which is started on demand and again after it dies."""

    def __init__(self, pool: "Pool", release: Release, **options: Any) -> None:
        self.pool = pool
        self.release = release
        self.facts: dict[str, Any] = {}
        """What the worker said about itself once it had imported the release."""
        self._options = options
        self._pid = 0
        self._importing = False
        self._owes_reply = False

    def start(self) -> None:
        """Begin importing the release. `ready` waits for that, so that several workers can overlap."""
        if self._pid:
            return
        self._channel, theirs = socket.socketpair()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - closed by stop()
        with theirs, self.pool.turn:
            self._launcher = self.pool.launcher(self.release)
            self._pid = self._launcher.ask("fork", [theirs.fileno(), self._log.fileno()])
        release = self.release
        where = {
            "root": str(release.root),
            "module": release.module,
            "on_path": not release.in_place,
            "focus": release.focus,
        }
        self._importing = True
        wire.send(
            self._channel,
            {"package": release.package, "device": self.pool.device, **where, **self._options},
        )

    def ready(self) -> None:
        self.start()
        if not self._importing:
            return
        self._importing = False
        try:
            self.facts = self.receive(IMPORT_SECONDS)
        except WorkerDied as death:
            self.facts = {"broken": f"the process {death}"}
        if "broken" in self.facts:
            self.stop()
            raise BrokenRelease(f"{self.release.title} does not import: {self.facts['broken']}")
        if modules := tuple(self.facts["slow_imports"]):
            self.pool.import_for(self.release, modules)

    def send(self, request: str, **arguments: Any) -> None:
        # An error can come between a request and its reply, which would then pass for this one's.
        if self._owes_reply:
            self.stop()
        self.ready()
        self._owes_reply = True
        with contextlib.suppress(OSError):  # A dead worker is noticed by `receive`.
            wire.send(self._channel, [request, arguments])

    def receive(self, seconds: float) -> Any:
        self._channel.settimeout(seconds)
        try:
            self._await_reply(seconds)
            reply = wire.receive(self._channel)
        except TimeoutError:
            self.stop()
            raise WorkerDied("hung", f"did not answer within {seconds:.0f} s") from None
        except (EOFError, OSError, ValueError):
            said = _last_line(self._log)
            code = self.stop()
            how = f"was ended by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
            raise WorkerDied("crashed", f"{how}{': ' if said else ''}{said}") from None
        self._owes_reply = "partial" in reply
        if "mistake" in reply:
            raise UsageError(reply["mistake"])
        if reply.pop("spoilt", False):
            self.stop()
        return reply

    def _await_reply(self, seconds: float) -> None:
        deadline, poll = time.monotonic() + seconds, select.poll()
        poll.register(self._channel, select.POLLIN)
        while not poll.poll(_LOOK_MILLISECONDS):
            if appetite.held(self._pid) > (most := appetite.limit()):
                self.stop()
                raise WorkerDied(
                    "crashed", f"was stopped for holding more than {most / 1e9:.1f} GB of memory"
                )
            if time.monotonic() > deadline:
                raise TimeoutError

    def ask(self, request: str, seconds: float, **arguments: Any) -> Any:
        self.send(request, **arguments)
        return self.receive(seconds)

    def hang_up(self) -> None:
        """Wake a thread that is waiting for this worker."""
        if self._pid:
            with contextlib.suppress(OSError):
                self._channel.shutdown(socket.SHUT_RDWR)

    def stop(self) -> int:
        if not self._pid:
            return 0
        pid, self._pid, self._owes_reply = self._pid, 0, False
        self._channel.close()
        self._log.close()
        return self._launcher.ask(f"end {pid}")


class Pool(contextlib.ExitStack):
    """Owns the launchers: one for each distinct set of dependencies and of modules imported ahead."""

    def __init__(self, suites: Sequence[Path], device: str) -> None:
        super().__init__()
        self.device = device
        self.turn = threading.RLock()
        self._suites = suites
        self._launchers: dict[tuple[tuple[Path, ...], tuple[str, ...]], Launcher] = {}
        self._imports: dict[Path, tuple[str, ...]] = {}

    def worker(self, release: Release, **options: Any) -> Worker:
        self.launcher(release)  # It imports torch while the caller does something else.
        return Worker(self, release, **options)

    def launcher(self, release: Release) -> Launcher:
        with self.turn:
            if (key := (release.dependencies, self._imports.get(release.root, ()))) not in self._launchers:
                self._launchers[key] = Launcher(release.dependencies, self._suites, self.device)
                self.callback(self._launchers[key].close)
            return self._launchers[key]

    def import_for(self, release: Release, modules: tuple[str, ...]) -> None:
        """Spare later workers these slow imports. Only this release's: another might fail without them."""
        with self.turn:
            self._imports[release.root] = modules
            bare, key = (release.dependencies, ()), (release.dependencies, modules)
            if key not in self._launchers and bare in self._launchers:
                self._launchers[key] = self._launchers.pop(bare)
            for module in modules:
                self.launcher(release).ask(f"import {module}")

    def treat_as(self, copy: Release, original: Release) -> None:
        self._imports[copy.root] = self._imports.get(original.root, ())
