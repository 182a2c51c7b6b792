"""Searches shares of the ops in processes of their own.

Drawing cases, the oracles and the judge are Python, so one process can keep only two or three workers busy.
These processes never import a release, which is why they may exchange pickles.
"""

import contextlib
import multiprocessing
import os
import pickle
import signal
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait

import torch

from harness.checks.numerics.run import Tally
from harness.comparison.plan import make_plan, with_recorded_ops
from harness.comparison.searching import Searched, Share, search_share
from harness.errors import HarnessError
from harness.recording.model import Recording
from harness.request import Request
from harness.targets.release import Release
from harness.worker.messages import Options
from harness.worker.process import Pool

_LAST_WORDS_SECONDS = 4.0
"""How long an interrupted run waits for what its processes have found."""


@dataclass(frozen=True)
class Job:
    """A plan holds the suites' functions, so each process makes its own from the request."""

    request: Request
    releases: Sequence[Release]
    recording: Recording | None
    share: Share


def search_in_processes(jobs: Sequence[Job], watch: Callable[[Tally], None]) -> Searched:
    spawn = multiprocessing.get_context("spawn")  # Autograd and CUDA do not survive a fork.
    running: list[Connection] = []
    tallies: dict[Connection, Tally] = {}
    done: list[Searched] = []

    def listen(deadline: float | None) -> None:
        while running and (deadline is None or time.monotonic() < deadline):
            ready = wait(running, 0.5)
            for connection in [each for each in running if each in ready]:
                message = _receive(connection)
                if isinstance(message, Searched):
                    done.append(message)
                    running.remove(connection)
                else:
                    tallies[connection] = message
            watch(Tally.of_all(list(tallies.values())))

    interrupted = False
    with contextlib.ExitStack() as stack:
        try:
            for _ in jobs:
                ours, theirs = spawn.Pipe()
                process = spawn.Process(target=_serve, args=(theirs,), daemon=True)
                process.start()
                theirs.close()
                stack.callback(process.join)
                stack.callback(process.kill)
                running.append(stack.enter_context(ours))
            # Only now, since each must first import torch, and a large job does not fit in the pipe.
            for connection, job in zip(running, jobs, strict=True):
                connection.send_bytes(pickle.dumps(job))
            listen(None)
        except KeyboardInterrupt:
            interrupted = True
            running[:] = [each for each in running if each in tallies]
            for connection in running:
                with contextlib.suppress(OSError):
                    connection.send_bytes(b"stop")
            with contextlib.suppress(HarnessError):
                listen(time.monotonic() + _LAST_WORDS_SECONDS)
    ops = tuple(op for searched in done for op in searched.ops)
    return Searched(ops, sum(searched.reused for searched in done), interrupted)


def _receive(connection: Connection) -> Tally | Searched:
    try:
        message = pickle.loads(connection.recv_bytes())
    except (EOFError, OSError, pickle.UnpicklingError):
        raise HarnessError("A process that searched ops ended early. Try again with --jobs 2.") from None
    if isinstance(message, HarnessError):
        raise message
    return message


def _serve(connection: Connection) -> None:
    def send(message: Tally | Searched | HarnessError) -> None:
        connection.send_bytes(pickle.dumps(message))

    def stop_when_told() -> None:
        connection.poll(None)  # It also returns once the main process has gone.
        os.kill(os.getpid(), signal.SIGUSR1)

    # The main process gets a terminal's signals too, and passes them on.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGUSR1, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt, EOFError, BrokenPipeError):
        job = pickle.loads(connection.recv_bytes())
        threading.Thread(target=stop_when_told, daemon=True).start()
        try:
            send(_search(job, send))
        except HarnessError as error:
            send(error)


def _search(job: Job, watch: Callable[[Tally], None]) -> Searched:
    torch.set_num_threads(1)
    plan = make_plan(job.request)
    with Pool(plan.suites.paths, plan.device, plan.request.architecture) as pool:
        if job.recording:
            plan = with_recorded_ops(plan, job.recording)
            pool.share_recording(job.recording)
        if job.share.changed:
            pool.trace_lines(job.releases[-1], list(job.share.changed.trees))
        workers = [pool.worker(release, Options(gpu=job.share.gpus[0])) for release in job.releases]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.ready()
        return search_share(plan, workers, job.share, watch)
