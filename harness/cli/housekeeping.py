"""Commands about what the harness knows and keeps."""

import argparse
import fnmatch
from pathlib import Path

from harness.config import find_config, load_config
from harness.report.metrics import amount
from harness.report.words import printable
from harness.suite.loading import load_suites
from harness.targets import cache as store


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
    chosen = [path for path in store.entries() if fnmatch.fnmatch(path.name, options.prune or "*")]
    total = 0
    for path in chosen:
        size = sum(file.stat().st_size for file in path.rglob("*") if file.is_file())
        total += size
        print(f"{amount(size, 'bytes'):>9}  {path.parent.name}/{path.name}")
        if options.prune:
            store.remove(path)
    print(f"{amount(total, 'bytes'):>9}  {'removed from' if options.prune else 'in'} {store.cache_root()}")
    return 0
