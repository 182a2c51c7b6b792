"""Searches shares of the ops in processes of their own.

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
from typing import Any

import msgspec
import torch

from harness.changes.coverage import Coverage
from harness.common.errors import HarnessError, UsageError
from harness.comparison.searching import Searched, Share, search_share
from harness.recording import file
from harness.recording.ops import with_recording
from harness.search.run import OpResult, Steps, Tally
from harness.suite.loading import load_suites
from harness.targets.release import Release
from harness.worker import wire
from harness.worker.messages import Options
from harness.worker.process import Pool

_LAST_WORDS_SECONDS = 4.0
"""How long an interrupted run waits for what its processes have found."""
# A new interpreter, since autograd and CUDA do not survive a fork.
_PROGRAM = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve(int(sys.argv[1]))"


@dataclass(frozen=True)
class Job:
    share: Share
    releases: list[Release]
    suites: list[Path]
    device: str
    architecture: str
    recording: str
    """Its file, if there are recorded ops."""
    traces_lines: bool


@dataclass(frozen=True)
class _News:
    tally: Tally | None = None
    searched: Searched | None = None
    error: str = ""
    is_mistake: bool = False


def search_in_processes(jobs: Sequence[Job], watch: Callable[[Tally], None]) -> Searched:
    running: list[socket.socket] = []
    have_begun: set[socket.socket] = set()
    steps: dict[str, Steps] = {}
    results: dict[str, OpResult] = {}
    reused: list[int] = []

    def listen() -> None:
        for channel in select.select(running, [], [], 0.5)[0]:
            running.remove(channel)  # It stays out if its message fails or is interrupted halfway.
            news = _news_from(channel)
            if news.searched:
                results.update((each.op, each) for each in news.searched.ops)
                reused.append(news.searched.reused)
            elif news.tally:
                running.append(channel)
                have_begun.add(channel)
                # A regression that has been printed stays, even if its process says no more.
                results.update((each.op, each) for each in news.tally.regressed)
                steps.update((op, max(now, steps.get(op, now))) for op, now in news.tally.steps.items())
                watch(Tally(steps, news.tally.regressed))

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


def _news_from(channel: socket.socket) -> _News:
    try:
        news: _News = _receive(channel, _News)
    except (EOFError, OSError, ValueError):
        raise HarnessError("A process that searched ops ended early. Try again with --jobs 2.") from None
    if news.error:
        raise UsageError(news.error) if news.is_mistake else HarnessError(news.error)
    return news


def _send(channel: socket.socket, message: Job | _News) -> None:
    """As JSON, which takes any integer and any text that a case or a path may hold."""
    wire.send(channel, json.dumps(msgspec.to_builtins(message, enc_hook=wire.to_builtin)))


def _receive(channel: socket.socket, kind: type) -> Any:
    return msgspec.convert(json.loads(wire.receive(channel, str)), kind, dec_hook=wire.from_builtin)


def serve(descriptor: int) -> None:
    channel = socket.socket(fileno=descriptor)

    def stop_when_told() -> None:
        with contextlib.suppress(OSError):
            channel.recv(1)  # It returns when the main process hangs up, or has gone.
        os.kill(os.getpid(), signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt, EOFError, BrokenPipeError):
        job = _receive(channel, Job)
        threading.Thread(target=stop_when_told, daemon=True).start()
        try:
            _search(job, channel)
        except HarnessError as error:
            _send(channel, _News(error=str(error), is_mistake=isinstance(error, UsageError)))


def _search(job: Job, channel: socket.socket) -> None:
    torch.set_num_threads(1)
    with Pool(job.suites, job.device, job.architecture) as pool:
        workers = [pool.worker(release, Options(gpu=job.share.gpus[0])) for release in job.releases]
        suites = load_suites(job.suites)
        if job.recording:
            recording = file.load(Path(job.recording), checked=False)
            suites = with_recording(suites, recording, job.share.packages)
            pool.share_recording(recording)
        changed = Coverage(*job.releases) if job.traces_lines else None
        if changed:
            pool.watch(job.releases, changed.watchlists)
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.ready()
        searched = search_share(
            job.share, suites, workers, changed, lambda tally: _send(channel, _News(tally))
        )
        _send(channel, _News(searched=searched))
