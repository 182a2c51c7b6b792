"""How long the commands take on this machine, each against its target.

    python -m benchmarks.harness_speed

It runs the real command line on blksprs, in a cache of its own that the first comparison fills.
Exits with 1 if a target is missed.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks.mutants import edits
from benchmarks.mutants.planting import copy_of
from harness.suite.loading import load_suites
from harness.targets.index import Index
from harness.targets.install import install_target
from harness.targets.spec import parse_target

PAIR = ("1.10.1", "1.10.2")
BUDGET = 60
EDITED = "blksprs/ops/distribution.py"


@dataclass(frozen=True)
class Cost:
    seconds: float
    on_causes: float
    memory: int
    """The most that any one process held."""


def python(*arguments: object) -> Cost:
    command, started, causes = [sys.executable, *map(str, arguments)], time.monotonic(), None
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    for line in process.stderr or ():
        causes = causes or (time.monotonic() if line.startswith("causes") else None)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{' '.join(command)} failed.")
    ended = time.monotonic()
    return Cost(ended - started, ended - (causes or ended), usage.ru_maxrss)


def compare(*arguments: object) -> Cost:
    with tempfile.TemporaryDirectory() as out:
        return python("-m", "harness", "compare", *arguments, "--out", out)


def one_line(folder: Path) -> Cost:
    """A harmless edit of a kernel that three ops run, against a base that an earlier run has seen."""
    release = install_target(parse_target(f"blksprs=={PAIR[1]}"), load_suites(), Index())
    kernel = next(function for function in edits.functions(release.root, EDITED) if function.is_kernel)
    first, second, *_ = kernel.edits(edits.SAME_BITS)
    base = copy_of(release, folder / "base")
    compare(base, copy_of(release, folder / "first", [first]))
    return compare(base, copy_of(release, folder / "second", [second]))


def figures(folder: Path) -> Iterator[tuple[str, float, float | None]]:
    def quickest(*arguments: object) -> float:
        return min(python(*arguments).seconds for _ in range(9))

    least = quickest("-c", "import rich")
    yield "--help, over importing rich", quickest("-m", "harness", "--help") / least, 5
    example = Path(__file__).parents[1] / "reports/example"
    yield "report, over the same", quickest("-m", "harness", "report", example) / least, 5
    yield f"compare {' '.join(PAIR)}, empty cache, seconds", compare(*PAIR).seconds, None
    yield "the same again, seconds", compare(*PAIR).seconds, None
    whole = compare(*PAIR, "--full")
    yield "the same with --full, seconds", whole.seconds, None
    yield "its causes, over the rest", whole.on_causes / (whole.seconds - whole.on_causes), 0.25
    yield "a one-line change, over that run", one_line(folder).seconds / whole.seconds, 0.25
    yield f"--budget {BUDGET}, over {BUDGET} s", compare(*PAIR, "--budget", BUDGET).seconds / BUDGET, 1.1
    some = (*PAIR, "--full", "--only", "numerics", "--op", "repeat", "--op", "to_*")
    few, many = compare(*some, "--cases", 2), compare(*some, "--cases", 20)
    yield "ten times the cases: time", many.seconds / few.seconds, 11
    yield "ten times the cases: memory", many.memory / few.memory, 1.5


def main() -> int:
    missed = False
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Or every start would compile the harness, and not rich.
    with tempfile.TemporaryDirectory() as folder:
        os.environ["HARNESS_CACHE"] = str(Path(folder, "cache"))
        for name, figure, most in figures(Path(folder)):
            print(f"{name:45}{figure:8.2f}" + (f"   at most {most}" if most else ""), flush=True)
            missed |= figure > (most or figure)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
