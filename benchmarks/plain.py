"""Calls a release as its own tests would: in the process that imported it, with no guard of any kind."""

import torch

from harness.cases.case import Case, substitute
from harness.cases.tensors import Tensors, gradient_values, input_values, named_outputs
from harness.device import cards
from harness.suite.loading import load_suites
from harness.targets.release import Release
from harness.worker.calls import input_gradients, with_autograd
from harness.worker.messages import Setup, WorkerOptions
from harness.worker.session import Session
from harness.worker.startup import start_session


def imported(release: Release, device: str = "cpu") -> Session:
    """Once in a process."""
    torch.set_num_threads(1)
    setup = Setup(
        release.package,
        device,
        cards.DEFAULT,
        release.wants_cuda,
        str(release.root),
        release.module,
        True,
        (),
        WorkerOptions(),
    )
    session, _ = start_session(setup, load_suites())
    return session


def call(session: Session, case: Case) -> dict[str, Tensors]:
    """The outputs and the inputs' gradients, by aspect."""
    op, gradients = session.suites.ops[case.op], Tensors()
    passed, leaves = with_autograd(
        session, case, {path: each.to(session.tensor_device) for path, each in input_values(case).items()}
    )
    with session.form(case):
        result = session.prepare(case, passed)()
        if op.observe:
            result = op.observe(result, **substitute(case.args, lambda path, _: passed[path]))
        outputs = named_outputs(result)
    forward = {name: tensor.detach().to("cpu", copy=True) for name, tensor in outputs.items()}
    upstream = {
        name: gradient_values(case, name, t).to(t.device) for name, t in outputs.items() if t.requires_grad
    }
    if leaves and upstream:
        with session.form(case):
            gradients = input_gradients(outputs, upstream, leaves)
    return {"forward": forward, "backward": {name: each.cpu() for name, each in gradients.items()}}
