"""`harness merge`."""

import argparse
from pathlib import Path

from harness.cli.histories import finish_history
from harness.cli.report import show
from harness.common.errors import UsageError
from harness.common.files import read_bytes, read_text
from harness.project.config import find_config, load_config
from harness.project.verdict import concluded, exit_status
from harness.report import store
from harness.report.history import record
from harness.report.merging import merged


def merge(options: argparse.Namespace) -> int:
    files = map(store.history_at, options.shards)
    histories = [record.load(file) for file in files if file]
    if histories:
        if len(histories) < len(options.shards):
            raise UsageError("Some of these are histories and some are not. Merge one kind at a time.")
        joined = record.merged(histories)
        return finish_history(joined, options.out or store.default_folder(joined.package, ["history"]), False)
    paths = [store.locate(path) for path in options.shards]
    whole = concluded(merged([store.load(path) for path in paths]), load_config(find_config(Path.cwd())))
    found = (script for path in paths for script in path.parent.glob(f"{store.REPRODUCERS}/*.py"))
    beside: dict[str, str | bytes] = {
        f"{store.REPRODUCERS}/{script.name}": read_text(script) for script in found
    }
    if (paths[0].parent / store.CALLS).is_file():  # Each shard records the same calls.
        beside[store.CALLS] = read_bytes(paths[0].parent / store.CALLS)
    folder = options.out or store.default_folder(
        whole.package, [side.label for side in (whole.old, whole.new) if side]
    )
    show(whole, store.save(whole, folder, beside), everything=False)
    return exit_status(whole, gate=False)
