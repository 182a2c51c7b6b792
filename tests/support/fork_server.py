"""Starts the launchers of in-process runs by forking, since importing torch for each is half of the tests' time.

Runs in a subprocess, and those with other dependencies or another PYTHONPATH, start a launcher as users do.
"""

import contextlib
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import threading

PRELOADED = [
    "torch",
    "torch.fx.experimental.symbolic_shapes",
    "hypothesis",
    "ml_dtypes",
    "triton",
    "triton.experimental.gluon.nvidia.hopper",
]


class ForkServer:
    """Stands in for the `subprocess` module in harness.worker.process."""

    DEVNULL = subprocess.DEVNULL
    TimeoutExpired = subprocess.TimeoutExpired

    def __init__(self):
        self.path = os.environ["PYTHONPATH"]
        self.lock = threading.Lock()
        self.channel = None

    def Popen(self, command, *, env, pass_fds, stdout, **others):
        dependencies, _ = json.loads(command[-1])
        if dependencies or env["PYTHONPATH"] != self.path or env.get("CUDA_VISIBLE_DEVICES") != "":
            return subprocess.Popen(command, env=env, pass_fds=pass_fds, stdout=stdout, **others)
        with self.lock:
            if self.channel is None:
                self.channel, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
                with theirs:
                    self.server = subprocess.Popen([sys.executable, "-P", __file__], stdin=theirs, env=env, start_new_session=True)  # fmt: skip
            request = json.dumps([str(command[2]), command[-1], env, os.getcwd()])
            socket.send_fds(self.channel, [request.encode()], [*pass_fds, stdout.fileno()])
            return Forked(int(self.channel.recv(64)))


class Forked:
    def __init__(self, pid):
        self.handle = os.pidfd_open(pid)

    def wait(self, timeout=None):
        if not select.select([self.handle], [], [], timeout)[0]:
            raise subprocess.TimeoutExpired("launcher", timeout)
        os.close(self.handle)

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            signal.pidfd_send_signal(self.handle, signal.SIGKILL)


def serve():
    for name in PRELOADED:
        with contextlib.suppress(ImportError):
            __import__(name)
    if "triton" in sys.modules:
        sys.modules["triton"].runtime.cache.triton_key()
    channel = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    while True:
        request, descriptors, _, _ = socket.recv_fds(channel, 2**17, 2)
        if not request:
            os._exit(0)
        control, log = descriptors
        pid = os.fork()
        if pid == 0:
            channel.close()
            return become_launcher(*json.loads(request), control, log)
        os.close(control)
        os.close(log)
        channel.send(str(pid).encode())


def become_launcher(script, paths, environment, folder, control, log):
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = [script, str(control), paths]
    runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    serve()
