"""Runs the ordinary search on correct rewrites, in float32, float16 and bfloat16, with and without an oracle.

    python -m benchmarks.rewrites [--seeds 20] [NAME ...]

Exits with 1 if any of them is reported as a regression, a fix or a bug.
"""

import argparse
import sys

import torch

from benchmarks.rewrites.in_process import findings
from benchmarks.rewrites.pairs import REWRITES
from harness import Op
from harness.model.finding import Finding
from harness.search.result_table import BUGS


def alarms(name: str, seed: int, with_oracle: bool) -> list[Finding]:
    rewrite = REWRITES[name]
    op = Op(name, rewrite.cases, rewrite.old if with_oracle else None)
    return [finding for finding in findings(op, rewrite.old, rewrite.new, seed) if finding.status in BUGS]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", metavar="NAME", nargs="*", default=list(REWRITES))
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    torch.set_num_threads(1)
    searches = failed = 0
    for name in options.names:
        for seed in range(options.first_seed, options.first_seed + options.seeds):
            for with_oracle in (True, False):
                found = alarms(name, seed, with_oracle)
                searches += 1
                failed += bool(found)
                for finding in found:
                    case = finding.case or {}
                    where = f"seed {seed}, {with_oracle=}, magnitude {case['magnitude']}"
                    print(
                        f"{finding.id} {finding.status} ({where}): {finding.case_text}: {finding.summary}",
                        flush=True,
                    )
    print(f"{failed} of {searches} searches of {len(options.names)} rewrites raised an alarm")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
