"""Measurements as findings."""

import dataclasses
import math
import statistics
from collections.abc import Iterator

from harness.checks.performance.sampling import SIDES, Benchmark
from harness.checks.performance.statistics import CONFIDENCE, Estimate
from harness.checks.performance.workloads import input_bytes
from harness.model.finding import Evidence, Finding, Measurement, finding_id
from harness.model.states import Kind, State, Status
from harness.report import metrics


def measured_finding(op: str, aspect: str, workload: str, status: Status, measured: Measurement) -> Finding:
    summary = "; ".join(filter(None, [metrics.change(measured), metrics.certainty(measured)]))
    name = finding_id(Kind.PERFORMANCE, op, aspect, workload, measured.metric)
    return Finding(name, Kind.PERFORMANCE, op, aspect, workload, status, summary, measurement=measured)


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
    if new > old * (1 + threshold):
        return Status.REGRESSED
    if old > new * (1 + threshold):
        return Status.IMPROVED
    return Status.SAME


def findings(benchmark: Benchmark, ceilings: dict[str, float], tf32: bool) -> Iterator[Finding]:
    where = (benchmark.case.op, benchmark.aspect, benchmark.workload)
    if benchmark.failed or not benchmark.profiles:
        yield _unmeasured(benchmark)
        return
    for metric in sorted(benchmark.undecided - benchmark.estimates.keys()):
        name = finding_id(Kind.PERFORMANCE, *where, metric)
        summary = f"not timed: {benchmark.left_out or 'the run ended first'}"
        yield Finding(
            name, Kind.PERFORMANCE, *where, Status.NOT_CHECKED, summary, expected_gap=bool(benchmark.left_out)
        )
    for metric, estimate in benchmark.estimates.items():
        threshold = benchmark.threshold(metric)
        status = estimate.verdict(threshold)
        deciding = estimate.alone() if status is Status.SAME else estimate
        measured = dataclasses.replace(
            timing(metric, _samples(benchmark, metric), deciding, threshold),
            noise=math.expm1(estimate.noise),
            floor=floor(benchmark, ceilings, tf32) if metric == "device_time" else None,
        )
        yield measured_finding(*where, status, measured)
    if benchmark.same_launches:
        yield _same_launches(benchmark, floor(benchmark, ceilings, tf32))
    if "time" in benchmark.rounds:
        # Code that really runs on the host is judged by its time. But a pass over a small tensor takes less
        # than the floor, and grows with the tensor, so the floor only excuses a call that does no more work.
        if _is_slower_within_floor(benchmark):
            yield from (finding for finding in _counts(benchmark) if finding.status is Status.REGRESSED)
        return
    yield from _counts(benchmark)
    old, new = benchmark.profiles
    if "wall_time" in benchmark.rounds:  # One sample, and so never a verdict.
        yield measured_finding(
            *where, Status.INCONCLUSIVE, Measurement("first_call", old.first_call, new.first_call)
        )


def _is_slower_within_floor(benchmark: Benchmark) -> bool:
    estimate = benchmark.estimates.get("time")
    if estimate is None or estimate.verdict(benchmark.threshold("time")) is Status.REGRESSED:
        return False
    relative = benchmark.thresholds["time"]
    return benchmark.threshold("time") > relative and estimate.centre > math.log1p(relative)


def _counts(benchmark: Benchmark) -> Iterator[Finding]:
    where = (benchmark.case.op, benchmark.aspect, benchmark.workload)
    old, new = benchmark.profiles
    for metric in (name for name in metrics.METRICS if name in old.counts and name in new.counts):
        before = old.counts[metric]
        after = new.counts[metric]
        threshold = benchmark.thresholds[metric]
        measured = Measurement(metric, before, after, threshold, after / before if before else None)
        finding = measured_finding(*where, count_status(before, after, threshold), measured)
        unsplit = after - (new.split_costs.get(metric, 0) - old.split_costs.get(metric, 0))
        if (
            finding.status is Status.REGRESSED
            and count_status(before, unsplit, threshold) is not Status.REGRESSED
        ):
            summary = f"{finding.summary}, from splitting a reduction; only a GPU can say whether that pays"
            finding = dataclasses.replace(finding, status=Status.INCONCLUSIVE, summary=summary)
        yield finding


def _samples(benchmark: Benchmark, metric: str) -> dict[str, list[list[float]]]:
    return {side: [getattr(each, side) for each in benchmark.rounds[metric]] for side in SIDES}


def _same_launches(benchmark: Benchmark, least: float | None) -> Finding:
    metric = "device_time"
    measured = timing(metric, _samples(benchmark, metric), Estimate(0, 0), benchmark.thresholds[metric])
    measured = dataclasses.replace(measured, interval=[], confidence=None, floor=least, same_launches=True)
    return measured_finding(benchmark.case.op, benchmark.aspect, benchmark.workload, Status.SAME, measured)


def floor(benchmark: Benchmark, ceilings: dict[str, float], tf32: bool) -> float | None:
    moved, operations = benchmark.profiles[1].least_work
    rate = ceilings.get(
        "tf32" if tf32 and benchmark.case.dtype == "float32" else benchmark.case.dtype, math.inf
    )
    return max(moved / ceilings["bytes"], operations / rate) if ceilings else None


def _unmeasured(benchmark: Benchmark) -> Finding:
    where = (benchmark.case.op, benchmark.aspect, benchmark.workload)
    name = finding_id(Kind.PERFORMANCE, *where)
    if benchmark.failed is None:
        return Finding(name, Kind.PERFORMANCE, *where, Status.NOT_CHECKED, "not timed: the run ended first")
    failure = benchmark.failed.failure
    status = Status.NOT_CHECKED
    if failure.out_of_memory:
        size = metrics.amount(input_bytes(benchmark.case), "bytes")
        message = f"it does not fit the card, with {size} of inputs in each of three processes"
    elif failure.state in (State.GAP, State.UNSUPPORTED):
        message = failure.message
    elif benchmark.failed.side == "new":
        status = Status.REGRESSED
        message = f"the workload no longer runs: {failure.message}"
    else:
        message = f"the old release cannot run the workload: {failure.message}"
    lacking = Evidence(failure.state, failure.message) if failure.state is State.UNSUPPORTED else None
    return Finding(name, Kind.PERFORMANCE, *where, status, message, new=lacking, expected_gap=True)


def in_light_of_results(found: list[Finding]) -> list[Finding]:
    """Speed means something else for an op whose results changed."""
    results = [finding for finding in found if finding.kind in (Kind.NUMERICS, Kind.MEMORY)]
    broken, fixed = (
        {f.op for f in results if f.status == status} for status in (Status.REGRESSED, Status.FIXED)
    )

    def qualified(finding: Finding) -> Finding:
        if finding.kind is Kind.PERFORMANCE and finding.status is Status.IMPROVED and finding.op in broken:
            return dataclasses.replace(finding, warning="its results regressed")
        if finding.measurement and finding.status is Status.REGRESSED and finding.op in fixed:
            return dataclasses.replace(finding, waived="the cost of fixing its results")
        return finding

    return [qualified(finding) for finding in found]
