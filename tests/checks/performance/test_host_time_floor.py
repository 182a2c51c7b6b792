"""The absolute floor under host time, on simulated samples."""

import pytest

from harness.cases.case import Case
from harness.cases.input_class import InputClass
from harness.checks.performance.findings import findings
from harness.checks.performance.sampling import Benchmark
from harness.checks.performance.statistics import Round, paired
from harness.project.config import Config
from harness.worker.messages import WorkloadFacts


def statuses(metric, old_us, new_us, passes=1):
    def profile(passes):
        counts = {"bytes_loaded": 4096.0 * passes}
        return WorkloadFacts(counts, False, False, metric != "time", [], 0.0, (0.0, 0.0))

    def samples(microseconds):
        return [microseconds * 1e-6] * 15

    case = Case("op", {}, InputClass(), "float32", 0)
    benchmark = Benchmark(case, "small", "forward", Config().thresholds_of("op"))
    benchmark.profiles = [profile(1), profile(passes)]
    benchmark.rounds[metric] = [Round(samples(old_us), samples(new_us), samples(old_us))] * 3
    benchmark.estimates[metric] = paired(benchmark.rounds[metric], 0.01)
    return {each.measurement.metric: each.status for each in findings(benchmark, {}, tf32=False)}


@pytest.mark.parametrize(
    ("metric", "old_us", "new_us", "status"),
    [
        ("time", 10, 16, "same"),
        ("time", 8, 6, "improved"),
        ("time", 10, 40, "regressed"),
        ("time", 1000, 1050, "regressed"),
        ("wall_time", 30, 36, "same"),
        ("wall_time", 30, 60, "regressed"),
        ("device_time", 10, 11, "regressed"),
    ],
)
def test_a_few_microseconds_count_only_on_the_device(metric, old_us, new_us, status):
    assert statuses(metric, old_us, new_us)[metric] == status


def test_the_floor_does_not_hide_an_extra_pass():
    assert statuses("time", 10, 18, passes=2) == {"time": "same", "bytes_loaded": "regressed"}


@pytest.mark.parametrize(("new_us", "status"), [(100, "same"), (50, "improved")])
def test_host_code_that_is_no_slower_may_use_more_operators(new_us, status):
    assert statuses("time", 100, new_us, passes=2) == {"time": status}
