"""Times `impl` beside its peers and the floor of the card, and holds each figure against its goal.

    python -m benchmarks.impl_speed [--op GLOB] [--find-links DIR] [--offline]

Exits with 1 if a goal is missed, and with 3 if one could not be judged. The goals are for a GPU. Without one,
the torch path is timed beside torch on each op's small workload, and nothing is judged.
"""

import argparse
import dataclasses
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from benchmarks.impl_speed import table
from benchmarks.impl_speed.goals import Goal, goals
from benchmarks.impl_speed.timing import PEERS, measure
from harness.common.errors import HarnessError, UsageError
from harness.project.request import resolve_device
from harness.suite.loading import Suites, load_suites
from harness.targets.index import Index


def for_the_cpu(wanted: Sequence[Goal], suites: Suites) -> list[Goal]:
    found = {}
    for goal in wanted:
        if peers := [peer for peer in goal.peers if peer.target == "installed"]:
            small = suites.ops[goal.op].workloads[0]
            found[goal.op] = dataclasses.replace(
                goal, workload=small, peers=dict.fromkeys(peers), over_floor=None, metric="time"
            )
    return list(found.values())


def run(options: argparse.Namespace) -> int:
    suites, device = load_suites([PEERS]), resolve_device("auto")
    every = list(goals(suites)) if device == "cuda" else for_the_cpu(list(goals(suites)), suites)
    ops = {op.name for op in suites.select(["impl"], options.op)}
    if not (wanted := [goal for goal in every if goal.op in ops]):
        raise UsageError(f"Here it times only {', '.join(dict.fromkeys(goal.op for goal in every))}.")
    figures, notices = measure(wanted, suites, Index(options.find_links, options.offline), device)
    where = torch.cuda.get_device_name() if device == "cuda" else "one CPU thread; the goals need a GPU"
    print(f"torch {torch.__version__} on {where}", table.render(figures), *notices, sep="\n\n")
    return table.exit_status(figures)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--op", metavar="GLOB", action="append", default=[], help="only these ops")
    parser.add_argument("--find-links", metavar="DIR", action="append", default=[], type=Path, help="wheels")
    parser.add_argument("--offline", action="store_true", help="use only the cache and --find-links")
    try:
        return run(parser.parse_args())
    except HarnessError as error:
        print(error, file=sys.stderr)
        return error.exit_status


if __name__ == "__main__":
    sys.exit(main())
