import pytest

from benchmarks.gate_accuracy import Score


@pytest.mark.parametrize(
    ("device", "score", "met"),
    [
        ("cpu", Score(false_alarms=1, unchanged=100, caught=95, planted=100), True),
        ("cpu", Score(false_alarms=2, unchanged=100, caught=100, planted=100), False),
        ("cpu", Score(false_alarms=0, unchanged=100, caught=94, planted=100), False),
        ("cuda", Score(false_alarms=0, unchanged=50, caught=19, planted=20), True),
        ("cuda", Score(false_alarms=1, unchanged=100, caught=20, planted=20), False),
        ("cuda", Score(false_alarms=0, unchanged=50, caught=18, planted=20), False),
    ],
)
def test_the_benchmark_fails_just_past_its_goal(device, score, met):
    assert score.meets_goal(device) == met
