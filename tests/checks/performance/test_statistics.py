"""The statistics on simulated timings, and the plumbing on real ones. Power is a benchmark's job."""

import json
import math
import random
import subprocess
import sys

import pytest
import torch

from harness.checks.performance.findings import in_light_of_results, measured_finding
from harness.checks.performance.statistics import Estimate, Round, paired, t_quantile
from harness.model.finding import Finding, Measurement
from harness.model.states import Kind, Status


@pytest.mark.parametrize(
    ("alpha", "freedom", "t"), [(0.05, 1, 12.706), (0.05, 2, 4.303), (0.01, 5, 4.032), (0.001, 10, 4.587)]
)
def test_t_quantiles_match_the_tables(alpha, freedom, t):
    assert t_quantile(alpha, freedom) == pytest.approx(t, abs=1e-3)


def simulated(chance, slowdown):
    """Each process has its luck, the machine drifts, and one sample in ten is stalled."""
    drift = [chance.lognormvariate(0, 0.3) for _ in range(30)]

    def process(factor):
        luck = chance.lognormvariate(0, 0.02)
        return [
            factor * luck * now * chance.lognormvariate(0, 0.02) * chance.choice([1] * 9 + [3])
            for now in drift
        ]

    return Round(process(1), process(slowdown), process(1))


def test_intervals_cover_the_truth_despite_lucky_processes():
    chance = random.Random(0)
    estimates = [paired([simulated(chance, 1.05) for _ in range(3)], 0.05) for _ in range(400)]
    assert 0.95 <= sum(e.interval[0] <= 1.05 <= e.interval[1] for e in estimates) / 400 < 1
    assert math.exp(sum(e.centre for e in estimates) / 400) == pytest.approx(1.05, abs=0.004)


@pytest.mark.parametrize(
    ("centre", "half_width", "verdict"),
    [
        (0.05, 0.01, "regressed"),
        (-0.05, 0.01, "improved"),
        (0.005, 0.01, "same"),
        (0.05, 0.045, "inconclusive"),
        (0, 0.1, "inconclusive"),
    ],
)
def test_verdicts(centre, half_width, verdict):
    assert Estimate(centre, half_width).verdict(0.02) == verdict


def test_the_cost_of_a_fix_warns_and_other_slowdowns_block():
    slower = [
        measured_finding(op, "forward", "large", Status.REGRESSED, Measurement("time", 1, 2)) for op in "ab"
    ]
    found = in_light_of_results(
        [*slower, Finding("x", Kind.NUMERICS, "a", "forward", "ordinary", Status.FIXED, "")]
    )
    assert [bool(finding.waived) for finding in found[:2]] == [True, False]


def saved(path, scale, encoding="utf-8", data=True):
    chance = random.Random(str(path.name))
    samples = [scale * chance.lognormvariate(0, 0.01) for _ in range(200)]
    stats = {"median": sorted(samples)[100], "iqr": 0.0135 * scale, "rounds": 200} | (
        {"data": samples} if data else {}
    )
    path.write_text(
        json.dumps({"benchmarks": [{"name": "f", "fullname": "t.py::f", "stats": stats}]}), encoding
    )
    return path


@pytest.mark.parametrize(
    ("scale", "options", "flags", "status"),
    [
        (1, {}, [], 0),
        (1.3, {"encoding": "utf-16"}, [], 1),
        (1.3, {"data": False}, [], 1),
        (1.3, {}, ["--threshold", "f:time=50%"], 0),
    ],
)
def test_gating_saved_pytest_benchmark_files(cli, tmp_path, scale, options, flags, status):
    done = cli("gate", saved(tmp_path / "a.json", 1), saved(tmp_path / "b.json", scale, **options), *flags)
    assert (done.status, "were not paired" in done.words) == (status, True)


@pytest.mark.slow
def test_a_user_s_workload_is_timed_exported_and_benchmarked(cli, write, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # pytest-benchmark would switch itself off.
    policy = """
        [[tool.harness.workloads]]
        op = "transpose"
        name = "mine"
        large = false
        params = { shape = [1, 2, 3], density = 1.0, block = 16 }
    """
    write(tmp_path, {"pyproject.toml": policy})
    flags = ["--op", "transpose", "--device", "cpu"]
    done = cli(
        "compare", "impl", "impl", "--only", "performance", "--threshold", "time=50%", *flags, cwd=tmp_path
    )
    samples = done.found(id="performance.transpose.forward.mine.time")[0]["measurement"]["samples"]
    assert {side: len(rounds) >= 3 for side, rounds in samples.items()} == {
        "old": True,
        "new": True,
        "control": True,
    }

    def run(*arguments):
        return subprocess.run(
            [sys.executable, "-m", *arguments], cwd=tmp_path, capture_output=True, text=True, check=True
        ).stdout

    assert "transpose[mine-forward-time]" in run(
        "pytest_benchmark", "compare", *done.folder.glob("benchmark-*.json")
    )
    run("pytest", "-p", "harness.bench", "--pyargs", "harness.bench", *flags, "--benchmark-json=bench.json")
    names = [entry["name"] for entry in json.loads((tmp_path / "bench.json").read_text())["benchmarks"]]
    assert "test_workload[transpose-mine-backward]" in names


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_workload_that_does_not_fit_the_card_is_not_checked(cli, write, tmp_path):
    policy = "[[tool.harness.workloads]]\nop = 'transpose'\nname = 'huge'\nparams = {shape = [4, 64, 64], density = 1.0, block = 4096}"
    done = cli(
        "compare",
        "impl",
        "impl",
        "--only",
        "performance",
        "--op",
        "transpose",
        cwd=write(tmp_path, {"pyproject.toml": policy}),
    )
    assert {(f["status"], "1.1 TB" in f["summary"]) for f in done.found(input_class="huge")} == {
        ("not-checked", True)
    }
    assert done.found(id="performance.transpose.forward.large.device_time")
