"""Compares the emulator with an H100 or H200 on CUDA kernels: one for each instruction, and three extensions.

    python -m benchmarks.cuda_agreement [--find-links DIR --offline] [--record DIR | --against DIR]

`--record` only saves the GPU's results, and `--against` takes them in place of a GPU. The tests keep
`instructions.npz` as tests/fixtures/gpu-instructions.npz. A kernel of an extension agrees if every call that
launches it does. Exits with 1 if any kernel differs.
"""

import argparse
import multiprocessing
import sys
import tempfile
from concurrent.futures import Executor, ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.cuda_agreement.instructions import KERNELS
from benchmarks.cuda_agreement.sides import INSTRUCTIONS, Results, Watch, run
from benchmarks.cuda_agreement.workloads import EXTENSIONS
from harness.targets.index import Index

TARGETS = (INSTRUCTIONS, *EXTENSIONS)
_ROUNDINGS = {"float64": 64, "float32": 64, "float16": 1, "bfloat16": 1}
"""Of a tensor's largest element. Wide sums differ by the order of their atomics."""
_EXACT, _NEAR, _APART = range(3)


def of_instructions(emulated: Results, real: Results) -> list[int]:
    ends = np.cumsum([len(each.results) for each in KERNELS])[:-1]
    levels = []
    for kernel, found, expected in zip(
        KERNELS, *(np.split(each["results"], ends) for each in (emulated, real)), strict=True
    ):
        difference = kernel.difference(found, expected)
        if difference:
            print(f"{kernel.name}: {difference}", file=sys.stderr)
        levels.append(_APART if difference else _EXACT if np.array_equal(found, expected) else _NEAR)
    return levels


def of_extension(emulated: Results, real: Results, watch: Watch) -> list[int]:
    by_call: dict[str, int] = {}
    for key, found in emulated.items():
        call, place, dtype = key.split("\t")
        rounding = _ROUNDINGS[dtype] * torch.finfo(getattr(torch, dtype)).eps if dtype in _ROUNDINGS else 0
        error = np.abs(found - real[key]).max()
        level = _EXACT if not error else _NEAR if error <= rounding * np.abs(real[key]).max() else _APART
        if level == _APART:
            print(
                f"Result {place} of {call} is off by {error:.3g} of {np.abs(real[key]).max():.3g}",
                file=sys.stderr,
            )
        by_call[call] = max(level, by_call.get(call, _EXACT))
    for fault in watch.faults.values():
        print(f"The emulator reports: {fault}", file=sys.stderr)
    return [max(map(by_call.__getitem__, calls)) for calls in watch.kernels.values()]


def record(pool: Executor, index: Index, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    runs = {pool.submit(run, target, index, False): target for target in TARGETS}
    for each in as_completed(runs):
        if failure := each.exception():
            print(f"{runs[each]} failed on the GPU: {failure!r}", file=sys.stderr)
        else:
            arrays: dict[str, Any] = each.result()[0]
            np.savez_compressed(_file(folder, runs[each]), **arrays)


def _file(folder: Path, target: str) -> Path:
    return folder / f"{target.partition('==')[0]}.npz"


def compare(pool: Executor, index: Index, folder: Path) -> bool:
    runs = {target: pool.submit(run, target, index, True) for target in TARGETS}
    print("| source | kernels | bit for bit | within rounding | differ |", "| --- " * 5 + "|", sep="\n")
    agree = True
    for target, each in runs.items():
        emulated, watch = each.result()
        real = dict(np.load(_file(folder, target)))
        levels = (
            of_instructions(emulated, real) if target == INSTRUCTIONS else of_extension(emulated, real, watch)
        )
        counts = " | ".join(str(levels.count(level)) for level in (_EXACT, _NEAR, _APART))
        print(f"| {target} | {len(levels)} | {counts} |", flush=True)
        agree &= _APART not in levels
    return agree


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--find-links", type=Path, action="append", default=[])
    parser.add_argument("--offline", action="store_true")
    halves = parser.add_mutually_exclusive_group()
    halves.add_argument("--record", type=Path, metavar="DIR")
    halves.add_argument("--against", type=Path, metavar="DIR")
    options = parser.parse_args()
    if not (options.against or torch.cuda.is_available()):
        parser.error("this needs a GPU, or --against")
    index = Index(options.find_links, options.offline)
    spawn = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as scratch,
        ProcessPoolExecutor(len(TARGETS), spawn, max_tasks_per_child=1) as pool,
    ):
        folder = options.record or options.against or Path(scratch)
        if not options.against:
            record(pool, index, folder)
        if options.record:
            return int(not all(_file(folder, target).is_file() for target in TARGETS))
        return int(not compare(pool, index, folder))


if __name__ == "__main__":
    sys.exit(main())
