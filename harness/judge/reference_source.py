"""Where a reference's values come from: the op's oracle, or else a release."""

import threading
from dataclasses import dataclass
from typing import Protocol

import torch

from harness.cases.case import Case, substitute
from harness.cases.parts import holds_floats
from harness.cases.tensors import (
    Tensors,
    arranged,
    differentiable,
    gradient_layouts,
    gradient_values,
    input_layouts,
    named_outputs,
)
from harness.suite.loading import Suites, suite_mistake
from harness.suite.op import Op
from harness.worker.outcome import Outcome

TORCH_LOCK = threading.Lock()
"""Held while an oracle runs. Ops are searched on several threads, and share torch's generator and modules."""


@dataclass(frozen=True)
class Evaluation:
    """The results of one call, by aspect and then by name."""

    tensors: dict[str, Tensors]
    upstream: Tensors
    drew_random: bool = False


class ReferenceSource(Protocol):
    def widened(self, dtype: torch.dtype) -> torch.dtype:
        """The dtype in which it is asked for the truth."""

    def evaluate(
        self, case: Case, inputs: Tensors, upstream: Tensors | None, draw: int = 0
    ) -> Evaluation | None:
        """None if it cannot. Without `upstream`, the case's own gradients are drawn; `{}` asks for none."""


@dataclass(frozen=True)
class Oracle:
    op: Op
    suites: Suites

    def widened(self, dtype: torch.dtype) -> torch.dtype:
        return torch.float64

    def evaluate(
        self, case: Case, inputs: Tensors, upstream: Tensors | None, draw: int = 0
    ) -> Evaluation | None:
        try:
            with TORCH_LOCK:
                return self._call(case, inputs, upstream, draw)
        except Exception as error:
            narrow = any(t.is_floating_point() and t.dtype != torch.float64 for t in inputs.values())
            if narrow and isinstance(error, RuntimeError):
                return None  # torch lacks some half-precision operators on the CPU.
            raise suite_mistake(error, self.suites.paths) from error

    def _call(self, case: Case, inputs: Tensors, upstream: Tensors | None, draw: int) -> Evaluation:
        op = self.op
        assert op.oracle
        tensors = arranged(inputs, input_layouts(op, case))
        leaves = {path: tensors[path].requires_grad_() for path in differentiable(case)}
        args = substitute(case.args, lambda path, _: tensors[path])
        generator = torch.default_generator.manual_seed(case.seed + draw)
        state = generator.get_state()
        result = op.oracle(**args)
        if op.observe:
            result = op.observe(result, **args)
        outputs = named_outputs(result)
        drew_random = not torch.equal(state, generator.get_state())

        if upstream is None:
            upstream = {
                name: gradient_values(case, name, t) for name, t in outputs.items() if t.requires_grad
            }
        gradients: Tensors = {}
        if upstream and leaves:
            given = arranged(upstream, gradient_layouts(case, upstream))
            found = torch.autograd.grad(
                [outputs[name] for name in given],
                list(leaves.values()),
                [tensor.to(outputs[name].dtype) for name, tensor in given.items()],
                materialize_grads=True,
            )
            gradients = dict(zip(leaves, found, strict=True))
        forward = {name: tensor.detach() for name, tensor in outputs.items()}
        return Evaluation({"forward": forward, "backward": gradients}, upstream, drew_random)


def evaluation_of(outcome: Outcome, case: Case) -> Evaluation:
    outputs = outcome.forward.tensors
    upstream = {name: gradient_values(case, name, outputs[name]) for name in outcome.upstream}
    return Evaluation(
        {"forward": outputs, "backward": outcome.backward.tensors}, upstream, outcome.drew_random
    )


def widened(tensors: Tensors, source: ReferenceSource) -> Tensors:
    def wide(tensor: torch.Tensor) -> torch.Tensor:
        dtype = source.widened(tensor.dtype.to_real())
        return tensor.to(dtype.to_complex() if tensor.is_complex() else dtype)

    return {name: wide(t) if holds_floats(t) else t for name, t in tensors.items()}
