"""Times the CPU device, with every check on, beside Triton's interpreter and ttsem.

    python -m benchmarks.device_speed

It needs the repository's history and a package index. Exits with 1 if a goal is missed.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.harness_speed.running import ROOT
from harness.suite.loading import load_suites
from harness.targets.index import Index
from harness.targets.install import install_target
from harness.targets.spec import parse_target

LAYERS = {"cross_entropy": "liger-kernel==0.8.0", "gated_delta_rule": "fla-core==0.4.1"}
GOALS = {"Triton's interpreter": 10, "ttsem": 5}
_WITH_THE_INTERPRETER = "e0cb665"
"""This commit can run the same cases on Triton's interpreter, which takes shims that are now gone."""
_WAIT = 300


def figures(pattern: str, arguments: list[str | Path], path: list[Path]) -> list[float] | str:
    """The numbers that a Python process prints, or why there are none."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, path))}
    try:
        done = subprocess.run(
            [sys.executable, *arguments],
            cwd=path[0],
            env=environment,
            capture_output=True,
            text=True,
            timeout=_WAIT,
        )
    except subprocess.TimeoutExpired:
        return f"not done in {_WAIT} s"
    found = re.search(pattern, done.stdout)
    if found is None:
        return "fails: " + (done.stdout + done.stderr).strip().splitlines()[-1][:200]
    return [float(number) for number in found.groups()]


def row(work: str, own: float, peer: str, theirs: float | str) -> bool:
    """Times are in seconds. Returns whether the goal is met."""
    if isinstance(theirs, str):
        print(f"| {work} | {own:.3g} s | {peer} | {theirs} | | {GOALS[peer]:.3g} |", flush=True)
        return False
    ratio = f"{theirs / own:.3g} | {GOALS[peer]:.3g}"
    print(f"| {work} | {own:.3g} s | {peer} | {theirs:.3g} s | {ratio} |", flush=True)
    return theirs / own >= GOALS[peer]


def seconds_for_a_case() -> float:
    found = figures(r"measured (\S+)", ["-m", "benchmarks.device_speed.cases"], [ROOT])
    if isinstance(found, str):
        raise SystemExit(found)
    return 1 / found[0]


def time_cases(folder: Path) -> bool:
    archive = folder / "interpreter.tar"
    subprocess.run(["git", "archive", "--output", archive, _WITH_THE_INTERPRETER], cwd=ROOT, check=True)
    shutil.unpack_archive(archive, folder / "interpreter")
    own = min(seconds_for_a_case() for _ in range(3))
    stock = figures(r"Triton's: (\S+)", ["-m", "benchmarks.interpreter_speed"], [folder / "interpreter"])
    theirs = stock if isinstance(stock, str) else 1 / stock[0]
    return row("a case of blksprs", own, "Triton's interpreter", theirs)


def time_layer(layer: str, ttsem: Path) -> bool:
    release = install_target(parse_target(LAYERS[layer]), load_suites(), Index())
    package = [release.root, *release.dependencies]
    script = Path(__file__).with_name("layers.py")
    pattern = r"measured (\S+) (\S+)"
    own = figures(pattern, ["-m", "harness", "run", script, layer], [ROOT, *package])
    if isinstance(own, str):
        raise SystemExit(own)
    theirs = figures(pattern, ["-m", "ttsem.sanitize", script, "--", layer], [ttsem, *package])
    work = f"{layer} (+{own[1]:.0f} MB)"
    return row(work, own[0], "ttsem", theirs if isinstance(theirs, str) else theirs[0])


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        ttsem = Path(folder, "ttsem")
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--ignore-requires-python"]
        subprocess.run([*pip, "--target", str(ttsem), "ttsem==0.1.0"], check=True)
        print("| work | device | peer | its time | ratio | goal |", "| --- " * 6 + "|", sep="\n")
        met = [time_cases(Path(folder)), *(time_layer(layer, ttsem) for layer in LAYERS)]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
