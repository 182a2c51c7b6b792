"""Which workloads a GPU times."""

import pytest

from harness.cases.case import Case, InputClass
from harness.changes.marks import Mark
from harness.checks.performance.findings import findings
from harness.checks.performance.sampling import Benchmark
from harness.checks.performance.selection import SHARED, UNCHANGED, Survey, changed_code, left_out
from harness.model.report import FileChange, Source
from harness.model.states import Status
from harness.worker.messages import WorkloadFacts

HELPER = "tools.py::stride"
CHANGED = changed_code(Source([FileChange("tools.py", "changed", ["stride"])]), [("tools.py", 5)])


def survey(*ran, same=True, micros=100, slower=0, line=4):
    names = frozenset({"ops.py::op", *ran})
    seconds = (micros * 1e-6, (micros + slower) * 1e-6)
    return Survey((names, names), frozenset({Mark("tools.py", line)}), same, seconds, 20e-6)


def timed(surveys, changed=CHANGED):
    return surveys.keys() - left_out(surveys, changed).keys()


def test_shared_host_code_is_timed_in_its_quickest_workload():
    surveys = {number: survey(HELPER, micros=100 + number) for number in range(90)} | {"other": survey()}
    assert left_out(surveys, CHANGED) == dict.fromkeys(range(1, 90), SHARED) | {"other": UNCHANGED}


def test_other_launches_are_always_timed_and_stand_for_no_host_code():
    surveys = {"a": survey(same=False), "b": survey(HELPER, same=False, micros=50), "c": survey(HELPER)}
    assert timed(surveys) == {"a", "b", "c"}


def test_launches_that_cannot_be_compared_are_timed_if_changed_code_may_run():
    surveys = {"a": survey(HELPER, same=None), "b": survey(HELPER, same=None), "c": survey(same=None)}
    assert timed(surveys) == {"a", "b"}


@pytest.mark.parametrize(
    "source",
    [
        Source([FileChange("tools.py", "changed", ["<module>"])]),
        Source([FileChange("kernels.cu", "changed")]),
        Source(requirements=["now needs einops"]),
    ],
)
def test_a_change_outside_functions_may_reach_any_workload(source):
    surveys = {"native": survey(same=None), "quick": survey(micros=50), "slow": survey()}
    assert timed(surveys, changed_code(source, [])) == {"native", "quick"}


def test_a_changed_branch_is_timed_in_a_workload_that_takes_it():
    surveys = {"quick": survey(HELPER, micros=50), "branch": survey(HELPER, line=5), "rest": survey(HELPER)}
    assert timed(surveys) == {"quick", "branch"}


def test_a_workload_that_looks_slower_is_timed_whatever_it_runs():
    surveys = {
        "quick": survey(HELPER, micros=50),
        "large": survey(HELPER, slower=15),
        "far": survey(slower=15),
    }
    assert timed(surveys | {"rest": survey(HELPER, slower=2)}) == surveys.keys()


def test_a_slowdown_of_every_workload_is_timed_in_its_worst_few():
    surveys = {number: survey(HELPER, micros=100 + number, slower=30 + number) for number in range(90)}
    assert timed(surveys) == {0, 87, 88, 89}


def test_a_workload_that_is_left_out_has_its_counts_judged_and_no_time():
    profiles = [
        WorkloadFacts({"host_syncs": count}, False, False, True, [], 0.0, (0.0, 0.0)) for count in (0, 1)
    ]
    case = Case("op", {}, InputClass(), "float32", 0)
    benchmark = Benchmark(case, "small", "forward", {"host_syncs": 0.1}, profiles=profiles, left_out=SHARED)
    benchmark.undecided = {"wall_time", "device_time"}
    found = {
        each.id.split(".")[-1]: (each.status, each.expected_gap) for each in findings(benchmark, {}, False)
    }
    assert sorted(found.values()) == [(Status.NOT_CHECKED, True)] * 2 + [(Status.REGRESSED, False)]
