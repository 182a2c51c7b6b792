"""Asks a release whether dotted names work as attributes, after only the imports that a program makes."""

import math
import time
from collections.abc import Sequence

from harness.common.errors import BrokenRelease
from harness.recording.model import Use
from harness.worker.messages import CheckAttributes, MissingAttributes, WorkerOptions
from harness.worker.process import IMPORT_SECONDS, Worker, WorkerFailed


def missing_attributes(
    like: Worker, module: str, uses: Sequence[Use], deadline: float = math.inf
) -> list[str | None]:
    """For each use, its path up to the first attribute that is missing. Empty if none is; None if not known.

    It starts processes of its own for the release of `like`, since any earlier import may bind a submodule.
    """
    answers: list[str | None] = []
    while len(answers) < len(uses) and time.monotonic() < deadline:
        worker = like.pool.worker(like.release, WorkerOptions(imports_only_the_package=True))
        try:
            request = CheckAttributes(module, list(uses[len(answers) :]))
            answers += worker.ask(request, MissingAttributes, IMPORT_SECONDS).paths
        except (WorkerFailed, BrokenRelease):
            break
        finally:
            worker.stop()
    return answers + [None] * (len(uses) - len(answers))
