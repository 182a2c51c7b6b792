"""Runs one case under guard: forward, then backward."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch

from harness.cases import modes
from harness.cases.case import Case, substitute
from harness.cases.tensors import (
    Tensors,
    arranged,
    differentiable,
    gradient_layouts,
    gradient_values,
    input_layouts,
    may_overwrite,
    named_outputs,
)
from harness.suite.binding import Defaulted, Unsupported
from harness.worker import circumstances, settings
from harness.worker.guards import Guards, storage_bytes
from harness.worker.outcome import CHANGES_SETTINGS, OVERWRITES, WRITES_OUTSIDE, Outcome, Pass
from harness.worker.session import Session
from harness.worker.watch import WATCH


class _Inlet(torch.autograd.Function):
    """The same memory as a tensor that is no leaf, since autograd forbids in-place work on leaves."""

    @staticmethod
    def forward(_: Any, leaf: torch.Tensor) -> torch.Tensor:
        return leaf.new_empty(0).set_(
            leaf.untyped_storage(), leaf.storage_offset(), leaf.shape, leaf.stride()
        )

    @staticmethod
    def backward(_: Any, gradient: torch.Tensor) -> torch.Tensor:
        return gradient


def with_autograd(session: Session, case: Case, inputs: Tensors) -> tuple[Tensors, Tensors]:
    """The tensors to pass, and the leaves whose gradients are wanted."""
    op = session.suites.ops[case.op]
    leaves = {path: inputs[path].requires_grad_() for path in differentiable(case)}
    inlets = {path: _Inlet.apply(leaf) for path, leaf in leaves.items() if may_overwrite(op, path)}
    return {**inputs, **inlets}, leaves


def input_gradients(outputs: Tensors, upstream: Tensors, leaves: Tensors, keep: bool = False) -> Tensors:
    """An input that the outputs do not depend on has a gradient of zero."""
    names = [name for name in upstream if name in outputs and outputs[name].requires_grad]
    if not names:
        raise Unsupported("its result carries no gradient")
    found = torch.autograd.grad(
        [outputs[name] for name in names],
        list(leaves.values()),
        [upstream[name] for name in names],
        retain_graph=keep,
        materialize_grads=True,
    )
    return dict(zip(leaves, found, strict=True))


def run_case(
    session: Session,
    case: Case,
    inputs: Tensors,
    upstream: Tensors | None,
    poison: tuple[int, int],
    forward_done: Callable[[Outcome], None],
) -> Outcome:
    """`upstream` is None for an op without an oracle, whose outputs' shapes nobody knows beforehand."""
    op = session.suites.ops[case.op]
    outcome, guards = Outcome(), Guards(session.device, *poison)
    WATCH.reset(case.config)

    def place(values: Tensors, layouts: Any, prefix: str = "") -> Tensors:
        laid_out = arranged(values, layouts, guards.gap_value)
        return {name: guards.protect(f"{prefix}`{name}`", tensor) for name, tensor in laid_out.items()}

    placed = place(inputs, input_layouts(op, case))
    watched = {f"`{path}`": (tensor, may_overwrite(op, path)) for path, tensor in placed.items()}
    passed, leaves = with_autograd(session, case, placed)
    outputs: Tensors = {}
    with _observed(session, outcome.forward, guards, watched), session.form(case):
        if circumstance := circumstances.CALLS.get(case.input_class.mode):
            # Without the hooks, under which torch.compile would do nothing and a capture would fail.
            result = circumstance(lambda: session.prepare(case, passed), passed, session.device)
        else:
            with guards.watching(), session.tracing():
                result = session.prepare(case, passed)()
                if case.input_class.mode == modes.INTERLEAVED:
                    _call_again(session, case, inputs)
        if isinstance(result, Defaulted):
            outcome.defaults = {name: v for name, v in result.defaults.items() if name not in case.args}
            result = result.result
        if op.observe:
            args = case.given(outcome.defaults).args
            result = op.observe(result, **substitute(args, lambda path, _: passed[path]))
        outputs = named_outputs(result)
        outcome.forward.tensors = {name: _copy(tensor) for name, tensor in outputs.items()}
        outcome.forward.aliases = _shared(outputs, placed)

    if outcome.forward.state == "returned" and leaves and upstream != {}:
        forward_done(_noted(session, outcome))
        upstream = _fitted(case, outputs, upstream)
        if upstream:
            gradients = place(upstream, gradient_layouts(case, upstream), "the gradient of ")
            allowed = "gradient" in op.overwrites
            watched |= {f"the gradient of `{name}`": (tensor, allowed) for name, tensor in gradients.items()}
            with _observed(session, outcome.backward, guards, watched), session.form(case):
                with guards.watching(), session.tracing():
                    found = input_gradients(outputs, gradients, leaves)
                outcome.backward.tensors = {name: _copy(tensor) for name, tensor in found.items()}
    return _noted(session, outcome)


