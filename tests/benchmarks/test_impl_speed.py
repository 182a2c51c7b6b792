"""The table of `impl`'s speed must not call a goal met that was missed, or never measured."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks.impl_speed import table
from benchmarks.impl_speed.goals import TORCH, Goal, goals
from benchmarks.impl_speed.timing import PEERS, Figures
from harness import Workload
from harness.suite.loading import load_suites

pytestmark = pytest.mark.slow

GOAL = Goal(
    "op", Workload("large", {}), {TORCH: 2}, over_floor=1.1, counts={"launches": 1}, memory={TORCH: 1.25}
)
GOOD = {"own": [105e-6], "peers": {TORCH: 220e-6}, "floor": 100e-6, "counts": {"launches": 1}}
GOOD["memory"] = {TORCH: (110, 100)}


@pytest.mark.parametrize(
    ("change", "status", "words"),
    [
        ({}, 0, "105 us | floor | 100 us | 1.05 times the floor | at most 1.1: met"),
        ({"floor": 90e-6}, 1, "1.17 times the floor | at most 1.1: MISSED"),
        ({"peers": {TORCH: 200e-6}}, 1, "1.90 times as fast | at least 2: MISSED"),
        ({"counts": {"launches": 2}}, 1, "launches | 2 | | at most 1: MISSED"),
        ({"memory": {TORCH: (130, 100)}}, 1, "1.30 times it | at most 1.25: MISSED"),
        ({"memory": {}}, 3, "not measured | | at most 1.25: unknown"),
        ({"floor": None}, 3, "not measured | | at most 1.1: unknown"),
        ({"own": [], "peers": {TORCH: "impl failed: a|b"}}, 3, "impl failed: a/b | | at least 2: unknown"),
    ],
)
def test_each_figure_is_held_against_its_goal(change, status, words):
    figures = [Figures(GOAL, **GOOD | change)]
    assert words in " ".join(table.render(figures).split())
    assert table.exit_status(figures) == status


def test_every_goal_has_a_workload_that_builds_and_peers_that_are_bound():
    suites = load_suites([PEERS])
    for goal in goals(suites):
        assert suites.ops[goal.op].workload(**goal.workload.params)
        for peer in goal.peers:
            package = suites.package(peer.target.replace("installed", "torch").partition("==")[0])
            assert goal.op in package.calls
            assert peer.form in ("", *package.forms(goal.op, "cuda"))


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU would judge the goals")
def test_without_a_gpu_it_times_the_torch_path_and_judges_nothing():
    command = [sys.executable, "-m", "benchmarks.impl_speed", "--op", "adamw"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert (done.returncode, done.stdout.count("times as fast")) == (3, 2), done.stdout + done.stderr
