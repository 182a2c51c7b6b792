"""Shows and saves histories."""

import argparse
import shlex
import sys
from pathlib import Path

from rich.console import Console

from harness.common.errors import UsageError
from harness.report.formatting import printable
from harness.report.history import record, table
from harness.report.history.record import History


def show_history(file: Path, options: argparse.Namespace) -> int:
    history = record.load(file)
    if options.format == "terminal":
        table.render(history, Console(), options.all)
    elif options.format in ("json", "html"):
        from harness.report.history import chart  # Late, as it brings Jinja.

        text = record.to_json(history) if options.format == "json" else chart.render(history, chart.PAGE)
        sys.stdout.buffer.write(text.encode())
    else:
        raise UsageError(f"A history has no {options.format} format. Use terminal, json or html.")
    return 0


def finish_history(history: History, folder: Path, everything: bool) -> int:
    from harness.report.history import chart

    chart.save(history, folder)
    table.render(history, Console(), everything)
    print(
        printable(f"Chart: {folder / chart.PAGE}\nDetails: harness report --all {shlex.quote(str(folder))}")
    )
    return 0 if history.run.shard or (history.steps and not history.missing) else 3
