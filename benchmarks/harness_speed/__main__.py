"""How long the commands take on this machine, each against its goal.

    python -m benchmarks.harness_speed [PART ...] [--find-links DIR --offline]

It runs the real command line. With a GPU the default part is `gpu`, and without one all the others.
Exits with 1 if a goal is missed.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from benchmarks.harness_speed import real, selection, toys
from harness.project.request import resolve_device

PARTS = {
    "starting": toys.starting,
    "tutorial": toys.tutorial,
    "hang": toys.hang,
    "scale": toys.scale,
    "selection": selection.rows,
    "main": real.main_job,
    "one-line": real.one_line,
    "liger": real.liger,
    "bisection": real.bisection,
    "optimizers": real.optimizers,
    "gpu": real.gpu,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", metavar="PART", nargs="*", help=", ".join(PARTS))
    parser.add_argument("--find-links", metavar="DIR", type=Path)
    parser.add_argument("--offline", action="store_true")
    options = parser.parse_args()
    if not set(options.parts) <= PARTS.keys():
        parser.error(f"the parts are {', '.join(PARTS)}")
    sources = ["--offline"] if options.offline else []
    if options.find_links:
        sources += ["--find-links", str(options.find_links.resolve())]
    has_gpu = resolve_device("auto") == "cuda"
    missed = False
    print("| work | measured | goal | of which, in seconds |", "| --- " * 4 + "|", sep="\n")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["HARNESS_CACHE"] = str(Path(scratch, "cache"))
        for name in options.parts or [name for name in PARTS if (name == "gpu") == has_gpu]:
            folder = Path(scratch, name)
            folder.mkdir()
            for row in PARTS[name](folder, sources):
                print(row, flush=True)
                missed |= not row.is_met
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
