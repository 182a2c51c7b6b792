"""How processor time is shared between tests that were written for a GPU."""

import functools
from types import SimpleNamespace

import pytest

from harness.worker.programs.budget import Budget


class Item:
    def __init__(self, function, **parameters):
        self.nodeid = f"{function}[{parameters}]"
        self.name = self.nodeid
        self.callspec = self
        self.params = parameters


def test_costly_tests_are_left_out_once_the_smallest_have_tried_every_option():
    shapes = [(4096, 4096), (64,), (8, 32), (512, 32)]
    items = [Item("costly", shape=shape, activation=name, bias=bias) for shape in shapes for name in ("relu", "gelu", "silu") for bias in (False, True)]  # fmt: skip
    cheap = [Item("cheap", size=size) for size in range(2000)]
    budget = Budget(items + cheap)
    ran = []
    for item in budget.ordered(items + cheap):
        if budget.seconds_for(item) is not None:
            ran.append(item)
            budget.charge(item, 30 if item in items else 0.01)
    chosen = [item.params for item in ran if item in items]
    assert {each["activation"] for each in chosen} == {"relu", "gelu", "silu"}
    assert {each["bias"] for each in chosen} == {False, True}
    assert {each["shape"] for each in chosen} == {(64,), (8, 32)}
    assert len(ran) - len(chosen) == len(cheap)


def test_generated_tests_are_parameter_sets_of_one_function():
    def test_product(size): ...

    def generated(number, parameters):
        @functools.wraps(test_product)
        def wrapper():
            test_product(*parameters)

        name = f"test_product{number}"
        parent = SimpleNamespace(nodeid="Tests")
        return SimpleNamespace(name=name, nodeid=f"Tests::{name}", parent=parent, function=wrapper)

    items = [generated(number, (4096 - number,)) for number in range(50)]
    budget = Budget(items)
    ran = []
    for item in budget.ordered(items):
        if budget.seconds_for(item) is not None:
            ran.append(item.name)
            budget.charge(item, 200)
    assert ran == ["test_product49", "test_product48"]


@pytest.mark.parametrize(("is_too_large", "started"), [(False, 12), (True, 4)])
def test_each_option_is_tried_past_the_share_unless_the_tests_keep_being_stopped(is_too_large, started):
    items = [Item("modes", mode=mode) for mode in "abcdefghijkl"]
    budget = Budget(items)
    ran = []
    for item in items:
        if budget.seconds_for(item) is not None:
            ran.append(item)
            budget.charge(item, 30.0, not is_too_large, is_too_large)
    assert len(ran) == started


@pytest.mark.parametrize(("runs_every", "started"), [(40, 1000), (10**6, 50)])
def test_a_function_that_never_runs_here_is_given_up(runs_every, started):
    items = [Item("sizes", size=size) for size in range(1000)]
    budget = Budget(items)
    ran = 0
    for item in budget.ordered(items):
        if budget.seconds_for(item) is not None:
            ran += 1
            budget.charge(item, 0.001, could_run=ran % runs_every == 0)
    assert ran == started
