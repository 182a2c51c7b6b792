"""`harness list` and `harness cache`."""

import argparse
import contextlib
import fnmatch
import os
from pathlib import Path

from harness.project.config import find_config, load_config
from harness.report.formatting import printable
from harness.report.metrics import amount
from harness.suite.loading import load_suites
from harness.targets import cache as store
from harness.targets import lease


def list_ops(options: argparse.Namespace) -> int:
    suites = load_suites([*load_config(find_config(Path.cwd())).suites, *options.suite])
    names = {name: qualified for qualified, name in suites.aliases.items()}
    packages = [suites.package(name) for name in dict.fromkeys(b.package for b in suites.bindings)]
    rows = [("op", "family", "bound to")]
    for name, op in sorted(suites.ops.items()):
        bound = ", ".join(package.name for package in packages if name in package.calls) or "-"
        if not op.oracle:
            bound += "  (no oracle)"
        rows.append((name, names.get(name, "").partition(".")[0], bound))
    print(printable(f"Suites: {', '.join(['built in', *map(str, suites.paths)])}"))
    print(printable(f"Targets that they declare: {', '.join(suites.declared_targets)}\n"))
    name_width = max(len(row[0]) for row in rows)
    family_width = max(len(row[1]) for row in rows)
    for name, family, bound in rows:
        print(printable(f"{name:<{name_width}}  {family:<{family_width}}  {bound}"))
    return 0


def cache(options: argparse.Namespace) -> int:
    pattern = "*" if options.prune is None else options.prune
    total = 0
    shown = {path: f"{path.parent.name}/{path.name}" for path in store.entries()}
    chosen = [path for path in shown if fnmatch.filter([path.name, shown[path]], pattern)]
    if not chosen and pattern != "*":
        print(printable(f"Nothing in the cache matches {pattern!r}. `harness cache` lists it."))
    for path in chosen:
        size = _size(path)
        kept = options.prune and not _removed(path)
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
