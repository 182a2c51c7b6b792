"""Plants faults and harmless edits in copies of real code, and runs the ordinary comparison on each.

    python -m benchmarks.mutants [TARGET ...] [--count 7] [--op GLOB] [--journal FILE]

Exits with 1 unless 95% of the faults are reported and traced to their hunk, and no harmless edit is reported.
"""

import argparse
import dataclasses
import json
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.mutants import edits, planting
from benchmarks.mutants.trying import Bench, Result
from harness.suite.loading import load_suites
from harness.targets.index import Index
from harness.targets.install import install_target
from harness.targets.spec import parse_target
from harness.worker.process import Pool

TARGETS = ("blksprs==1.10.2", "liger-kernel==0.6.1", "impl")
LEAST_SHARE = 0.95


def results(options: argparse.Namespace) -> Iterator[Result]:
    journal, suites = options.journal, load_suites()
    lines = journal.read_text().splitlines() if journal and journal.exists() else []
    done = {(each.release, each.edit): each for each in (Result(**json.loads(line)) for line in lines)}
    releases = [
        install_target(parse_target(target, suites.declared_targets), suites, Index())
        for target in options.targets
    ]
    with tempfile.TemporaryDirectory() as scratch, Pool(suites.paths, "cpu") as pool:
        os.environ["HARNESS_CACHE"] = scratch  # Hundreds of copies have no place in the user's own.
        for number, release in enumerate(releases):
            ran, rarely = planting.survey(release, suites, pool, options.op)
            bench = Bench(release, suites, pool, Path(scratch, f"original-{number}").resolve(), options.jobs)
            for mutant in planting.mutants(release, ran, rarely, options.count, options.seed):
                if options.kind and mutant.edit.kind not in options.kind:
                    continue
                if not (result := done.get((release.title, str(mutant.edit)))):
                    result = bench.try_out(mutant)
                    with open(journal or os.devnull, "a") as file:
                        print(json.dumps(dataclasses.asdict(result)), file=file)
                print(
                    f"{release.title}, {result.kind}, {result.edit}: {result.said or 'same'}", file=sys.stderr
                )
                yield result


def score(found: Sequence[Result]) -> bool:
    faults = [result for result in found if result.is_fault and result.differs]
    caught, harmless = [r for r in faults if r.regressed], [r for r in found if not r.is_fault]
    print(f"{'':24}planted  no effect  reported  right cause  assert_close")
    for kind in (*edits.FAULTS, "all faults"):
        planted = [r for r in found if r.is_fault and kind in (r.kind, "all faults")]
        real = [result for result in planted if result.differs]
        counts = (sum(getattr(r, name) for r in real) for name in ("regressed", "right_cause", "peer_fails"))
        print("{:24}{:7}{:11}{:10}{:13}{:14}".format(kind, len(planted), len(planted) - len(real), *counts))
    alarms, peer_alarms = [r for r in harmless if r.regressed], sum(r.peer_fails for r in harmless)
    print(
        f"\n{len(caught)} of {len(faults)} faults that change behaviour were reported. Of {len(harmless)} "
        f"harmless edits, {sum(r.differs for r in harmless)} of which change bits, {len(alarms)} were "
        f"reported and {peer_alarms} failed assert_close."
    )
    for title, group in (
        ("Survivor", [result for result in faults if not result.regressed]),
        ("Other cause", [result for result in caught if not result.right_cause]),
        ("False alarm", alarms),
    ):
        for result in group:
            print(f"{title}: {result.release}, {result.edit}\n    {result.said}")
    traced = sum(result.right_cause for result in caught)
    return bool(faults) and not alarms and min(len(caught), traced) >= LEAST_SHARE * len(faults)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("targets", metavar="TARGET", nargs="*", default=TARGETS, help="NAME==VERSION or impl")
    parser.add_argument("--count", type=int, default=7, help="of each kind in each target")
    parser.add_argument("--op", metavar="GLOB", action="append", default=[], help="only code that these run")
    kinds = [*edits.FAULTS, *edits.OTHER_BITS, *edits.SAME_BITS]
    parser.add_argument("--kind", choices=kinds, action="append", default=[], help="only these edits")
    parser.add_argument("--seed", type=int, default=0, help="which edits are made")
    parser.add_argument("--jobs", type=int, help="as for `harness compare`")
    parser.add_argument(
        "--journal", metavar="FILE", type=Path, help="record each result here, and resume from it"
    )
    return int(not score(list(results(parser.parse_args()))))


if __name__ == "__main__":
    sys.exit(main())
