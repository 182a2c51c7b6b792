"""Compares the emulator with this machine's GPU on CUDA kernels: one for each instruction, and three extensions.

    python -m benchmarks.cuda_agreement [--find-links DIR --offline] [--record tests/fixtures/gpu-instructions.npz]

It needs an H100 or an H200. A kernel of an extension agrees if every call that launches it does. Exits with 1
if any kernel differs.
"""

import argparse
import concurrent.futures
import multiprocessing
import sys
from pathlib import Path

import numpy as np
import torch

from benchmarks.cuda_agreement.instructions import KERNELS, Words
from benchmarks.cuda_agreement.sides import Outcome, installed, run_extension, run_instructions
from benchmarks.cuda_agreement.workloads import EXTENSIONS
from harness.targets.index import Index

_ROUNDINGS = {"torch.float64": 64, "torch.float32": 64, "torch.float16": 1, "torch.bfloat16": 1}
"""Of a tensor's largest element. Wide sums differ by the order of their atomics."""
_EXACT, _NEAR, _APART = range(3)


def agreement_of(emulated: Outcome, real: Outcome) -> int:
    worst = _EXACT
    for (dtype, found), (_, expected) in zip(emulated.results, real.results, strict=True):
        kind = getattr(torch, dtype.removeprefix("torch."))
        rounding = _ROUNDINGS[dtype] * torch.finfo(kind).eps if kind.is_floating_point else 0
        error = np.abs(np.subtract(found, expected)).max(initial=0)
        worst = max(
            worst, _EXACT if not error else _NEAR if error <= rounding * np.abs(expected).max() else _APART
        )
    return worst


def instruction_row(emulated: list[Words], real: list[Words], problems: list[str]) -> list[int]:
    levels = []
    for kernel, found, expected in zip(KERNELS, emulated, real, strict=True):
        difference = kernel.difference(found, expected)
        problems += [f"{kernel.name}: {difference}"] if difference else []
        levels.append(_APART if difference else _EXACT if np.array_equal(found, expected) else _NEAR)
    return levels


def extension_row(
    name: str, emulated: dict[str, Outcome], real: dict[str, Outcome], problems: list[str]
) -> list[int]:
    levels: dict[str, int] = {}
    for label, outcome in emulated.items():
        level = agreement_of(outcome, real[label])
        problems += [f"{name} {label} differs"] if level == _APART else []
        levels |= {kernel: max(level, levels.get(kernel, _EXACT)) for kernel in outcome.kernels}
    faults = {fault.partition(":")[0]: fault for each in emulated.values() for fault in each.faults}
    print(
        *(f"The emulator reports that in {name}, {fault}" for fault in faults.values()),
        sep="\n",
        file=sys.stderr,
    )
    return list(levels.values())


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--target", action="append", choices=["instructions", *EXTENSIONS])
    parser.add_argument("--find-links", type=Path, action="append", default=[])
    parser.add_argument("--offline", action="store_true")
    parser.add_argument(
        "--record", type=Path, help="save the GPU's result for each instruction, for the tests"
    )
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")
    index = Index(options.find_links, options.offline)
    problems: list[str] = []
    rows = {}
    with concurrent.futures.ProcessPoolExecutor(
        8, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        instructions = [pool.submit(run_instructions, is_emulated) for is_emulated in (True, False)]
        roots = {
            name: pool.submit(installed, name, index)
            for name in EXTENSIONS
            if name in (options.target or EXTENSIONS)
        }
        runs = {
            name: [pool.submit(run_extension, name, root.result(), side) for side in (True, False)]
            for name, root in roots.items()
        }
        emulated, real = (each.result() for each in instructions)
        if options.record:
            np.savez_compressed(
                options.record, names=[each.name for each in KERNELS], results=np.concatenate(real)
            )
        rows["instructions"] = instruction_row(emulated, real, problems)
        for name, (first, second) in runs.items():
            if failure := first.exception() or second.exception():
                problems.append(f"{name}: {failure!r}")
            else:
                rows[name] = extension_row(name, first.result(), second.result(), problems)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    print("| source | kernels | bit for bit | within rounding | differ |", "| --- " * 5 + "|", sep="\n")
    for name, levels in rows.items():
        print(
            f"| {name} | {len(levels)} |",
            " | ".join(str(levels.count(each)) for each in (_EXACT, _NEAR, _APART)),
            "|",
        )
    print(*problems, sep="\n")
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main())
