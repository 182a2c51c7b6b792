"""Runs a case of over 2^31 elements with no memory, to see whether its addresses and its grids hold.

Large tensors are address space that is never touched. torch's operators on them are skipped, and of each
kernel only the programs at the corners of the grid run. Every value is zero, so no result means anything.
"""

import dataclasses
import math
import mmap
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from harness.cases.case import Case, specs, substitute
from harness.cases.input_class import ONE_LONG_SIZE
from harness.cases.layouts import INPUT_LAYOUTS
from harness.cases.meta import without_importing_dynamo
from harness.cases.tensors import Tensors, input_values, named_outputs
from harness.device.backend.library import DeviceLibrary, FreshMemory
from harness.model.states import State
from harness.suite.tensors import Floats, TensorSpec
from harness.worker.call_trace import TRACE
from harness.worker.calls import input_gradients, note_trace, record_error, with_autograd
from harness.worker.deep import copies_past_the_limit
from harness.worker.dispatch import OperatorHook
from harness.worker.outcome import Gap, Outcome
from harness.worker.session import Session

_LARGE = 2**22
_MOST_WORK = 1e10
_MOST_WORK_IN_ONE_SAMPLE = 2e9
"""For a case with one long sample, through which a reduction would loop for minutes."""
_WORK_OF_AN_OPERATOR = 1e6
_MAP_NORESERVE = 0x4000  # Linux's, where the device runs. Python names it from 3.13.


def _untouched(like: torch.Tensor, emulator: DeviceLibrary | None) -> torch.Tensor:
    """A tensor of zeros with the shape and the strides of a meta tensor."""
    size = like.untyped_storage().nbytes()
    if emulator:
        with emulator.filling(FreshMemory.UNTOUCHED_ZEROS):
            memory = torch.empty(size, dtype=torch.uint8, device="cuda")
    elif size:
        space = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
        memory = torch.frombuffer(space, dtype=torch.uint8)
    else:
        memory = torch.empty(0)
    empty = torch.empty(0, dtype=like.dtype, device=memory.device)
    return empty.set_(memory.untyped_storage(), like.storage_offset(), like.shape, like.stride())


def _is_large(values: Any) -> bool:
    return any(isinstance(each, torch.Tensor) and each.numel() > _LARGE for each in tree_leaves(values))


class _WithoutMemory(OperatorHook):
    def __init__(self, session: Session) -> None:
        super().__init__(session.tensor_device)
        self._emulator = session.emulator

    def call(self, operator: Any, args: Any, kwargs: Any) -> Any:
        TRACE.work_left -= _WORK_OF_AN_OPERATOR
        if TRACE.work_left < 0:  # A Python loop over one of these sizes would look like a hang.
            raise Gap("it runs too many operators at this size")
        if operator.is_view or operator.overloadpacket.__name__ in ("set_", "_unsafe_view"):
            return operator(*args, **kwargs)

        def on_meta(tensor: torch.Tensor) -> torch.Tensor:
            return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")

        meta_args, meta_kwargs = tree_map_only(torch.Tensor, on_meta, (args, kwargs))
        if any(each.name == "device" for each in operator._schema.arguments):
            meta_kwargs["device"] = "meta"
        try:
            with without_importing_dynamo():
                shaped = operator(*meta_args, **meta_kwargs)
        except (NotImplementedError, RuntimeError) as error:
            if _is_large((args, kwargs)):
                raise Gap(f"`{operator.overloadpacket.__name__}` needs the tensors' values") from error
            return operator(*args, **kwargs)
        if not _is_large((args, kwargs, shaped)):
            return operator(*args, **kwargs)
        if operator._schema.is_mutable:
            return kwargs.get("out", args[0])
        return tree_map_only(torch.Tensor, lambda each: _untouched(each, self._emulator), shaped)

    def after(self, operator: Any, args: Any, kwargs: Any, result: Any) -> Any:
        return result


def _inputs(session: Session, case: Case) -> Tensors:
    deep = session.suites.ops[case.op].deep
    if deep and case.args == deep.args:
        return _stacked(session, case, deep.stacked)
    large = {
        path: spec for path, spec in specs(case.args).items() if math.prod(spec.shape or ()) > _LARGE // 16
    }

    def unless_large(path: str, spec: TensorSpec) -> TensorSpec | None:
        return None if path in large else spec

    inputs = input_values(dataclasses.replace(case, args=substitute(case.args, unless_large)))
    for path, spec in large.items():
        like = torch.empty(
            tuple(spec.shape or ()), dtype=getattr(torch, spec.dtype or case.dtype), device="meta"
        )
        if case.input_class.inputs and isinstance(spec, Floats) and spec.strided and like.dim() > 1:
            with without_importing_dynamo():
                like = INPUT_LAYOUTS[case.input_class.inputs](like, 0)
        inputs[path] = _untouched(like, session.emulator)
    return inputs


def _stacked(session: Session, case: Case, names: Sequence[str]) -> Tensors:
    """What stays small keeps its values, as a sparsity layout must for the addresses to be the true ones."""
    inputs = input_values(case)
    copies = copies_past_the_limit(session, case, inputs)
    for name in names:
        one = inputs[name]
        repeats = [copies] + [1] * (one.dim() - 1)
        if copies * one.numel() > _LARGE:
            inputs[name] = _untouched(one.to("meta").repeat(repeats), session.emulator)
        else:
            inputs[name] = one.repeat(repeats)
    return inputs


def run_at_production_size(session: Session, case: Case) -> Outcome:
    outcome = Outcome()
    TRACE.reset(case.config)
    is_one_sample = case.input_class.inputs or case.input_class.kind == ONE_LONG_SIZE
    TRACE.work_left = _MOST_WORK_IN_ONE_SAMPLE if is_one_sample else _MOST_WORK
    TRACE.runs_corners_only = True
    result = outcome.forward
    try:
        inputs = {path: each.to(session.tensor_device) for path, each in _inputs(session, case).items()}
        passed, leaves = with_autograd(session, case, inputs)
        with session.form(case), _WithoutMemory(session).watching(), session.tracing():
            TRACE.faults = result.faults
            outputs = named_outputs(session.prepare(case, passed)())
            result.state = State.RETURNED
            upstream = {name: torch.zeros_like(each) for name, each in outputs.items() if each.requires_grad}
            if leaves and upstream:
                result = outcome.backward
                TRACE.faults = result.faults
                input_gradients(outputs, upstream, leaves)
                result.state = State.RETURNED
    except Exception as error:
        record_error(session, result, error)
    note_trace(session, outcome)
    return outcome
