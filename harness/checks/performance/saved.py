"""Judges two pytest-benchmark JSON files that were made apart."""

import dataclasses
import math
import statistics
from pathlib import Path

from harness.checks.performance.findings import measured_finding, timing
from harness.checks.performance.statistics import CONFIDENCE, Estimate, t_quantile, unpaired
from harness.common.errors import UsageError
from harness.common.files import read_json
from harness.model.finding import Finding, finding_id
from harness.model.states import Kind, Status
from harness.project.config import Config

UNPAIRED = (
    "These samples were not paired: the two files come from separate runs, so a change in the machine's "
    "load or clock looks like a change in the code. `harness gate OLD NEW` on the releases pairs them."
)
THRESHOLD = 0.10
"""Wider than for paired timing, since no statistic can see what differed between the two runs."""


@dataclasses.dataclass(frozen=True)
class _Benchmark:
    op: str
    samples: list[float]
    """Only the median, where the file was saved without its data."""
    error: float
    """The standard error of the median's logarithm, from the summary."""
    rounds: int


def _benchmarks(path: Path) -> dict[str, _Benchmark]:
    data = read_json(path)
    found = {}
    try:
        for entry in data["benchmarks"]:
            stats = entry["stats"]
            samples = [float(value) for value in stats.get("data") or [stats["median"]]]
            spread = float(stats["iqr"])
            rounds = int(stats["rounds"])
            if not (all(1e-18 < value < 1e18 for value in samples) and 0 <= spread < 1e18):
                raise ValueError
            error = 1.253 * spread / 1.349 / statistics.median(samples) / math.sqrt(rounds)
            op = (entry.get("extra_info") or {}).get("op") or entry["name"]
            found[str(entry["fullname"])] = _Benchmark(str(op), samples, error, rounds)
    except (KeyError, TypeError, ValueError, AttributeError, ArithmeticError):
        raise UsageError(
            f"{path} is not pytest-benchmark's JSON. Write it with `pytest --benchmark-json=FILE`."
        ) from None
    return found


def compare_saved(old_file: Path, new_file: Path, config: Config) -> list[Finding]:
    old = _benchmarks(old_file)
    new = _benchmarks(new_file)
    alpha = (1 - CONFIDENCE) / max(len(old.keys() & new.keys()), 1)
    found = []
    for name, either in (old | new).items():
        if name not in old or name not in new:
            where = (either.op, "benchmark", name)
            summary = f"it is only in the {'old' if name in old else 'new'} file"
            found.append(
                Finding(
                    finding_id(Kind.PERFORMANCE, *where),
                    Kind.PERFORMANCE,
                    *where,
                    Status.NOT_CHECKED,
                    summary,
                    expected_gap=name in new,
                )
            )
            continue
        estimate = _estimate(old[name], new[name], alpha)
        threshold = config.threshold(either.op, "time", THRESHOLD)
        samples = {"old": [old[name].samples], "new": [new[name].samples]}
        measured = dataclasses.replace(timing("time", samples, estimate, threshold), paired=False)
        found.append(measured_finding(either.op, "benchmark", name, estimate.verdict(threshold), measured))
    return found


def _estimate(old: _Benchmark, new: _Benchmark, alpha: float) -> Estimate:
    estimate = unpaired(old.samples, new.samples, alpha)
    rounds = min(old.rounds, new.rounds)
    if math.isinf(estimate.half_width) and rounds > 1:
        return Estimate(
            estimate.centre, t_quantile(alpha, min(rounds - 1, 30)) * math.hypot(old.error, new.error)
        )
    return estimate
