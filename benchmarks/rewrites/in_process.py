"""The ordinary search over two plain functions, with no worker and no guard. It is far quicker."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from harness import Op
from harness.cases.case import Case, substitute
from harness.cases.tensors import (
    arranged,
    differentiable,
    gradient_layouts,
    gradient_values,
    input_layouts,
    named_outputs,
)
from harness.model.finding import Finding
from harness.model.states import State
from harness.search.op_result import summarise
from harness.search.op_search import OpSearch
from harness.search.runner import Runner
from harness.search.seeds.drawn import DrawnSeeds
from harness.suite.loading import Suites
from harness.worker.calls import input_gradients
from harness.worker.messages import RunRequest
from harness.worker.outcome import Failure, Outcome, PassResult

Function = Callable[..., Any]


class Functions:
    """An `Executor` whose releases are functions."""

    device = "cpu"
    architecture = ""

    def __init__(self, op: Op, functions: Sequence[Function]) -> None:
        self.op = op
        self.functions = functions
        self.sides = range(len(functions))

    def hangs(self, op: str) -> int:
        return 0

    def history(self, side: int) -> Sequence[RunRequest]:
        return []

    def restart(self) -> None:
        """The functions keep no state."""

    def run(self, sides: Sequence[int], request: RunRequest, reuse: bool = False) -> list[Outcome]:
        case = request.case.case()
        return [self._outcome(self.functions[side], case, request) for side in sides]

    def _outcome(self, function: Function, case: Case, request: RunRequest) -> Outcome:
        try:
            return self._call(function, case, request)
        except Exception as error:
            state = State.REFUSED if isinstance(error, ValueError) else State.RAISED
            return Outcome(PassResult.failed(Failure(state, str(error))))

    def _call(self, function: Function, case: Case, request: RunRequest) -> Outcome:
        inputs = arranged(request.inputs, input_layouts(self.op, case))
        leaves = {path: inputs[path].requires_grad_() for path in differentiable(case)}
        state = torch.default_generator.manual_seed(case.seed + request.draw).get_state()
        outputs = named_outputs(function(**substitute(case.args, lambda path, _: inputs[path])))
        outcome = Outcome(
            PassResult(State.RETURNED, tensors={name: t.detach() for name, t in outputs.items()})
        )
        outcome.drew_random = not torch.equal(state, torch.get_rng_state())
        upstream = request.upstream
        if upstream is None:
            upstream = {
                name: gradient_values(case, name, t) for name, t in outputs.items() if t.requires_grad
            }
        if upstream and leaves:
            fitted = {name: tensor.to(outputs[name].dtype) for name, tensor in upstream.items()}
            gradients = input_gradients(outputs, arranged(fitted, gradient_layouts(case, fitted)), leaves)
            outcome.backward = PassResult(State.RETURNED, tensors=gradients)
            outcome.upstream = list(upstream)
        return outcome


def findings(op: Op, old: Function, new: Function, seed: int = 0, cases: int = 2) -> Sequence[Finding]:
    suites = Suites((), {op.name: op}, ())
    search = OpSearch(Runner(DrawnSeeds(suites, op, seed, cases), Functions(op, [old, new])))
    for _ in search.steps():
        pass
    return summarise(search).findings
