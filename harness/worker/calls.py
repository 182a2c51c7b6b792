"""Runs one case under guard: forward, then backward."""

import contextlib
import dataclasses
import random
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from harness.cases import modes
from harness.cases.case import CALL, Case, substitute
from harness.cases.input_class import InputClass
from harness.cases.layouts import Layout
from harness.cases.parts import holds_floats
from harness.cases.tensors import (
    Tensors,
    all_layouts,
    arranged,
    differentiable,
    gradient_layouts,
    gradient_values,
    input_values,
    may_overwrite,
    named_outputs,
)
from harness.cases.values import OTHER
from harness.model.states import Fault, State
from harness.recording.model import invocation_of
from harness.recording.ops import op_of
from harness.suite.binding import Defaulted, Unsupported
from harness.worker import execution_modes, settings
from harness.worker.call_trace import TRACE
from harness.worker.comparison_log import ComparisonLog
from harness.worker.failures import classify
from harness.worker.gradient_sums import GradientSums
from harness.worker.guards import AllocatorGuards, Guards, HookGuards
from harness.worker.input_writes import Given, snapshots_of
from harness.worker.line_coverage import COVERAGE
from harness.worker.messages import RunRequest
from harness.worker.option_watch import OptionWatch
from harness.worker.outcome import Failure, Outcome, PassResult
from harness.worker.session import Session
from harness.worker.wire import Packed


def run_case(
    session: Session, request: RunRequest, forward_done: Callable[[Outcome], None] = lambda _: None
) -> Outcome:
    case = request.case.case()
    op = op_of(session.suites, case)
    on_host = invocation_of(case.args).on_host if CALL in case.args else []
    guards: Guards = HookGuards(session.device, request.poison, bool(on_host))
    if session.emulator:
        guards = AllocatorGuards(session.emulator, request.poison, bool(on_host))
    outcome = Outcome()
    COVERAGE.take()  # What extensions did for an earlier request is not this case's.
    TRACE.reset(case.config)
    TRACE.work_left = request.most_work
    TRACE.undefined_lanes = request.poison.lanes
    TRACE.comparisons = ComparisonLog(session.root, session.owns) if request.logs_comparisons else None
    session.seed(case.seed + request.draw, is_recorded=CALL in case.args)

    devices = {path: "cpu" if path in on_host else session.tensor_device for path in request.inputs}
    inputs = _place(request.inputs, all_layouts(op, case), devices, guards, "`{}`")
    given = [Given(path, f"`{path}`", tensor, may_overwrite(op, path)) for path, tensor in inputs.items()]
    passed, leaves = with_autograd(session, case, inputs)
    sums = GradientSums(passed)
    outputs: Tensors = {}
    generators = _generator_states(session)
    options = OptionWatch(session.owns, case.input_class.option)
    with _observed(session, outcome.forward, guards, given), session.form(case):
        result = _forward(session, case, passed, request.inputs, guards, options)
        if isinstance(result, Defaulted):
            left_out = {name: value for name, value in result.defaults.items() if name not in case.args}
            outcome.packed_defaults = Packed(left_out)
            result = result.result
        if op.observe:
            args = case.given(outcome.defaults).args
            result = op.observe(result, **substitute(args, lambda path, _: passed[path]))
        outputs = named_outputs(result)
        outcome.forward.tensors = _copies(outputs)
        outcome.forward.strided = [name for name, each in outputs.items() if not each.is_contiguous()]
        outcome.forward.aliases = _shared(outputs, inputs)
        outcome.drew_random = _generator_states(session) != generators
    note_trace(session, outcome)
    outcome.options = list(dict.fromkeys(options.seen))
    if op.racy:
        outcome.forward.faults.pop(Fault.RACE, None)

    if outcome.forward.state is not State.RETURNED or not leaves:
        return outcome
    upstream = _fitted(case, outputs, request.upstream)
    if not upstream:
        return outcome
    outcome.upstream = list(upstream)
    forward_done(outcome)
    sums.watch(outputs)
    name = "the gradient of `{}`"
    devices = {key: outputs[key].device.type for key in upstream}
    gradients = _place(upstream, gradient_layouts(case, upstream), devices, guards, name)
    given += [
        Given("gradient", name.format(key), each, "gradient" in op.overwrites)
        for key, each in gradients.items()
    ]
    with _observed(session, outcome.backward, guards, given), session.form(case):
        with guards.watching(), session.tracing():
            found = input_gradients(outputs, gradients, leaves)
        outcome.backward.tensors = _copies(found)
        outcome.gradient_terms = sums.terms
    note_trace(session, outcome)
    return outcome


def _generator_states(session: Session) -> list[object]:
    states: list[object] = [random.getstate(), torch.get_rng_state().numpy().tobytes()]
    if session.tensor_device == "cuda":
        states.append(torch.cuda.get_rng_state().numpy().tobytes())
    return states


