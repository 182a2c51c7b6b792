"""The rows that run real releases."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from unittest import mock

from benchmarks.harness_speed.row import Row
from benchmarks.harness_speed.running import Cost, harness, python
from benchmarks.mutants import edits
from benchmarks.mutants.planting import copy_of
from harness.model.states import Status
from harness.suite.loading import load_suites
from harness.targets.index import Index
from harness.targets.install import install_target
from harness.targets.spec import parse_target

PAIR = ("1.10.1", "1.10.2")
LIGER = ("liger-kernel==0.8.6", "liger-kernel==0.8.7")
OPTIMIZERS = ("pytorch-optimizer==3.9.0", "pytorch-optimizer==3.10.0")
BISECTION = ("1.9.3", "2.1.5", "--op", "repeat", "--finding", "*.backward.gradient-transposed")
EDITED = "blksprs/ops/distribution.py"


def _seconds(work: str, cost: Cost) -> Row:
    return Row(f"{work}, seconds", cost.seconds, details=cost.stages)


def main_job(folder: Path, sources: Sequence[str]) -> Iterator[Row]:
    for when in ("the first time", "again"):
        yield _seconds(f"compare {' '.join(PAIR)}, {when}", harness("compare", *PAIR, *sources))


def one_line(folder: Path, sources: Sequence[str]) -> Iterator[Row]:
    *_, whole = (harness("compare", *PAIR, "--full", *sources) for _ in range(2))
    release = install_target(parse_target(f"blksprs=={PAIR[1]}"), load_suites(), Index(offline=True))
    kernel = next(function for function in edits.functions(release.root, EDITED) if function.is_kernel)
    one, other, *_ = kernel.edits(edits.SAME_BITS)
    base = copy_of(release, folder / "base")
    harness("compare", base, copy_of(release, folder / "one", [one]))  # So that a run has seen the base.
    edited = harness("compare", base, copy_of(release, folder / "other", [other]))
    yield Row(
        "a one-line change to one kernel, over a full run",
        edited.seconds / whole.seconds,
        0.25,
        details=edited.stages,
    )


def liger(folder: Path, sources: Sequence[str]) -> Iterator[Row]:
    yield _seconds(f"compare {' '.join(LIGER)}", harness("compare", *LIGER, *sources))


def optimizers(folder: Path, sources: Sequence[str]) -> Iterator[Row]:
    harness("compare", *OPTIMIZERS, "--only", "source", *sources)  # It installs them.
    yield _seconds(f"compare {' '.join(OPTIMIZERS)}", harness("compare", *OPTIMIZERS, *sources))


def bisection(folder: Path, sources: Sequence[str]) -> Iterator[Row]:
    command = ["-m", "harness", "bisect", *BISECTION, *sources]
    python(*command)  # It installs the releases.
    yield _seconds("the bisection", python(*command))


def gpu(folder: Path, sources: Sequence[str]) -> Iterator[Row]:
    with mock.patch.dict(os.environ, TRITON_CACHE_DIR=str(folder / "compiled")):
        cold = harness("compare", *PAIR, *sources)
        yield Row(
            "the default comparison, with an empty compile cache, seconds",
            cold.seconds,
            120,
            details=cold.stages,
        )
        warm = harness("compare", *PAIR, *sources)
    assert warm.report
    yield Row(f"the same again, on {warm.report.run.device_name}", warm.seconds, 60, details=warm.stages)
    judged = [f for f in warm.report.findings if f.measurement and f.measurement.threshold is not None]
    unclear = sum(finding.status is Status.INCONCLUSIVE for finding in judged)
    alike = sum(bool(finding.measurement and finding.measurement.same_launches) for finding in judged)
    details = f"{unclear} of {len(judged)}; {alike} were settled by their launches"
    yield Row(
        "the share of its judged figures that is inconclusive", unclear / len(judged), 0.1, details=details
    )
