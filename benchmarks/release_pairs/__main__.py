"""Compares consecutive releases of three packages, driven by an ordinary script each and no binding.

    python -m benchmarks.release_pairs [PACKAGE ...] [--out DIR]

Exits with 1 if an op regressed that labels.toml does not account for. With --out, pairs that are there
already are not run again.
"""

import argparse
import collections
import itertools
import sys
import tempfile
import tomllib
from pathlib import Path

from packaging.version import Version

from harness.comparison.plan import make_plan
from harness.comparison.run import compare
from harness.model.report import Report
from harness.model.states import Status
from harness.project.programs import Programs
from harness.project.request import PinnedTarget, Request
from harness.report import store
from harness.targets.index import Index

HERE = Path(__file__).parent
RANGES = {
    "pytorch-optimizer": ("pytorch_optimizer", "optimizers.py", "3.4.0", "3.10.0"),
    "blksprs": ("blksprs", "block_sparse.py", "2.1.3", "2.3"),
    "liger-kernel": ("liger_kernel", "liger.py", "0.5.7", "0.6.5"),
}


def report_of(package: str, old: Version, new: Version, out: Path) -> Report:
    module, script, *_ = RANGES[package]
    folder = out / f"{package}-{new}"
    if not (folder / store.FILE).is_file():
        request = Request(
            [PinnedTarget(f"{package}=={old}"), PinnedTarget(f"{package}=={new}")],
            ops=[f"{module}.*"],
            checks=["numerics"],
            programs=Programs(scripts=[[str(HERE / "scripts" / script)]]),
            out=folder,
            explain=False,
            machine_code=False,
        )
        compare(make_plan(request)).save()
    return store.load(folder / store.FILE)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("packages", metavar="PACKAGE", nargs="*", default=list(RANGES))
    parser.add_argument("--out", metavar="DIR", type=Path)
    options = parser.parse_args()
    labels = tomllib.loads((HERE / "labels.toml").read_text())
    unlabelled = 0
    with tempfile.TemporaryDirectory() as scratch:
        for package in options.packages:
            first, last = map(Version, RANGES[package][2:])
            versions = [
                each for each in Index().versions(package) if first <= each <= last and not each.is_prerelease
            ]
            counts: collections.Counter[str] = collections.Counter()
            for old, new in itertools.pairwise(sorted(versions)):
                report = report_of(package, old, new, options.out or Path(scratch))
                counts["pairs"] += 1
                counts["ops checked"] += len({finding.op for finding in report.findings if finding.cases})
                counts["fixed"] += len({f.op for f in report.findings if f.status is Status.FIXED})
                for op in sorted({f.op for f in report.findings if f.status is Status.REGRESSED}):
                    label = labels.get(f"{package} {new}", {}).get(op.rpartition(".")[2], "unlabelled")
                    counts[label.partition(":")[0]] += 1
                    print(f"{package} {old} -> {new}: {op}: {label}", flush=True)
            unlabelled += counts["unlabelled"]
            print(f"{package}: {dict(counts)}", flush=True)
    return int(bool(unlabelled))


if __name__ == "__main__":
    sys.exit(main())
