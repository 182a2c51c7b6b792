"""Notes which of the release's functions and kernels one test runs."""

import contextlib
import os
from collections.abc import Iterator
from types import FrameType

from harness.common import tracing
from harness.worker.call_trace import TRACE
from harness.worker.messages import TestEvent
from harness.worker.session import Session


@contextlib.contextmanager
def noting_functions(session: Session, event: TestEvent) -> Iterator[None]:
    """Sets `event.ran`, unless the test replaced the trace function with its own."""
    root = os.path.join(session.root, "")
    functions: set[tuple[str, str]] = set()

    def note(frame: FrameType) -> None:
        if (code := frame.f_code).co_filename.startswith(root):
            functions.add((code.co_filename, code.co_qualname))

    with tracing.observing(note):
        yield
        is_whole = tracing.is_observing(note)
    if is_whole:
        ran = functions | TRACE.ran  # The emulator adds the kernels.
        event.ran = sorted(f"{file.removeprefix(root)}::{name}" for file, name in ran if session.owns(file))
