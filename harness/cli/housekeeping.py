"""Commands about what the harness knows and keeps."""

import argparse
import contextlib
import fnmatch
import os
from pathlib import Path

from harness.config import find_config, load_config
from harness.report.metrics import amount
from harness.report.words import printable
from harness.suite.loading import load_suites
from harness.targets import cache as store
from harness.targets import lease


def list_ops(options: argparse.Namespace) -> int:
    suites = load_suites([*load_config(find_config(Path.cwd())).suites, *options.suite])
    width = max(map(len, suites.ops), default=0)
    print(
        f"Suites: {', '.join(['built in', *map(printable, map(str, suites.paths))])}\n\n{'op':<{width}}  "
        "bound to"
    )
    for name, op in sorted(suites.ops.items()):
        packages = dict.fromkeys(binding.package for binding in suites.bindings if name in binding.calls)
        print(
            printable(f"{name:<{width}}  {', '.join(packages) or '-'}{'' if op.oracle else '  (no oracle)'}")
        )
    return 0


def cache(options: argparse.Namespace) -> int:
    pattern, total = "*" if options.prune is None else options.prune, 0
    shown = {path: f"{path.parent.name}/{path.name}" for path in store.entries()}
    chosen = [path for path in shown if fnmatch.filter([path.name, shown[path]], pattern)]
    if not chosen and pattern != "*":
        print(printable(f"Nothing in the cache matches {pattern!r}. `harness cache` lists it."))
    for path in chosen:
        size, kept = _size(path), options.prune and not _removed(path)
        total += 0 if kept else size
        print(f"{amount(size, 'bytes'):>9}  {shown[path]}{'  (kept: a run is using it)' if kept else ''}")
    print(f"{amount(total, 'bytes'):>9}  {'removed from' if options.prune else 'in'} {store.cache_root()}")
    return 0


def _size(entry: Path) -> int:
    size = 0
    for folder, _, names in os.walk(entry):
        for name in names:
            with contextlib.suppress(FileNotFoundError):  # Another run is installing or pruning.
                size += Path(folder, name).lstat().st_size
    return size


def _removed(entry: Path) -> bool:
    with lease.vacant(entry) as free:
        if free and entry.exists():
            store.remove(entry)
    return free
