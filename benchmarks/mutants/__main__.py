"""Plants faults and harmless edits in copies of real code, and runs the ordinary comparison on each.

    python -m benchmarks.mutants [TARGET ...] [--count 2] [--op GLOB] [--journal FILE]

Exits with 1 unless 97% of the faults that change behaviour are reported, and no harmless edit is.
"""

import argparse
import dataclasses
import json
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

from benchmarks.mutants import edits, planting, subjects
from benchmarks.mutants.scoring import score
from benchmarks.mutants.subjects import Subject
from benchmarks.mutants.trying import Bench, Result
from harness.project.programs import Programs
from harness.project.request import Request
from harness.recording import file
from harness.recording.ops import with_recording
from harness.suite.loading import load_suites
from harness.targets.index import Index
from harness.targets.install import install_target
from harness.targets.spec import parse_target
from harness.worker.process import Pool


def results(subject: Subject, options: argparse.Namespace) -> Iterator[Result]:
    journal = options.journal
    lines = journal.read_text().splitlines() if journal and journal.exists() else []
    done = {(each.release, each.edit): each for each in (Result(**json.loads(line)) for line in lines)}
    suites = load_suites()
    release = install_target(parse_target(subject.target, suites.declared_targets), suites, Index())
    # Machine code is left out: it takes much of the time, and could only add to what is found.
    usual = Request([], package=release.package, checks=["numerics"], device="cpu", jobs=options.jobs)
    usual = dataclasses.replace(usual, reproducers=False, machine_code=False)
    with tempfile.TemporaryDirectory() as scratch, Pool(suites.paths, "cpu") as pool:
        if subject.script:
            calls = subjects.record(subject, pool, Path(scratch, "recorded"))
            usual = dataclasses.replace(usual, programs=Programs(calls=[calls]))
            recording = file.load(calls)
            suites = with_recording(suites, recording, [release.package])
            pool.share_recording(recording)
        ran, rarely = planting.survey(release, suites, pool, subject.ops)
        bench = Bench(release, suites, pool, Path(scratch, "original").resolve(), usual)
        # Hundreds of copies have no place in the user's own cache.
        with mock.patch.dict(os.environ, HARNESS_CACHE=scratch):
            for mutant in planting.mutants(release, ran, rarely, options.count, options.seed):
                if options.kind and mutant.edit.kind not in options.kind:
                    continue
                result = done.get((release.title, str(mutant.edit)))
                if result is None:
                    result = bench.try_out(mutant)
                    with open(journal or os.devnull, "a") as opened:
                        print(json.dumps(dataclasses.asdict(result)), file=opened)
                said = result.said or "same"
                print(f"{release.title}, {result.kind}, {result.edit}: {said}", file=sys.stderr)
                yield result


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("targets", metavar="TARGET", nargs="*", help="NAME==VERSION or impl")
    parser.add_argument("--count", type=int, default=2, help="of each kind in each target")
    parser.add_argument("--op", metavar="GLOB", action="append", default=[], help="only code that these run")
    kinds = [*edits.FAULTS, *edits.OTHER_BITS, *edits.SAME_BITS]
    parser.add_argument("--kind", choices=kinds, action="append", default=[], help="only these edits")
    parser.add_argument("--seed", type=int, default=0, help="which edits are made")
    parser.add_argument("--jobs", type=int, help="as for `harness compare`")
    parser.add_argument(
        "--journal", metavar="FILE", type=Path, help="record each result here, and resume from it"
    )
    options = parser.parse_args()
    chosen = subjects.chosen(options.targets, options.op)
    return int(not score([result for subject in chosen for result in results(subject, options)]))


if __name__ == "__main__":
    sys.exit(main())
