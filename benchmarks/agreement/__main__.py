"""Compares the CPU device with this machine's GPU, kernel by kernel.

    python -m benchmarks.agreement [--find-links DIR --offline] [--record tests/fixtures/gpu-results.npz]

Exits with 1 if a call fails, or a kernel differs that docs/device.md does not list.
"""

import argparse
import concurrent.futures
import multiprocessing
import os
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
import triton

from benchmarks.agreement import twin
from benchmarks.agreement.workloads import Results, run_operations, run_package
from harness.device.triton.operations import BUILDERS
from harness.suite.loading import load_suites
from harness.targets.index import Index
from harness.targets.install import install_target
from harness.targets.spec import parse_target

TARGETS = ("impl", "blksprs==2.5", "liger-kernel==0.8.6", "fla-core==0.4.1")

KNOWN_DIFFERENCES = (
    "fla.ops.utils.cumsum.",
    "liger_kernel.ops.jsd._jsd_kernel",
    "impl.blocksparse.kernels.attention_backward.",
    "blksprs.ops.distribution.scatter_reduce_kernel",
)


def summarise(results: list[Results]) -> bool:
    by_source: dict[str, dict[str, list[twin.Comparison]]] = defaultdict(lambda: defaultdict(list))
    for comparison in (each for result in results for each in result.comparisons):
        by_source[comparison.kernel.partition(".")[0]][comparison.kernel].append(comparison)
    print(
        "| source | kernels | launches | bit for bit | within rounding | differ |",
        "| --- " * 6 + "|",
        sep="\n",
    )
    problems = [failure for result in results for failure in result.failures]
    executed: set[str] = set()
    for source, kernels in by_source.items():
        differ = exact = 0
        for name, launches in kernels.items():
            wrong = [f"{name}: {each.problem}" for each in launches if each.problem]
            problems += wrong[:1]
            differ += bool(wrong)
            exact += not wrong and not any(each.epsilon for each in launches)
            executed.update(*(each.operations for each in launches))
        cells = [
            source,
            len(kernels),
            sum(map(len, kernels.values())),
            exact,
            len(kernels) - exact - differ,
            differ,
        ]
        print("|", " | ".join(map(str, cells)), "|")
    print("Operations that no kernel holds:", ", ".join(sorted(BUILDERS.keys() - executed)) or "none")
    print(*problems, sep="\n")
    return all(problem.startswith(KNOWN_DIFFERENCES) for problem in problems)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--target", action="append", help=f"default: {', '.join(TARGETS)}")
    parser.add_argument("--find-links", type=Path, action="append", default=[])
    parser.add_argument("--offline", action="store_true")
    parser.add_argument("--record", type=Path, help="save the GPU's result for each operation, for the tests")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")
    suites = load_suites()
    index = Index(options.find_links, options.offline)
    releases = [
        install_target(parse_target(target, suites.declared_targets), suites, index)
        for target in options.target or TARGETS
    ]
    parts = max(min(os.cpu_count() or 1, 16) // 3, 1)
    spawn = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(3 * parts, spawn, max_tasks_per_child=1) as processes:
        futures = [
            processes.submit(run_package, each, part, parts)
            for each in releases[::-1]
            for part in range(parts)
        ]
        futures += [processes.submit(run_operations, part, parts) for part in range(parts)]
        results = [future.result() for future in futures]
    if options.record:
        np.savez_compressed(
            options.record, **{name: value for each in results for name, value in each.recorded.items()}
        )
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}")
    return int(not summarise(results))


if __name__ == "__main__":
    sys.exit(main())
