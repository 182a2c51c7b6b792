"""Commands that read saved reports."""

import argparse
import shlex
import sys
from pathlib import Path

from rich.console import Console

from harness.report import store, terminal
from harness.report.digest import printable
from harness.report.model import Report


def report(options: argparse.Namespace) -> int:
    path = store.locate(options.path)
    loaded = store.load(path)
    if options.format == "terminal":
        show(loaded, path, options.all)
    else:
        sys.stdout.write(store.to_json(loaded))
    return 0


def show(report: Report, path: Path, everything: bool) -> None:
    terminal.render(report, Console(), everything)
    if not everything:
        print(
            printable(
                f"Details: harness report --all {shlex.quote(str(path.parent if path.name == store.FILE else path))}"
            )
        )
