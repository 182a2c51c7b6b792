"""Runs a small case stacked until a tensor passes 2**31 elements, where 32-bit addressing breaks."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from harness.cases.case import Case, substitute
from harness.cases.tensors import Tensors, named_outputs
from harness.report.model import State
from harness.worker.call_trace import TRACE
from harness.worker.calls import input_gradients, record_error, with_autograd
from harness.worker.outcome import Failure, Outcome
from harness.worker.session import Session

ELEMENTS = 2**31


def run_deep(session: Session, case: Case, inputs: Tensors, upstream: Tensors) -> Outcome:
    """Each result comes back as its least and its greatest value over the copies, stacked."""
    op = session.suites.ops[case.op]
    assert op.deep
    TRACE.reset(case.config)
    names = op.deep.stacked
    copies = 1
    largest = 0

    def small() -> Tensors:
        return {path: tensor.to(session.device, copy=True) for path, tensor in inputs.items()}

    def stacked(tensor: Tensor) -> Tensor:
        return tensor.to(session.device).expand(copies, *tensor.shape).flatten(0, 1).contiguous()

    def extremes(result: Any, observe: Callable[..., Any] | None = None) -> Tensors:
        def end(reduce: Callable[..., Tensor]) -> Tensors:
            one = tree_map_only(
                Tensor, lambda t: reduce(t.detach().as_subclass(Tensor).unflatten(0, (copies, -1)), 0), result
            )
            args = substitute(case.args, lambda path, _: inputs[path].to(session.device))
            return named_outputs(observe(one, **args) if observe else one)

        least = end(torch.amin)
        greatest = end(torch.amax)
        return {name: torch.stack([least[name], greatest[name]]).cpu() for name in least}

    outcome = Outcome()
    running = outcome.forward
    try:
        results = named_outputs(session.prepare(case, small())())  # One may be far larger than any input.
        largest = max(tensor.numel() for tensor in (*(inputs[name] for name in names), *results.values()))
        copies = ELEMENTS // largest + 3
        placed = {path: stacked(t) if path in names else t for path, t in small().items()}
        passed, leaves = with_autograd(session, case, placed)
        result = session.prepare(case, passed)()
        running.tensors = extremes(result, op.observe)
        running.state = State.RETURNED
        if upstream and leaves:
            running = outcome.backward
            gradients = {name: stacked(tensor) for name, tensor in upstream.items()}
            found = input_gradients(named_outputs(result), gradients, leaves)
            running.tensors = extremes({name: tensor for name, tensor in found.items() if name in names})
            running.state = State.RETURNED
    except torch.OutOfMemoryError:
        running.state = State.GAP
        running.failure = Failure(State.GAP, f"{copies * largest:,} elements a tensor do not fit this card")
    except Exception as error:
        record_error(session, running, error)
    return outcome
