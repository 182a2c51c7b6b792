"""Spreads the search over several processes, which ask this one for ops and send back what they find.

Drawing cases, the oracles and the judge are Python, so one process can keep only two or three workers busy.
"""

import contextlib
import json
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import msgspec
import torch

from harness.changes.coverage import Coverage
from harness.common.errors import HarnessError, UsageError
from harness.comparison.searching import Searched, Searcher, SearchSettings
from harness.recording import file
from harness.recording.ops import with_recording
from harness.search.op_result import OpResult
from harness.search.work_queue import OpProgress, SearchProgress, WorkQueue
from harness.suite.loading import load_suites
from harness.targets.release import Release
from harness.worker import wire
from harness.worker.messages import WorkerOptions
from harness.worker.process import Pool

_LAST_WORDS_SECONDS = 4.0
"""How long an interrupted run waits for what its processes have found."""
# A new interpreter, since autograd and CUDA do not survive a fork.
_PROGRAM = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve(int(sys.argv[1]))"


@dataclass(frozen=True)
class Job:
    settings: SearchSettings
    gpus: list[str]
    releases: list[Release]
    suites: list[Path]
    device: str
    architecture: str
    recording: str
    """Its file, if there are recorded ops."""
    traces_lines: bool


@dataclass(frozen=True)
class _Message:
    """From a searching process. An empty one asks for an op."""

    progress: SearchProgress | None = None
    searched: Searched | None = None
    error: str = ""
    is_mistake: bool = False


def search_in_processes(
    jobs: Sequence[Job], queue: WorkQueue, watch: Callable[[SearchProgress], None]
) -> Searched:
    running: list[socket.socket] = []
    have_begun: set[socket.socket] = set()
    ops: dict[str, OpProgress] = {}
    results: dict[str, OpResult] = {}
    reused: list[int] = []

    def listen() -> None:
        for channel in select.select(running, [], [], 0.5)[0]:
            running.remove(channel)  # It stays out if its message fails or is interrupted halfway.
            message = _message_from(channel)
            if message.searched:
                results.update((each.op, each) for each in message.searched.ops)
                reused.append(message.searched.reused)
                continue
            running.append(channel)
            have_begun.add(channel)
            if message.progress:
                # A regression that has been printed stays, even if its process says no more.
                results.update((each.op, each) for each in message.progress.regressed)
                ops.update(message.progress.ops)
                watch(SearchProgress(ops, message.progress.regressed))
            elif not interrupted:
                with contextlib.suppress(BrokenPipeError):  # Reading from it next says that it has ended.
                    _send(channel, queue.take())

    interrupted = False
    with contextlib.ExitStack() as stack:
        try:
            running += [_start(stack) for _ in jobs]
            for channel, job in zip(running, jobs, strict=True):
                _send(channel, job)
            while running:
                listen()
        except KeyboardInterrupt:
            interrupted = True
            running[:] = [channel for channel in running if channel in have_begun]
            for channel in running:
                with contextlib.suppress(OSError):
                    channel.shutdown(socket.SHUT_WR)
            deadline = time.monotonic() + _LAST_WORDS_SECONDS
            with contextlib.suppress(KeyboardInterrupt):  # A second one ends the wait.
                while running and time.monotonic() < deadline:
                    with contextlib.suppress(HarnessError):  # The other processes may still answer.
                        listen()
    return Searched(tuple(results.values()), sum(reused), interrupted)


def _start(stack: contextlib.ExitStack) -> socket.socket:
    ours, theirs = socket.socketpair()
    with theirs:
        command = [sys.executable, "-P", "-c", _PROGRAM, str(theirs.fileno()), *sys.path]
        process = subprocess.Popen(
            command, pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL, start_new_session=True
        )
    stack.callback(process.wait)
    stack.callback(process.kill)
    return stack.enter_context(ours)


def _message_from(channel: socket.socket) -> _Message:
    try:
        message: _Message = _receive(channel, _Message)
    except (EOFError, OSError, ValueError):
        raise HarnessError("A process that searched ops ended early. Try again with --jobs 2.") from None
    if message.error:
        raise UsageError(message.error) if message.is_mistake else HarnessError(message.error)
    return message


def _send(channel: socket.socket, message: Job | _Message | str | None) -> None:
    """As JSON, which takes any integer and any text that a case or a path may hold."""
    wire.send(channel, json.dumps(msgspec.to_builtins(message, enc_hook=wire.to_builtin)))


def _receive(channel: socket.socket, kind: Any) -> Any:
    return msgspec.convert(json.loads(wire.receive(channel, str)), kind, dec_hook=wire.from_builtin)


class _MainProcess:
    """As a searching process sees it. Any of its threads may use this."""

    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel
        self._sending = threading.Lock()
        self._ops: SimpleQueue[str | None] = SimpleQueue()
        threading.Thread(target=self._listen, daemon=True).start()

    def send(self, message: _Message) -> None:
        with self._sending:
            _send(self._channel, message)

    def take_op(self) -> str | None:
        self.send(_Message())
        return self._ops.get()

    def _listen(self) -> None:
        with contextlib.suppress(OSError, EOFError):  # Until the main process hangs up, or has gone.
            while True:
                self._ops.put(_receive(self._channel, str | None))
        os.kill(os.getpid(), signal.SIGINT)


def serve(descriptor: int) -> None:
    channel = socket.socket(fileno=descriptor)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt, EOFError, BrokenPipeError):
        job = _receive(channel, Job)
        main = _MainProcess(channel)
        try:
            _search(job, main)
        except HarnessError as error:
            main.send(_Message(error=str(error), is_mistake=isinstance(error, UsageError)))


def _search(job: Job, main: _MainProcess) -> None:
    torch.set_num_threads(1)
    with Pool(job.suites, job.device, job.architecture) as pool:
        workers = [pool.worker(release, WorkerOptions(gpu=job.gpus[0])) for release in job.releases]
        suites = load_suites(job.suites)
        if job.recording:
            recording = file.load(Path(job.recording), checked=False)
            suites = with_recording(suites, recording, job.settings.packages)
            pool.share_recording(recording)
        changed = Coverage(*job.releases) if job.traces_lines else None
        if changed:
            pool.watch(job.releases, changed.watchlists)
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.ready()
        searcher = Searcher(job.settings, suites, workers, changed)
        searched = searcher.search(main.take_op, job.gpus, lambda progress: main.send(_Message(progress)))
        main.send(_Message(searched=searched))
