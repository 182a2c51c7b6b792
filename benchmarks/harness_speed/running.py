"""Runs the real command line, and says what it cost."""

import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from harness.model.report import Report
from harness.report import store

ROOT = Path(__file__).parents[2]


@dataclass(frozen=True)
class Cost:
    seconds: float
    memory: int
    """The most that any one process held."""
    out: str
    report: Report | None = None

    @property
    def stages(self) -> str:
        stages = self.report.run.stages if self.report else {}
        return ", ".join(f"{name} {took:.0f}" for name, took in stages.items() if took >= 1)


def write(path: Path, text: str) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def commit(folder: Path) -> None:
    """Makes it a repository, with all of its files on the branch `main`."""
    identity = ["-c", "user.name=benchmark", "-c", "user.email="]
    for step in (["init", "-b", "main"], ["add", "."], [*identity, "commit", "-m", "The base"]):
        subprocess.run(["git", *step], cwd=folder, check=True, capture_output=True)


def python(*arguments: object, cwd: Path | None = None, status: int = 0) -> Cost:
    command = [sys.executable, "-P", *map(str, arguments)]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    }
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # Or every start would compile the harness.
    with tempfile.TemporaryDirectory() as scratch, open(Path(scratch, "said"), "w+") as said:
        started = time.monotonic()
        process = subprocess.Popen(command, cwd=cwd or scratch, env=environment, stdout=said, stderr=said)
        _, ending, usage = os.wait4(process.pid, 0)
        seconds = time.monotonic() - started
        said.seek(0)
        out = said.read()
    if os.waitstatus_to_exitcode(ending) != status:
        raise SystemExit(f"{' '.join(command)} failed:\n{out[-2000:]}")
    return Cost(seconds, usage.ru_maxrss, out)


def harness(*arguments: object, cwd: Path | None = None, status: int = 0) -> Cost:
    """For a command that writes a report."""
    with tempfile.TemporaryDirectory() as out:
        cost = python("-m", "harness", *arguments, "--out", out, cwd=cwd, status=status)
        return Cost(cost.seconds, cost.memory, cost.out, store.load(Path(out, store.FILE)))
