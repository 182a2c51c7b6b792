"""Commands that read saved reports."""

import argparse
import importlib
import shlex
import sys
from pathlib import Path

from rich.console import Console

from harness.config import find_config, load_config
from harness.files import read_text
from harness.report import store, terminal
from harness.report.merging import merged
from harness.report.model import Report
from harness.report.words import printable
from harness.verdict import concluded, exit_status


def report(options: argparse.Namespace) -> int:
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


def merge(options: argparse.Namespace) -> int:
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
