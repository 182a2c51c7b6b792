"""Runs a small case stacked many times: past a threshold, or past the 2**31 elements of 32-bit offsets."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from harness.cases.case import Case, substitute
from harness.cases.tensors import Tensors, named_outputs
from harness.model.states import Fault, State
from harness.worker.call_trace import TRACE
from harness.worker.calls import input_gradients, note_trace, record_error, with_autograd
from harness.worker.line_coverage import COVERAGE
from harness.worker.messages import RunRequest
from harness.worker.outcome import Failure, Outcome, PassResult
from harness.worker.session import Session

ELEMENTS = 2**31


def copies_past_the_limit(session: Session, case: Case, inputs: Tensors) -> int:
    """It runs the small case, since a result may be far larger than any input."""
    deep = session.suites.ops[case.op].deep
    assert deep
    small = {path: tensor.to(session.tensor_device, copy=True) for path, tensor in inputs.items()}
    results = named_outputs(session.prepare(case, small)())
    largest = max(tensor.numel() for tensor in (*(inputs[name] for name in deep.stacked), *results.values()))
    return ELEMENTS // largest + 3


def run_deep(session: Session, request: RunRequest) -> Outcome:
    """Each result comes back as its least and its greatest value over the copies, stacked."""
    case = request.case.case()
    inputs = request.inputs
    op = session.suites.ops[case.op]
    assert op.deep
    TRACE.reset(case.config)
    TRACE.work_left = request.most_work
    names = op.deep.stacked
    copies = case.copies

    def stacked(tensor: Tensor) -> Tensor:
        return tensor.to(session.tensor_device).expand(copies, *tensor.shape).flatten(0, 1).contiguous()

    def extremes(result: Any, observe: Callable[..., Any] | None = None) -> Tensors:
        def end(reduce: Callable[..., Tensor]) -> Tensors:
            one = tree_map_only(
                Tensor, lambda t: reduce(t.detach().as_subclass(Tensor).unflatten(0, (copies, -1)), 0), result
            )
            args = substitute(case.args, lambda path, _: inputs[path].to(session.tensor_device))
            return named_outputs(observe(one, **args) if observe else one)

        least = end(torch.amin)
        greatest = end(torch.amax)
        return {name: torch.stack([least[name], greatest[name]]).cpu() for name in least}

    outcome = Outcome()
    running = outcome.forward
    try:
        copies = copies or copies_past_the_limit(session, case, inputs)
        placed = {
            path: stacked(tensor) if path in names else tensor.to(session.tensor_device, copy=True)
            for path, tensor in inputs.items()
        }
        passed, leaves = with_autograd(session, case, placed)
        with _noted(session, running):
            result = session.prepare(case, passed)()
        running.tensors = extremes(result, op.observe)
        if request.upstream and leaves:
            running = outcome.backward
            gradients = {name: stacked(tensor) for name, tensor in request.upstream.items()}
            with _noted(session, running):
                found = input_gradients(named_outputs(result), gradients, leaves)
            running.tensors = extremes({name: tensor for name, tensor in found.items() if name in names})
    except torch.OutOfMemoryError:
        running.state = State.GAP
        running.failure = Failure(State.GAP, f"{copies:,} copies of its case do not fit this card")
    except Exception as error:
        record_error(session, running, error)
    if op.racy:
        outcome.forward.faults.pop(Fault.RACE, None)
    note_trace(session, outcome)
    return outcome


@contextlib.contextmanager
def _noted(session: Session, result: PassResult) -> Iterator[None]:
    TRACE.faults = result.faults
    COVERAGE.take()
    with session.tracing():
        yield
    result.marks = COVERAGE.take()
    result.state = State.RETURNED