def _place(
    values: Tensors, layouts: Mapping[str, Layout], devices: Mapping[str, str], guards: Guards, name: str
) -> Tensors:
    laid_out = arranged(values, layouts, guards.gap_value)
    return {key: guards.protect(name.format(key), tensor, devices[key]) for key, tensor in laid_out.items()}


def _forward(
    session: Session, case: Case, passed: Tensors, values: Tensors, guards: Guards, options: OptionWatch
) -> Any:
    call_in_mode = execution_modes.CALLS.get(case.input_class.mode)
    if call_in_mode:
        # Without the hooks, under which torch.compile would do nothing and a capture would fail.
        return call_in_mode(lambda: session.prepare(case, passed), passed, session)
    others = _other_values(session, case, values) if case.input_class.mode == modes.INTERLEAVED else None
    with guards.watching(), session.tracing(options):
        result = session.prepare(case, passed)()
        if others is not None:  # A second call, before the first one's results and saved state are used.
            session.prepare(case, others)()
    options.check()
    return result


def _other_values(session: Session, case: Case, inputs: Tensors) -> Tensors:
    if CALL in case.args:  # What held of a recorded call's values must hold of these too.
        others = input_values(dataclasses.replace(case, input_class=InputClass(values=OTHER)))
    else:
        others = {path: t.roll(1) * 0.5 if t.is_floating_point() else t.clone() for path, t in inputs.items()}
    passed, _ = with_autograd(
        session, case, {path: t.to(session.tensor_device) for path, t in others.items()}
    )
    return passed


class _NonLeaf(torch.autograd.Function):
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
    op = op_of(session.suites, case)
    leaves = {path: inputs[path].requires_grad_() for path in differentiable(case)}
    writable = {path: _NonLeaf.apply(leaf) for path, leaf in leaves.items() if may_overwrite(op, path)}
    return inputs | writable, leaves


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


def _fitted(case: Case, outputs: Tensors, upstream: Tensors | None) -> Tensors:
    """The upstream gradients in the outputs' dtypes; none if an output is missing or misshapen."""
    if upstream is None:
        upstream = {name: gradient_values(case, name, t) for name, t in outputs.items() if t.requires_grad}
    if any(name not in outputs or outputs[name].shape != t.shape for name, t in upstream.items()):
        return {}
    return {name: tensor.to(outputs[name].dtype) for name, tensor in upstream.items()}


def _copies(tensors: Tensors) -> Tensors:
    return {name: t.detach().as_subclass(torch.Tensor).to("cpu", copy=True) for name, t in tensors.items()}


def _shared(outputs: Tensors, inputs: Tensors) -> list[str]:
    floats = [tensor for tensor in outputs.values() if holds_floats(tensor) and tensor.numel()]
    addresses = {tensor.untyped_storage().data_ptr() for tensor in floats}
    return [path for path, tensor in inputs.items() if tensor.untyped_storage().data_ptr() in addresses]


def note_trace(session: Session, outcome: Outcome) -> None:
    outcome.ran = session.ran()
    outcome.configs = TRACE.configs
    outcome.emulated = TRACE.emulated
    outcome.kept_eager = TRACE.kept_eager
    outcome.tiles = sorted(TRACE.tiles)
    outcome.gradient_stops = TRACE.gradient_stops
    outcome.used_tf32 = TRACE.used_tf32
    outcome.rounds_to = sorted(TRACE.rounds_to)
    outcome.was_too_costly = TRACE.work_left < 0


def record_error(session: Session, result: PassResult, error: BaseException) -> None:
    failure = classify(error, session)
    if session.needs_restart():
        failure = Failure(State.CRASHED, failure.message, failure.exception)
    result.state = failure.state
    result.failure = failure
    result.tensors = {}


@contextlib.contextmanager
def _observed(session: Session, result: PassResult, guards: Guards, given: list[Given]) -> Iterator[None]:
    """Record in `result` how the body ended and which memory it touched."""
    snapshots = snapshots_of(given)
    session.synchronise()  # The release may use another stream than the one that fills its inputs.
    usual_settings = settings.snapshot()
    result.state = State.RETURNED
    TRACE.faults = result.faults
    COVERAGE.take()
    try:
        yield
        session.synchronise()
    except (Exception, SystemExit) as error:
        record_error(session, result, error)
        if result.state is State.CRASHED:
            return
    result.marks = COVERAGE.take()
    result.comparisons = TRACE.comparisons.take() if TRACE.comparisons else []
    altered = settings.changes(usual_settings)
    if altered:
        result.faults.setdefault(Fault.CHANGES_SETTINGS, "; ".join(altered))
        settings.restore(usual_settings)  # Later cases, of other ops too, must not suffer for it.
    breached = guards.breached()
    if breached:
        result.faults.setdefault(Fault.WRITES_OUTSIDE, f"beside {breached}")
    for snapshot in snapshots:
        snapshot.note_writes(result)
