"""The rows that run real releases."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from unittest import mock

from benchmarks.harness_speed.row import Row
from benchmarks.harness_speed.running import LAST_RELEASE, RELEASED, Cost, harness, python, released_in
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


def _beside(work: str, own: Cost, released: Cost, goal: float, commit: str = RELEASED) -> Row:
    details = f"{own.seconds:.0f} s against {released.seconds:.0f} s; {own.stages}".removesuffix("; ")
    return Row(
        f"{work}: times as fast as {commit}", released.seconds / own.seconds, least=goal, details=details
    )


def warm(folder: Path, sources: Sequence[str]) -> Iterator[Row]:
    """The second run of each harness, whose first has filled its caches."""
    earlier = released_in(folder, LAST_RELEASE)
    *_, own = (harness("compare", *PAIR, *sources) for _ in range(2))
    *_, theirs = (harness("compare", *PAIR, *sources, checkout=earlier) for _ in range(2))
    yield _beside(f"compare {' '.join(PAIR)}, warm", own, theirs, 3, LAST_RELEASE)


def blksprs(folder: Path, sources: Sequence[str]) -> Iterator[Row]:
    released = released_in(folder)
    # The first run of each harness fills its caches.
    first = harness("compare", *PAIR, *sources)
    yield Row(f"compare {' '.join(PAIR)}, the first time, seconds", first.seconds, details=first.stages)
    whole = harness("compare", *PAIR, "--full", *sources)
    before = harness("compare", *PAIR, *sources, checkout=released)
    yield _beside(
        "the same with --full", whole, harness("compare", *PAIR, "--full", *sources, checkout=released), 3
    )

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

    liger = harness("compare", *LIGER, *sources)
    details = f"{liger.seconds:.0f} s against {before.seconds:.0f} s; {liger.stages}"
    yield Row(
        f"liger-kernel's default comparison, over blksprs's with {RELEASED}",
        liger.seconds / before.seconds,
        1,
        details=details,
    )


def optimizers(folder: Path, sources: Sequence[str]) -> Iterator[Row]:
    released = released_in(folder)
    harness("compare", *OPTIMIZERS, "--only", "source", *sources)
    own = harness("compare", *OPTIMIZERS, *sources)
    yield _beside(
        "the optimizer comparison", own, harness("compare", *OPTIMIZERS, *sources, checkout=released), 3
    )


def bisection(folder: Path, sources: Sequence[str]) -> Iterator[Row]:
    command = ["-m", "harness", "bisect", *BISECTION, *sources]
    python(*command)  # It installs the releases that both will try.
    yield _beside("the bisection", python(*command), python(*command, checkout=released_in(folder)), 3)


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
