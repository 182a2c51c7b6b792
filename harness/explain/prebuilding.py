"""Compiles ahead for the experiments that are likely to come, since each would wait for a compiler."""

import contextlib
import tempfile
import threading
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from harness.device.cards import CARDS
from harness.explain.hunks import Hunk, HunkDiff
from harness.targets.extensions import building, recipe, toolkit
from harness.targets.extensions.commands import Machine
from harness.worker.process import Pool


@contextlib.contextmanager
def prebuilding(diff: HunkDiff, experiments: Sequence[Collection[Hunk]], pool: Pool) -> Iterator[None]:
    """Each experiment is the hunks that it undoes. Its worker then finds the objects in the cache."""
    release = diff.release
    native = [each for each in experiments if not all(hunk.file.endswith(".py") for hunk in each)]
    found = toolkit.at(release.nvcc) if len(native) > 1 else None
    if found is None:
        yield
        return
    major, minor = (
        torch.cuda.get_device_capability()
        if pool.device == "cuda"
        else (0, CARDS[pool.architecture].capability)
    )
    machine = Machine(found, 10 * major + minor, pool.device == "cpu")
    needed = [
        each
        for each in release.recipes()
        if building.is_compiled(each, release.root / recipe.SOURCES, machine)
    ]
    is_over = threading.Event()

    def stop_when_over(_: str) -> None:
        if is_over.is_set():
            raise building.NotBuilt("it is no longer needed")

    def build(hunks: Collection[Hunk]) -> None:
        with tempfile.TemporaryDirectory() as folder, contextlib.suppress(building.NotBuilt):
            sources = diff.undone(hunks, Path(folder).resolve()).root / recipe.SOURCES
            for each in needed:
                building.build(each, sources, machine, release.build_limit, stop_when_over)

    with ThreadPoolExecutor(building.jobs()) as threads:
        try:
            for hunks in native:
                threads.submit(build, hunks)
            yield
        finally:
            is_over.set()
            threads.shutdown(cancel_futures=True)
