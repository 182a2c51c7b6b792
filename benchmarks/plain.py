"""Calls a release as its own tests would: in the process that imported it, with no guard of any kind."""

import contextlib

import torch

from harness.cases.case import Case, substitute
from harness.cases.tensors import Tensors, gradient_values, input_values, named_outputs
from harness.explain.standalone import interpret_triton
from harness.suite.binding import Unsupported
from harness.suite.loading import load_suites
from harness.targets.release import Release
from harness.worker import importing
from harness.worker.calls import input_gradients, with_autograd
from harness.worker.session import Session


def imported(release: Release, stock_interpreter: bool = False) -> Session:
    """Once in a process."""
    torch.set_num_threads(1)
    if stock_interpreter:
        interpret_triton()
    from harness.worker import autotuning
    from harness.worker.interpreter import launch

    autotuning.install(interpreted=True)
    if not stock_interpreter:
        launch.install()
    suites = load_suites()
    package = suites.package(release.package)
    importing.prefer(release.root, release.module, on_path=True)
    for shim in (shim for shim in package.shims if shim.before_import):
        shim.apply()
    importing.import_proven(release.root, release.module, ())
    for shim in (shim for shim in package.shims if not shim.before_import):
        with contextlib.suppress(Unsupported):
            shim.apply()
    return Session(suites, package, release.root, release.module, "cpu", "")


def call(session: Session, case: Case) -> dict[str, Tensors]:
    """The outputs and the inputs' gradients, by aspect."""
    op, gradients = session.suites.ops[case.op], Tensors()
    passed, leaves = with_autograd(session, case, input_values(case))
    with session.form(case):
        result = session.prepare(case, passed)()
        if op.observe:
            result = op.observe(result, **substitute(case.args, lambda path, _: passed[path]))
        outputs = named_outputs(result)
        forward = {name: tensor.detach().clone() for name, tensor in outputs.items()}
        upstream = {name: gradient_values(case, name, t) for name, t in outputs.items() if t.requires_grad}
        if leaves and upstream:
            gradients = input_gradients(outputs, upstream, leaves)
    return {"forward": forward, "backward": gradients}
