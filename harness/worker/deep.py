"""Runs a small case stacked until a tensor passes 2**31 elements, where 32-bit addressing breaks."""

import torch

from harness.cases.case import Case
from harness.cases.tensors import Tensors, named_outputs
from harness.worker.calls import input_gradients, with_autograd
from harness.worker.outcome import Outcome
from harness.worker.session import Session
from harness.worker.watch import WATCH

ELEMENTS = 2**31


def run_deep(session: Session, case: Case, inputs: Tensors, upstream: Tensors) -> Outcome:
    """Each result comes back as its least and its greatest value over the copies, stacked."""
    deep = session.suites.ops[case.op].deep
    assert deep
    WATCH.reset(case.config)
    largest = max(tensor.numel() for tensor in (*(inputs[name] for name in deep.stacked), *upstream.values()))
    copies = ELEMENTS // largest + 3

    def stacked(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(session.device).expand(copies, *tensor.shape).flatten(0, 1).contiguous()

    def extremes(tensor: torch.Tensor) -> torch.Tensor:
        tiles = tensor.detach().as_subclass(torch.Tensor).unflatten(0, (copies, -1))
        return torch.stack([tiles.amin(0), tiles.amax(0)]).cpu()

    outcome = Outcome()
    half = outcome.forward
    try:
        placed = {
            path: stacked(t) if path in deep.stacked else t.to(session.device) for path, t in inputs.items()
        }
        passed, leaves = with_autograd(session, case, placed)
        outputs = named_outputs(session.prepare(case, passed)())
        half.tensors, half.state = {name: extremes(tensor) for name, tensor in outputs.items()}, "returned"
        if upstream and leaves:
            half = outcome.backward
            found = input_gradients(
                outputs, {name: stacked(tensor) for name, tensor in upstream.items()}, leaves
            )
            half.tensors = {name: extremes(tensor) for name, tensor in found.items() if name in deep.stacked}
            half.state = "returned"
    except torch.OutOfMemoryError:
        half.state, half.message = "gap", f"{copies * largest:,} elements a tensor do not fit this card"
    except Exception as error:
        half.state, half.message = session.classify(error)
        half.state = "crashed" if session.spoilt() else half.state
    return outcome
