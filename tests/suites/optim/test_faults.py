"""Faults planted in an Adam: each passes the ordinary programs, and fails the class that is there for it."""

import pytest
import torch

from harness.cases import drawing
from harness.cases.case import substitute
from harness.cases.input_class import InputClass
from harness.cases.tensors import input_values, named_outputs
from harness.judge.comparators import compare
from harness.judge.reference import from_oracle
from harness.judge.reference_source import Oracle
from harness.suite.loading import Suites
from impl.optim import AdamW
from suites.optim.ops import adamw
from suites.optim.running import run_program
from tests.support.cases import make_case


class RestartsItsCount(AdamW):
    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)
        for state in self.state.values():
            state["step"] = 0


class RoundsMomentsOnLoading(AdamW):
    load_state_dict = torch.optim.Optimizer.load_state_dict

    def update(self, weight, grad, state, group):
        state.update({name: state[name].to(weight.dtype) for name in self.moments(group)})
        super().update(weight, grad, state, group)


class TakesMissingForZero(AdamW):
    def step(self):
        for param in self.state:
            param.grad = torch.zeros_like(param) if param.grad is None else param.grad
        super().step()


class ForgetsTheMaximum(AdamW):
    def update(self, weight, grad, state, group):
        super().update(weight, grad, state, {**group, "amsgrad": False})


class KeepsTheFirstRate(AdamW):
    def update(self, weight, grad, state, group):
        super().update(weight, grad, state, {**group, "lr": state.setdefault("lr", group["lr"])})


class SharesBetasBetweenGroups(AdamW):
    def update(self, weight, grad, state, group):
        super().update(weight, grad, state, {**group, "betas": self.defaults["betas"]})


class SkipsAGradientThatItHasSeen(AdamW):
    def update(self, weight, grad, state, group):
        if state.get("seen") is not grad:
            super().update(weight, grad, state, group)
        state["seen"] = grad


class DividesByTheGradient(AdamW):
    def update(self, weight, grad, state, group):
        super().update(weight, grad * (grad / grad), state, group)


def is_right(kind, name):
    chosen, verdicts = InputClass(kind=name), []
    for args in drawing.draw(adamw.classes.get(chosen.kind, adamw.cases), 0, 3):
        case = make_case(adamw, chosen, args, 0)
        values = input_values(case)
        done = run_program(kind, **substitute(args, lambda path, _, values=values: values[path].clone()))()
        expected = from_oracle(
            adamw, case.given(done.defaults), values, Oracle(adamw, Suites((), {}, ()))
        ).expected["forward"]
        for output, actual in named_outputs(done).items():
            verdicts.append(compare(output, actual, expected[output]).state == "right")
    return all(verdicts)


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        (RestartsItsCount, "save and resume"),
        (RoundsMomentsOnLoading, "small float16 gradients and a resume"),
        (TakesMissingForZero, "a gradient missing for a while"),
        (ForgetsTheMaximum, "amsgrad"),
        (KeepsTheFirstRate, "a changed learning rate"),
        (SharesBetasBetweenGroups, "parameter groups"),
        (SkipsAGradientThatItHasSeen, "a reused gradient buffer"),
        (DividesByTheGradient, "an element whose gradient is always 0"),
    ],
)
def test_a_fault_shows_in_its_own_class(kind, name):
    assert is_right(kind, "")
    assert is_right(AdamW, name)
    assert not is_right(kind, name)
