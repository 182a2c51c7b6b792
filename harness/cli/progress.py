"""Progress on standard error: a spinner on a terminal, and an occasional plain line anywhere else."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator

from rich.console import Console
from rich.text import Text

from harness.common.progress import Progress
from harness.report.formatting import printable

_QUIET_SECONDS = 20.0


@contextlib.contextmanager
def progress() -> Iterator[Progress]:
    console = Console(stderr=True)
    if console.is_terminal:
        with console.status("starting", refresh_per_second=4) as status:
            yield Progress(
                lambda step: status.update(Text(_one_line(step))),
                lambda news: console.print(Text(f"found: {_one_line(news)}", "red"), soft_wrap=True),
            )
        return
    log = _Log()
    threading.Thread(target=log.keep_talking, daemon=True).start()
    try:
        yield Progress(log.show, lambda news: log.write(f"found: {news}"))
    finally:
        log.ended.set()


class _Log:
    """A line for each stage, and one more whenever a stage has been silent for a while."""

    def __init__(self) -> None:
        self.ended = threading.Event()
        self._step = "starting"
        self._started = self._last_line = time.monotonic()

    def show(self, step: str) -> None:
        is_new_stage = step.partition(": ")[0] != self._step.partition(": ")[0]
        self._step = step
        if is_new_stage:
            self.write(step)

    def write(self, text: str) -> None:
        self._last_line = time.monotonic()
        print(f"{_one_line(text)}\n", end="", file=sys.stderr, flush=True)

    def keep_talking(self) -> None:
        while not self.ended.wait(_QUIET_SECONDS / 10):
            if time.monotonic() - self._last_line > _QUIET_SECONDS:
                self.write(f"{self._step}, {time.monotonic() - self._started:.0f} s so far")


def _one_line(text: str) -> str:
    """A second line could pass for a command to a CI system."""
    return " ".join(printable(text).split())
