"""`harness report`. It imports only what a report needs, since imports are most of its time."""

import argparse
import importlib
import shlex
import sys
from pathlib import Path

from rich.console import Console

from harness.model.report import Report
from harness.report import store, terminal
from harness.report.formatting import printable


def report(options: argparse.Namespace) -> int:
    file = store.history_at(options.path) if options.path else None
    if file:
        from harness.cli.histories import show_history

        return show_history(file, options)
    path = store.locate(options.path)
    loaded = store.load(path)
    if options.format == "terminal":
        show(loaded, path, options.all)
    elif options.format == "json":
        sys.stdout.write(store.to_json(loaded))
    else:
        renderer = importlib.import_module(f"harness.report.{options.format}")
        sys.stdout.buffer.write(renderer.render(loaded, options.all).encode())
    return 0


def show(report: Report, path: Path, everything: bool) -> None:
    terminal.render(report, Console(), path.parent, everything)
    if not everything:
        print(
            printable(
                "Details: harness report --all "
                f"{shlex.quote(str(path.parent if path.name == store.FILE else path))}"
            )
        )
