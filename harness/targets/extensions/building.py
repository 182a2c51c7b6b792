"""Builds an extension from its recipe, within a limit of time, and says how far it has come."""

import contextlib
import hashlib
import os
import re
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from dataclasses import dataclass
from pathlib import Path

from filelock import Timeout

from harness.device.faults import DeviceUnavailable
from harness.targets import cache
from harness.targets.extensions import linking
from harness.targets.extensions.commands import Machine
from harness.targets.extensions.recipe import Recipe
from harness.targets.extensions.units import Source, Unit

WAY_OUT = "Raise --build-limit"

_LIBRARY = "extension.so"
_BYTES_FOR_A_COMPILER = 3 * 2**30
_POLL_SECONDS = 0.05


class NotBuilt(Exception):
    """Its text is the reason, and the way out if there is one."""


@dataclass(frozen=True)
class Built:
    library: Path
    units: list[Unit]


def build(recipe: Recipe, folder: Path, machine: Machine, limit: float, show: Callable[[str], None]) -> Built:
    """`show` is called at least once a second while compilers run."""
    runner = _Runner()
    try:
        own = [Source(folder, name, machine.compile(recipe, name), machine) for name in recipe.sources]
        units = _compile(
            [*own, *linking.support(machine)],
            runner,
            limit,
            lambda text: show(f"building {recipe.name}: {text}"),
        )
        objects = [each.object for each in units]
        linked = [
            hashlib.sha256((folder / each).read_bytes()).digest()
            for each in recipe.link_flags
            if os.path.isfile(folder / each)
        ]
        place = cache.location(
            "extensions", recipe.name, objects, recipe.link_flags, linked, Path(linking.__file__).read_bytes()
        )

        def fill(draft: Path) -> None:
            linking.link(
                recipe,
                folder,
                objects[: len(own)],
                objects[len(own) :],
                machine,
                draft / _LIBRARY,
                runner.run,
            )

        return Built(cache.entry(place, fill) / _LIBRARY, units[: len(own)])
    except (OSError, ValueError, DeviceUnavailable) as error:
        raise NotBuilt(str(error)) from None


def is_compiled(recipe: Recipe, folder: Path, machine: Machine) -> bool:
    return all(
        Source(folder, name, machine.compile(recipe, name), machine).cached() for name in recipe.sources
    )


def jobs() -> int:
    """How many compilers the machine has room for. A worker may itself be held to one core."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return max(min(len(os.sched_getaffinity(os.getppid())), memory // _BYTES_FOR_A_COMPILER), 1)


def _compile(
    sources: list[Source], runner: "_Runner", limit: float, show: Callable[[str], None]
) -> list[Unit]:
    units = [source.cached() for source in sources]
    missing = [index for index, unit in enumerate(units) if unit is None]
    started = time.monotonic()
    at_once = jobs()
    with futures.ThreadPoolExecutor(at_once) as pool:
        tasks = {pool.submit(sources[index].compiled, runner.run): index for index in missing}
        pending = set(tasks)
        try:
            while pending:
                done = len(tasks) - len(pending)
                show(f"{done} of {len(tasks)} files compiled")
                taken = time.monotonic() - started
                # After two rounds the pace is known well enough not to wait for the limit.
                expected = taken * len(tasks) / (done + at_once) if done >= 2 * at_once else 0
                if max(taken, expected) > limit:
                    raise NotBuilt(f"compiling it takes longer than {limit:.0f} s. {WAY_OUT}")
                finished, pending = futures.wait(pending, 0.5, futures.FIRST_COMPLETED)
                for task in finished:
                    units[tasks[task]] = task.result()
        finally:
            runner.is_stopped = bool(pending)
            pool.shutdown(cancel_futures=True)
    return [unit for unit in units if unit]


class _Runner:
    """Runs compilers, no more at once than the machine has room for, among all workers."""

    def __init__(self) -> None:
        self.is_stopped = False

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        while not self.is_stopped:
            for number in range(jobs()):
                lock = cache.lock(cache.cache_root() / "extensions" / f"compiler-{number}", 0)
                with contextlib.suppress(Timeout):
                    lock.acquire()
                if lock.is_locked:
                    try:
                        yield
                        return
                    finally:
                        lock.release()
            time.sleep(_POLL_SECONDS)
        raise NotBuilt("it was stopped")

    def run(self, command: Sequence[str], folder: Path) -> None:
        with self._turn(), tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            log = Path(scratch, "log")
            environment = {**os.environ, "TMPDIR": scratch, "LC_ALL": "C"}
            with (
                log.open("wb") as output,
                subprocess.Popen(
                    command,
                    cwd=folder,
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                ) as process,
            ):
                while process.poll() is None:
                    if self.is_stopped:
                        _kill(process.pid)
                    time.sleep(_POLL_SECONDS)
            if process.returncode:
                raise NotBuilt(_first_error(log.read_text(errors="replace"), folder, command[0]))


def _kill(pid: int) -> None:
    """With its descendants. They share the worker's process group, so that they also end when that does."""
    with contextlib.suppress(OSError):
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        os.kill(pid, signal.SIGKILL)
        for child in children:
            _kill(int(child))


def _first_error(output: str, folder: Path, program: str) -> str:
    lines = [line.strip() for line in output.splitlines() if line.strip()]
    said = next(
        (line for line in lines if re.search(r"\b(error|fatal|cannot find)\b", line)), "".join(lines[-1:])
    )
    said = re.sub(
        r"(?<![\w.])/(?:[^\s/:]+/)+", "", said.replace(f"{folder}/", "")
    )  # A report has no paths of this machine.
    return f"it does not compile: {' '.join(said.split())[:300] or f'{Path(program).name} was killed'}"
