"""The command line: parse, call, print. Commands import the engine late, to keep the others quick."""

import atexit
import contextlib
import gc
import importlib
import io
import os
import signal
import sys
from collections.abc import Callable, Sequence

from harness.cli.arguments import parser
from harness.common.errors import HarnessError
from harness.report.formatting import printable

_RETRY_SECONDS = 0.01


def _interrupts_once() -> Callable[[int, object], None]:
    """GitHub follows its SIGINT with a SIGTERM, which must not end the saving of the partial report."""
    is_first = True

    def interrupt(number: int, _: object) -> None:
        nonlocal is_first
        if is_first or number == signal.SIGINT:  # A second Ctrl-C is a person who will not wait.
            is_first = False
            raise KeyboardInterrupt

    return interrupt


def _on_unraisable(unraisable: "sys.UnraisableHookArgs") -> None:
    """Python drops an interruption that lands in a finaliser or in the collector's callback."""
    if unraisable.exc_type is KeyboardInterrupt:
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, _RETRY_SECONDS)
    else:
        sys.__unraisablehook__(unraisable)


def _using_the_cache(module: str) -> contextlib.AbstractContextManager[None]:
    if module == "report":  # It installs nothing, and the import would slow it down.
        return contextlib.nullcontext()
    from harness.targets import lease

    return lease.run()


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A terminal may know only ASCII.
    options = parser().parse_args(arguments)
    # Triton reads this as it is imported, and would then interpret its own library, which cannot be compiled.
    os.environ.pop("TRITON_INTERPRET", None)
    interrupt = _interrupts_once()
    signal.signal(signal.SIGINT, interrupt)
    signal.signal(signal.SIGTERM, interrupt)
    sys.unraisablehook = _on_unraisable
    module, _, function = options.run.partition(":")
    if arguments is None and function == "report":  # Collecting garbage would be a tenth of its short life.
        gc.disable()
        atexit.register(gc.freeze)
    try:
        with _using_the_cache(module):
            status: int = getattr(importlib.import_module(f"harness.cli.{module}"), function)(options)
        sys.stdout.flush()
        return status
    except HarnessError as error:
        print(f"harness: {printable(str(error))}", file=sys.stderr)
        return error.exit_status
    except KeyboardInterrupt:
        print("harness: interrupted.", file=sys.stderr)
        return 3
    except BrokenPipeError:  # As in `harness report | head`. Python would complain again on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 3
    except OSError as error:
        print(f"harness: {printable(str(error))}", file=sys.stderr)
        return 3
