"""Measurements as findings."""

import dataclasses
import math
import statistics
from collections.abc import Iterator

from harness.checks.performance.sampling import SIDES, Timed
from harness.checks.performance.statistics import CONFIDENCE, Estimate
from harness.checks.performance.workloads import input_bytes
from harness.report import metrics
from harness.report.model import Finding, Measurement, Status, finding_id


def measured_finding(op: str, aspect: str, workload: str, status: Status, measured: Measurement) -> Finding:
    summary = "; ".join(filter(None, [metrics.change(measured), metrics.certainty(measured)]))
    name = finding_id("performance", op, aspect, workload, measured.metric)
    return Finding(name, "performance", op, aspect, workload, status, summary, measurement=measured)


def timing(
    metric: str, samples: dict[str, list[list[float]]], estimate: Estimate, threshold: float
) -> Measurement:
    old = statistics.median(value for each in samples["old"] for value in each)
    ratio = math.exp(estimate.centre)
    rounded = {
        side: [[float(f"{v:.5g}") for v in each] for each in rounds] for side, rounds in samples.items()
    }
    # The new time follows from the paired ratio, which drift between rounds does not move.
    return Measurement(
        metric, old, old * ratio, threshold, ratio, estimate.interval, CONFIDENCE, samples=rounded
    )


def count_status(old: float, new: float, threshold: float) -> Status:
    return (
        "regressed" if new > old * (1 + threshold) else "improved" if old > new * (1 + threshold) else "same"
    )


def findings(timed: Timed, ceilings: dict[str, float], tf32: bool) -> Iterator[Finding]:
    where = (timed.case.op, timed.aspect, timed.workload)
    if timed.failure or not timed.profiles:
        yield _unmeasured(timed)
        return
    for metric in sorted(timed.undecided - timed.estimates.keys()):
        name = finding_id("performance", *where, metric)
        yield Finding(name, "performance", *where, "not-checked", "not timed: the run ended first")
    for metric, estimate in timed.estimates.items():
        samples = {side: [getattr(each, side) for each in timed.rounds[metric]] for side in SIDES}
        measured = dataclasses.replace(
            timing(metric, samples, estimate, timed.thresholds[metric]),
            noise=math.expm1(estimate.noise),
            floor=floor(timed, ceilings, tf32) if metric == "device_time" else None,
        )
        yield measured_finding(*where, estimate.verdict(timed.thresholds[metric]), measured)
    if "time" in timed.rounds:
        return  # Code that really runs on the host is judged by its time alone.
    old, new = timed.profiles
    for metric in (name for name in metrics.METRICS if name in old["counts"] and name in new["counts"]):
        before, after, threshold = old["counts"][metric], new["counts"][metric], timed.thresholds[metric]
        measured = Measurement(metric, before, after, threshold, after / before if before else None)
        yield measured_finding(*where, count_status(before, after, threshold), measured)
    if "wall_time" in timed.rounds:  # One sample, and so never a verdict.
        yield measured_finding(
            *where, "inconclusive", Measurement("first_call", old["first_call"], new["first_call"])
        )


def floor(timed: Timed, ceilings: dict[str, float], tf32: bool) -> float | None:
    moved, operations = timed.profiles[1]["least_work"]
    rate = ceilings.get("tf32" if tf32 and timed.case.dtype == "float32" else timed.case.dtype, math.inf)
    return max(moved / ceilings["bytes"], operations / rate) if ceilings else None


def _unmeasured(timed: Timed) -> Finding:
    side, state, message = timed.failure or ("", "", "not timed: the run ended first")
    status: Status = "not-checked"
    if "out of memory" in message:
        size = metrics.amount(input_bytes(timed.case), "bytes")
        message = f"it does not fit the card, with {size} of inputs in each of three processes"
    elif side == "new" and state not in ("gap", "unsupported"):
        status, message = "regressed", f"the workload no longer runs: {message}"
    elif state in ("refused", "raised", "crashed", "hung"):
        message = f"the old release cannot run the workload: {message}"
    where = (timed.case.op, timed.aspect, timed.workload)
    return Finding(
        finding_id("performance", *where), "performance", *where, status, message, expected_gap=bool(state)
    )


def in_light_of_results(found: list[Finding]) -> list[Finding]:
    """Speed means something else for an op whose results changed."""
    results = [finding for finding in found if finding.kind in ("numerics", "memory")]
    broken, fixed = ({f.op for f in results if f.status == status} for status in ("regressed", "fixed"))

    def qualified(finding: Finding) -> Finding:
        if finding.kind == "performance" and finding.status == "improved" and finding.op in broken:
            return dataclasses.replace(finding, warning="its results regressed")
        if finding.measurement and finding.status == "regressed" and finding.op in fixed:
            return dataclasses.replace(finding, waived="the cost of fixing its results")
        return finding

    return [qualified(finding) for finding in found]
