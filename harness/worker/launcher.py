"""Imports torch once, then forks a worker on each request. Run as a script.

It never imports a release or starts CUDA, so every worker begins clean, and a restart after a crash
or a fresh process for a round of timing costs milliseconds.
"""

import contextlib
import importlib
import importlib.util
import json
import os
import signal
import socket
import sys
import traceback
from pathlib import Path
from typing import Any


def _import_harness() -> None:
    """By location: the folder above it may hold packages that a release must not see first."""
    folder = Path(__file__).resolve().parents[1]
    spec = importlib.util.spec_from_file_location("harness", folder / "__init__.py")
    assert spec and spec.loader
    sys.modules["harness"] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


def _become_worker(suites: Any, channel: int, log: int) -> None:
    from harness.worker.serve import serve

    try:
        os.setpgid(0, 0)
        os.dup2(log, 1)
        os.dup2(log, 2)
        serve(socket.socket(fileno=channel), suites)
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stderr.flush()
        os._exit(1)


def _end(pid: int) -> int:
    """Kill a worker and whatever it started. Returns its exit code, negative for a signal."""
    for kill in (os.killpg, os.kill):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def main() -> None:
    control = socket.socket(fileno=int(sys.argv[1]))
    dependencies, suites = json.loads(sys.argv[2])
    sys.path[:0] = dependencies
    _import_harness()
    serve = importlib.import_module("harness.worker.serve")
    loaded = serve.preload([Path(suite) for suite in suites])
    workers: set[int] = set()
    try:
        while True:
            request, descriptors, _, _ = socket.recv_fds(control, 4096, 2)
            match request.decode().split():
                case ["fork"]:
                    answer = os.fork()
                    if answer == 0:
                        control.close()
                        _become_worker(loaded, *descriptors)
                    workers.add(answer)
                    for descriptor in descriptors:
                        os.close(descriptor)
                case ["end", pid]:
                    workers.remove(int(pid))
                    answer = _end(int(pid))
                case ["import", module]:
                    importlib.import_module(module)
                    answer = 0
                case _:
                    return  # The main process has gone, however it ended.
            control.sendall(str(answer).encode())
    finally:
        for worker in workers:
            _end(worker)
        os._exit(0)  # Unloading torch takes half a second and saves nothing.


if __name__ == "__main__":
    main()
