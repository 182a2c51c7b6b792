"""Progress on standard error: a spinner on a terminal, and an occasional plain line anywhere else."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.text import Text

from harness.report.formatting import printable

_QUIET_SECONDS = 20


@contextlib.contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    console = Console(stderr=True)
    if console.is_terminal:
        with console.status("starting", refresh_per_second=4) as status:
            yield lambda text: status.update(Text(printable(text)))
        return
    stage = ""
    last = 0.0

    def say(text: str) -> None:
        nonlocal stage, last
        if text.split(":")[0] != stage or time.monotonic() - last > _QUIET_SECONDS:
            stage = text.split(":")[0]
            last = time.monotonic()
            print(printable(text), file=sys.stderr, flush=True)

    yield say
