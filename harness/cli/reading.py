"""Commands that read saved reports."""

import argparse
import importlib
import shlex
import sys
from pathlib import Path

from rich.console import Console

from harness.config import find_config, load_config
from harness.errors import UsageError
from harness.files import read_text
from harness.report import store, terminal
from harness.report.history import record, table
from harness.report.history.record import History
from harness.report.merging import merged
from harness.report.model import Report
from harness.report.words import printable
from harness.verdict import concluded, exit_status


def report(options: argparse.Namespace) -> int:
    if options.path and (file := record.located(options.path)):
        return _show_history(record.load(file), options)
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


def _show_history(history: History, options: argparse.Namespace) -> int:
    from harness.report.history import chart

    if options.format == "terminal":
        table.render(history, Console(), options.all)
    elif options.format in ("json", "html"):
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


def merge(options: argparse.Namespace) -> int:
    if histories := [record.load(file) for path in options.shards if (file := record.located(path))]:
        if len(histories) < len(options.shards):
            raise UsageError("Some of these are histories and some are not. Merge one kind at a time.")
        joined = record.merged(histories)
        return finish_history(joined, options.out or store.default_folder(joined.package, ["history"]), False)
    paths = [store.locate(path) for path in options.shards]
    whole = concluded(merged([store.load(path) for path in paths]), load_config(find_config(Path.cwd())))
    found = (script for path in paths for script in path.parent.glob(f"{store.REPRODUCERS}/*.py"))
    scripts = {f"{store.REPRODUCERS}/{script.name}": read_text(script) for script in found}
    folder = options.out or store.default_folder(
        whole.package, [side.label for side in (whole.old, whole.new) if side]
    )
    show(whole, store.save(whole, folder, scripts), everything=False)
    return exit_status(whole, gate=False)


def show(report: Report, path: Path, everything: bool) -> None:
    terminal.render(report, Console(), path.parent, everything)
    if not everything:
        print(
            printable(
                "Details: harness report --all "
                f"{shlex.quote(str(path.parent if path.name == store.FILE else path))}"
            )
        )
