"""The main process's handles on workers. A crash or a hang is an answer, never the end of the run."""

import contextlib
import json
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, TypeVar

import msgspec

from harness.changes.marks import Watchlist
from harness.common.errors import BrokenRelease, HarnessError, UsageError
from harness.device import cards
from harness.model.states import State
from harness.recording import file
from harness.recording.model import Recording
from harness.targets import cache
from harness.targets.release import Release
from harness.targets.toolchain import require_working_emulator
from harness.worker import memory_limit, messages, wire
from harness.worker.extensions.settings import settings_for
from harness.worker.outcome import Failure

IMPORT_SECONDS = 300.0
_POLL_MILLISECONDS = 200
_NOTE_SECONDS = 2.0
Reply = TypeVar("Reply", bound=messages.Message)
# The first of these keeps `torch.cuda.is_available()` from starting CUDA, which does not survive a fork.
_ENVIRONMENT = {
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
    "PYTHONHASHSEED": "0",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
}


class WorkerFailed(Exception):
    """A request raised, or the worker crashed or hung. It has been stopped, and starts again on demand."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message)
        self.failure = failure


class OutOfProcessorTime(WorkerFailed):
    """The worker came to the limit that its request had set."""


def _last_line(log: IO[bytes]) -> str:
    log.seek(max(0, log.seek(0, os.SEEK_END) - 2000))
    return (log.read().decode(errors="replace").strip().splitlines() or [""])[-1][:300]


class Launcher:
    """A process that holds torch and one set of dependencies, and forks workers."""

    def __init__(self, dependencies: Sequence[Path], suites: Sequence[Path], device: str) -> None:
        self.device = device
        self._paths = json.dumps([list(map(str, dependencies)), list(map(str, suites))])
        self._lock = threading.Lock()
        self._start()

    def _start(self) -> None:
        environment = {**os.environ, **_ENVIRONMENT}
        environment.pop("TRITON_INTERPRET", None)
        if self.device == "cpu":
            environment["CUDA_VISIBLE_DEVICES"] = ""
        self._has_answered = False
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
            with self._lock:
                socket.send_fds(self._control, [request.encode()], descriptors)
                answer = int(self._control.recv(64))
                self._has_answered = True
                return answer
        except (OSError, ValueError):
            raise HarnessError(f"A worker could not be started: {_last_line(self._log)}") from None

    def restart(self) -> None:
        self.close()
        self._start()

    def close(self) -> None:
        self._control.close()
        try:
            self._process.wait(2 if self._has_answered else 0)
        except subprocess.TimeoutExpired:  # Still importing, so it has no workers to end.
            self._process.kill()
            self._process.wait()
        self._log.close()


class Worker:
    """One release in a process of its own, which is started on demand and again after it dies."""

    facts: messages.Ready
    """What the worker said about itself once it had imported the release."""

    def __init__(self, pool: "Pool", release: Release, options: messages.WorkerOptions) -> None:
        self.pool = pool
        self.release = release
        self._options = options
        self._pid = 0
        self._importing = False
        self._owes_reply = False
        self._on_cards: dict[str, Worker] = {}

    def on_card(self, architecture: str) -> "Worker":
        """The same release in another process, since a package asks for the card as it is imported."""
        if architecture not in self._on_cards:
            options = msgspec.structs.replace(self._options, architecture=architecture)
            self._on_cards[architecture] = Worker(self.pool, self.release, options)
        return self._on_cards[architecture]

    def start(self) -> None:
        """Begin importing the release. `ready` waits for that, so that several workers can overlap."""
        if self._pid:
            return
        self._channel, theirs = socket.socketpair()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - closed by stop()
        with theirs, self.pool.lock:
            self._launcher = self.pool.launcher(self.release)
            self._pid = self._launcher.ask("fork", [theirs.fileno(), self._log.fileno()])
        release = self.release
        setup = messages.Setup(
            release.package,
            self.pool.device,
            self._options.architecture or self.pool.architecture,
            release.wants_cuda,
            str(release.root),
            release.module,
            on_path=not release.in_place,
            focus=release.focus,
            options=self._options,
            watchlist=self.pool.watchlist_of(release),
            recording=self.pool.recording,
            dependencies=tuple(map(str, release.dependencies)),
            extensions=settings_for(
                release, self.pool.device == "cpu", offline=True, notes=str(self.pool.build_notes)
            ),
        )
        self._importing = True
        wire.send(self._channel, setup)

    def ready(self) -> None:
        self.start()
        if not self._importing:
            return
        self._importing = False
        try:
            self.facts = self.receive(messages.Ready, IMPORT_SECONDS)
        except WorkerFailed as failed:
            if self.pool.device == "cpu":  # Even a worker that needs no GPU installs the emulator's driver.
                require_working_emulator(self.release.dependencies, has_card=False)
            raise BrokenRelease(f"{self.release.title} does not import: {failed}") from None
        if self.facts.slow_imports:
            self.pool.import_for(self.release, self.facts.slow_imports)

    def send(self, request: messages.Request) -> None:
        # An error can come between a request and its reply, which would then pass for this one's.
        if self._owes_reply:
            self.stop()
        self.ready()
        self._owes_reply = True
        with contextlib.suppress(OSError):  # A dead worker is noticed by `receive`.
            wire.send(self._channel, request)

    def receive(self, kind: type[Reply], seconds: float) -> Reply:
        reply = self.next_message(seconds)
        assert isinstance(reply, kind)
        return reply

    def ask(self, request: messages.Request, kind: type[Reply], seconds: float) -> Reply:
        self.send(request)
        return self.receive(kind, seconds)

    def next_message(self, seconds: float) -> messages.Reply:
        """Raises `WorkerFailed` for the release's failure, and `UsageError` for a suite's mistake."""
        reply = self._read(seconds)
        self._owes_reply = isinstance(
            reply, messages.ForwardRan | messages.TestEvent | messages.TestsCollected
        )
        if isinstance(reply, messages.Mistake):
            raise UsageError(reply.message)
        if isinstance(reply, messages.Obstacle):
            raise HarnessError(reply.message)
        if isinstance(reply, messages.Failed):
            self.stop()
            raise WorkerFailed(reply.failure)
        if isinstance(reply, messages.Ran) and reply.needs_restart:
            self.stop()
        return reply

    def _read(self, seconds: float) -> messages.Reply:
        self._channel.settimeout(seconds)
        try:
            self._await_reply(seconds)
            return wire.receive(self._channel, messages.Reply)
        except TimeoutError:
            self.stop()
            message = f"the process did not answer within {seconds:.0f} s"
            raise WorkerFailed(Failure(State.HUNG, message)) from None
        except (EOFError, OSError, msgspec.DecodeError):
            raise self._post_mortem() from None

    def _post_mortem(self) -> WorkerFailed:
        last_line = _last_line(self._log)
        code = self.stop()
        if code < 0:
            message = f"the process was ended by {signal.Signals(-code).name}"
        else:
            message = f"the process exited with status {code}"
        failure = Failure(State.CRASHED, f"{message}: {last_line}" if last_line else message)
        return OutOfProcessorTime(failure) if code == -signal.SIGPROF else WorkerFailed(failure)

    def _await_reply(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        limit = memory_limit.limit()
        poll = select.poll()
        poll.register(self._channel, select.POLLIN)
        while not poll.poll(_POLL_MILLISECONDS):
            if memory_limit.held(self._pid) > limit:
                self.stop()
                message = f"the process was stopped for holding more than {limit / 1e9:.1f} GB of memory"
                raise WorkerFailed(Failure(State.CRASHED, message))
            if self._is_building():
                deadline = time.monotonic() + seconds
            if time.monotonic() > deadline:
                raise TimeoutError

    def _is_building(self) -> bool:
        """Compiling an extension has a limit of its own, and is no part of the call that needed it."""
        note = self.pool.build_notes / str(self._pid)
        with contextlib.suppress(OSError):
            if time.time() - note.stat().st_mtime < _NOTE_SECONDS:
                self.pool.show(note.read_text("utf-8"))
                return True
        return False

    def hang_up(self) -> None:
        """Wake a thread that is waiting for this worker."""
        for other in list(self._on_cards.values()):
            other.hang_up()
        if self._pid:
            with contextlib.suppress(OSError):
                self._channel.shutdown(socket.SHUT_RDWR)

    def stop(self) -> int:
        for other in self._on_cards.values():
            other.stop()
        if not self._pid:
            return 0
        pid = self._pid
        self._pid = 0
        self._owes_reply = False
        self._channel.close()
        self._log.close()
        return self._launcher.ask(f"end {pid}")


class Pool(contextlib.ExitStack):
    """Owns the launchers: one for each distinct set of dependencies and of modules imported ahead."""

    def __init__(self, suites: Sequence[Path], device: str, architecture: str = cards.DEFAULT) -> None:
        super().__init__()
        self.architecture = architecture
        self.device = device
        self.lock = threading.RLock()
        self.recording = ""
        self.show: Callable[[str], None] = lambda _: None
        """Takes the progress of a worker that is building an extension."""
        # A script may write to the cache and to little else. The first worker that builds makes the folder.
        self.build_notes = cache.cache_root() / "extensions" / f"run-{uuid.uuid4().hex}"
        self.callback(shutil.rmtree, self.build_notes, ignore_errors=True)
        self._watchlists: dict[Path, Watchlist] = {}
        self._suites = suites
        self._launchers: dict[tuple[tuple[Path, ...], tuple[str, ...]], Launcher] = {}
        self._imports: dict[Path, tuple[str, ...]] = {}

    def worker(self, release: Release, options: messages.WorkerOptions | None = None) -> Worker:
        self.launcher(release)  # It imports torch while the caller does something else.
        if self.device == "cpu" and release.wants_cuda:
            require_working_emulator(release.dependencies)
        return Worker(self, release, options or messages.WorkerOptions())

    def watch(self, releases: Sequence[Release], watchlists: Sequence[Watchlist]) -> None:
        """In the workers of these releases that start from now on, and in those of no other."""
        self._watchlists = {each.root: watched for each, watched in zip(releases, watchlists, strict=True)}

    def watchlist_of(self, release: Release) -> Watchlist:
        return self._watchlists.get(release.root, Watchlist())

    def share_recording(self, recording: Recording | None) -> None:
        """With the workers that start from now on."""
        if self.recording:
            os.unlink(self.recording)
        self.recording = ""
        if recording:
            path = Path(self.enter_context(tempfile.TemporaryDirectory()), "calls")
            path.write_bytes(file.to_bytes(recording))
            self.recording = str(path)

    def launcher(self, release: Release) -> Launcher:
        with self.lock:
            return self._launcher(release.dependencies, self._imports.get(release.root, ()))

    def warm_up(self) -> None:
        """Import torch for releases that need no other dependency, while they are being installed."""
        with self.lock:
            if not self._launchers:
                self._launcher((), ())

    def _launcher(self, dependencies: tuple[Path, ...], imports: tuple[str, ...]) -> Launcher:
        key = (dependencies, imports)
        if key not in self._launchers:
            self._launchers[key] = Launcher(dependencies, self._suites, self.device)
            self.callback(self._launchers[key].close)
        return self._launchers[key]

    def import_for(self, release: Release, modules: tuple[str, ...]) -> None:
        """Spare later workers these slow imports. Only this release's: another might fail without them."""
        with self.lock:
            self._imports[release.root] = modules
            bare = (release.dependencies, ())
            key = (release.dependencies, modules)
            if key not in self._launchers and bare in self._launchers:
                self._launchers[key] = self._launchers.pop(bare)
            for module in modules:
                self.launcher(release).ask(f"import {module}")

    def treat_as(self, copy: Release, original: Release) -> None:
        self._imports[copy.root] = self._imports.get(original.root, ())
