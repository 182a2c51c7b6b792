"""What recording adds to a program's time and memory, on calls so small that its share is at its largest.

    python -m benchmarks.recording_cost

Exits with 1 if a recorded program takes over twice its own time, or memory grows with the number of calls.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

PACKAGE = """
import torch

def scale(x, factor):
    return x * factor + 1

class Norm(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(width))

    def forward(self, x):
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-5) * self.weight
"""
PROGRAM = """
import resource, sys, time, torch, toy
torch.set_num_threads(1)
norm = toy.Norm(64)
batches = [torch.randn(rows, 64) for rows in range(8, 40)]
started = time.process_time()
for step in range(int(sys.argv[1]) // 2):
    toy.scale(norm(batches[step % len(batches)]), 0.5 + step)
print(time.process_time() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
"""
CALLS = (40_000, 400_000)


def measure(folder: Path, *arguments: str) -> tuple[float, float]:
    """The loop's seconds, and the process's peak megabytes."""
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    done = subprocess.run(
        [sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True, check=True
    )
    seconds, megabytes = map(float, done.stdout.split())
    return seconds, megabytes


def main() -> int:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "toy.py").write_text(PACKAGE)
        (folder / "program.py").write_text(PROGRAM)
        own, _ = measure(folder, "program.py", str(CALLS[-1]))
        record = ["-m", "harness", "record", "--package", "toy", "--out", "calls", "program.py"]
        (_, few), (recorded, many) = (measure(folder, *record, str(calls)) for calls in CALLS)
    print(f"{CALLS[-1]} calls: {own:.1f} s alone, {recorded:.1f} s recorded, {recorded / own:.2f} times")
    print(f"peak memory: {few:.0f} MB after {CALLS[0]} calls, {many:.0f} MB after {CALLS[-1]}")
    return int(recorded > 2 * own or many > 1.02 * few)


if __name__ == "__main__":
    sys.exit(main())
