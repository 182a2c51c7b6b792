"""How processor time is shared between tests that were written for a GPU."""

from types import SimpleNamespace

import pytest

from harness.worker.programs.budget import Budget


@pytest.mark.parametrize(("is_too_large", "started"), [(False, 12), (True, 4)])
def test_each_option_is_tried_past_the_share_unless_the_tests_keep_being_stopped(is_too_large, started):
    items = [
        SimpleNamespace(
            nodeid=f"test_a[{mode}]", name=f"test_a[{mode}]", callspec=SimpleNamespace(params={"mode": mode})
        )
        for mode in "abcdefghijkl"
    ]
    budget = Budget(items)
    ran = []
    for item in items:
        if budget.seconds_for(item) is not None:
            ran.append(item)
            budget.charge(item, 30.0, is_too_large)
    assert len(ran) == started