def _fitted(case: Case, outputs: Tensors, upstream: Tensors | None) -> Tensors:
    """The upstream gradients in the outputs' dtypes; none if an output is missing or misshapen."""
    if upstream is None:
        upstream = {name: gradient_values(case, name, t) for name, t in outputs.items() if t.requires_grad}
    if any(name not in outputs or outputs[name].shape != t.shape for name, t in upstream.items()):
        return {}
    return {name: tensor.to(outputs[name].dtype) for name, tensor in upstream.items()}


def _call_again(session: Session, case: Case, inputs: Tensors) -> None:
    """A second call on other values, before the first one's results and saved state are used."""
    others = {
        path: (values.roll(1) * 0.5 if values.is_floating_point() else values.clone()).to(session.device)
        for path, values in inputs.items()
    }
    session.prepare(case, with_autograd(session, case, others)[0])()


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().as_subclass(torch.Tensor).to("cpu", copy=True)


def _shared(outputs: Tensors, inputs: Tensors) -> list[str]:
    addresses = {
        t.untyped_storage().data_ptr() for t in outputs.values() if t.is_floating_point() and t.numel()
    }
    return [path for path, tensor in inputs.items() if tensor.untyped_storage().data_ptr() in addresses]


def _noted(session: Session, outcome: Outcome) -> Outcome:
    return dataclasses.replace(
        outcome,
        ran=session.ran(),
        configs=WATCH.configs,
        interpreted=WATCH.interpreted,
        kept_eager=WATCH.kept_eager,
    )


@contextlib.contextmanager
def _observed(
    session: Session, half: Pass, guards: Guards, watched: dict[str, tuple[torch.Tensor, bool]]
) -> Iterator[None]:
    """Record in `half` how the body ended and which memory it touched."""
    before = {name: storage_bytes(tensor).clone() for name, (tensor, _) in watched.items()}
    half.state, usual = "returned", settings.snapshot()
    WATCH.faults = half.faults
    try:
        yield
        session.synchronise()
    except (Exception, SystemExit) as error:
        half.state, half.message = session.classify(error)
        half.tensors = {}
        if session.spoilt():
            half.state = "crashed"
            return
    if altered := settings.changes(usual):
        half.faults.setdefault(CHANGES_SETTINGS, "; ".join(altered))
        settings.restore(usual)  # Later cases, of other ops too, must not suffer for it.
    if name := guards.breached():
        half.faults.setdefault(WRITES_OUTSIDE, f"beside {name}")
    for name, (tensor, may_change) in watched.items():
        now = storage_bytes(tensor)
        if now.shape != before[name].shape or torch.equal(now, before[name]):
            continue
        changed = (now != before[name]).view(-1, tensor.element_size()).any(1)
        inside = torch.zeros_like(changed)
        inside.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).fill_(True)
        if bool((changed & ~inside).any()):
            half.faults.setdefault(WRITES_OUTSIDE, f"between the elements of {name}")
        if bool((changed & inside).any()) and not may_change:
            half.faults.setdefault(OVERWRITES, name)
