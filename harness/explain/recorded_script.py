"""A reproducer of a recorded call. It holds the case's own values, since no seed gives those."""

import base64
import textwrap

import msgspec
import torch

from harness.cases.case import Case
from harness.cases.parts import as_real
from harness.cases.tensors import (
    all_layouts,
    arranged,
    differentiable,
    gradient_layouts,
    gradient_values,
    input_values,
)
from harness.explain import standalone
from harness.explain.inlining import Inliner
from harness.explain.script_parts import REFUSAL, element_check, function
from harness.model.finding import Evidence
from harness.model.states import Fault, State
from harness.recording import model, operators, results
from harness.recording.call_source import SourceWriter, inside
from harness.recording.model import ATTRIBUTES, DETAILS, KIND, Node
from harness.suite.op import Op
from harness.trial.prepare import is_invalid
from harness.worker.messages import DirectCall

_MOST_LITERALS = 48
_MOST_BYTES = 2**20


def functions(
    op: Op, case: Case, aspect: str, side: Evidence, call: DirectCall, inliner: Inliner
) -> list[str] | None:
    """None if a script cannot show the finding."""
    invocation = model.invocation_of(case.args)
    inputs = arranged(input_values(case), all_layouts(op, case))
    if sum(tensor.nbytes for tensor in inputs.values()) > _MOST_BYTES or side.fault is Fault.FLAKY:
        return None
    lines = [f"torch.manual_seed({case.seed})", f"random.seed({case.seed})", "inputs = {"]
    for path, tensor in inputs.items():
        source = _tensor(tensor, "'cpu'" if path in invocation.on_host else "DEVICE", inliner)
        lines.append(f"    {path!r}: {source}{'.requires_grad_()' if path in differentiable(case) else ''},")
    lines.append("}")
    if side.fault is Fault.OVERWRITES:
        lines.append("given = {name: tensor.detach().clone() for name, tensor in inputs.items()}")

    def passed(path: str) -> str:
        is_written = path in invocation.overwrites and path in differentiable(case)
        return f"inputs[{path!r}]" + (".clone()" if is_written else "")  # Autograd forbids writing to a leaf.

    writer = SourceWriter(case, passed)
    lines += _optimizer(writer) if invocation.is_optimizer else _call(writer, invocation)
    if aspect == "backward" and not invocation.is_optimizer:
        gradients = {}
        for name, shape in call.upstream.items():
            dtype = torch.complex128 if name in call.complex_outputs else torch.float64
            gradients[name] = gradient_values(case, name, torch.empty(shape, dtype=dtype))
        gradients = arranged(gradients, gradient_layouts(case, gradients))
        lines.append(f"outputs = [{', '.join(_output(name, case, inliner) for name in gradients)}]")
        sources = (
            _tensor(each, f"outputs[{index}]", inliner) for index, each in enumerate(gradients.values())
        )
        lines.append(f"{inliner.add(standalone.backward)}(outputs, [{', '.join(sources)}], inputs)")

    check: list[str] | None = ["run()"]
    if is_invalid(op, case.input_class):
        check = [line.format(call="run()") for line in REFUSAL]
    elif side.fault is Fault.OVERWRITES:
        lines.append(f"kept = given.keys() - {invocation.overwrites}")
        lines.append("return [name for name in kept if not given[name].equal(inputs[name])]")
        check = ['assert not run(), "it changed a tensor that it was given"']
    elif side.state is State.WRONG and not side.fault:
        wrong = (
            f"inputs[{side.output!r}].grad" if aspect == "backward" else _output(side.output, case, inliner)
        )
        is_complex = (
            inputs[side.output].is_complex() if aspect == "backward" else side.output in call.complex_outputs
        )
        lines.append(
            f"return torch.view_as_real({wrong}.resolve_conj())" if is_complex else f"return {wrong}"
        )
        check = element_check(side, "The call without the fault")
    if check is None or not writer.is_exact:
        return None
    inliner.imports.add("import random")
    inliner.imports.update(f"import {_module_of(path)}" for path in writer.paths)
    return [function("test()", check), function("run()", lines)]


def _module_of(path: str) -> str:
    """As far as the name goes through modules, which by convention have no capitals."""
    if path.startswith(operators.PREFIX):
        return "torch"
    parts = path.split(".")[:-1]
    capitalised = [index for index, part in enumerate(parts) if index and part != part.lower()]
    return ".".join(parts[: min(capitalised, default=len(parts))])


def _call(writer: SourceWriter, invocation: model.Invocation) -> list[str]:
    args = {
        name: value for name, value in writer.case.args.items() if name != "self" or not invocation.method
    }
    arguments = writer.arguments(args, invocation.positional)
    lines = []
    if invocation.method is None:
        writer.paths.append(invocation.path)
        call = f"{invocation.path}({arguments})"
    else:
        lines = _object(writer, writer.case.args["self"])
        call = (
            f"made({arguments})"
            if invocation.method in ("forward", "__call__")
            else f"made.{invocation.method}({arguments})"
        )
    contexts = ["torch.no_grad()"] if invocation.no_grad else []
    if invocation.autocast:
        contexts.append(f"torch.autocast({writer.working_device}, torch.{invocation.autocast})")
    if contexts:
        return [*lines, f"with {', '.join(contexts)}:", f"    result = {call}"]
    return [*lines, f"result = {call}"]


def _object(writer: SourceWriter, value: dict[str, object]) -> list[str]:
    if value.get(KIND) != Node.OBJECT:
        return [f"made = {writer.value(value, 'self')}"]
    details = msgspec.convert(value[DETAILS], model.Object)
    lines = [f"made = {writer.constructor(value, 'self.')}"]
    attributes = value.get(ATTRIBUTES)
    if attributes:
        lines.append(f"vars(made).update({writer.value(attributes, '')})")
    if inside(value) or details.buffers or details.evaluating:
        lines.append(
            f"made.to({repr('cpu') if details.on_host else 'DEVICE'}).train({'' not in details.evaluating})"
        )
    for name, tensor in inside(value).items():
        owner, _, last = name.rpartition(".")
        module = f"made.get_submodule({owner!r})" if owner else "made"
        lines += [f"del {module}.{last}" if last.isidentifier() else f"delattr({module}, {last!r})"]
        lines += [f"setattr({module}, {last!r}, {writer.value(tensor, f'self.{name}')})"]
    return lines


def _optimizer(writer: SourceWriter) -> list[str]:
    args = writer.case.args
    details = msgspec.convert(args["self"][DETAILS], model.Object)
    writer.paths.append(details.path)
    options = dict(args["self"][model.CONSTRUCTOR])
    del options[next(iter(details.positional), "params")]
    arguments = writer.arguments(options, details.positional[1:], f"self.{model.CONSTRUCTOR}.")
    return [
        f"start = {writer.value(args['params'], 'params')}",
        "parameters = {name: torch.nn.Parameter(each) for name, each in start.items()}",
        f"groups = {writer.value(args['groups'], 'groups')}",
        "for index, group in enumerate(groups):",
        "    group['params'] = [each for name, each in parameters.items() if name.startswith(f'{index}.')]",
        f"optimizer = {details.path}(groups, {arguments})",
        "result = []",
        f"for step in {writer.value(args['steps'], 'steps')}:",
        "    for name, parameter in parameters.items():",
        "        parameter.grad = step['gradients'].get(name)",
        "    for index, options in step['options'].items():",
        "        optimizer.param_groups[int(index)].update(options)",
        "    optimizer.step()",
        "    result.append({name: each.detach().clone() for name, each in parameters.items()})",
    ]


def _output(name: str, case: Case, inliner: Inliner) -> str:
    first, *parts = name.split(".")
    if first == "self":
        return f"{inliner.add(standalone.part)}(made, {parts})"
    if first == results.ARGUMENT:
        return f"inputs[{'.'.join(parts)!r}]"
    if first != "output":
        return f"inputs[{name!r}]"
    if model.invocation_of(case.args).is_optimizer:
        return f"result[{int(parts[0])}][{'.'.join(parts[1:])!r}]"
    if all(part.isdecimal() for part in parts):
        return "result" + "".join(f"[{int(part)}]" for part in parts)
    return f"{inliner.add(standalone.part)}(result, {parts})"


def _tensor(tensor: torch.Tensor, where: str, inliner: Inliner) -> str:
    """With its strides, and whatever lies in its gaps."""
    storage = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage())
    is_plain = tensor.is_contiguous() and storage.numel() == tensor.numel()
    is_finite = bool(as_real(storage).double().isfinite().all())
    if storage.numel() <= _MOST_LITERALS and is_finite and tensor.numel():
        source = (
            f"torch.tensor({(tensor if is_plain else storage).tolist()}, dtype={tensor.dtype}).to({where})"
        )
        if is_plain:
            return source
    elif not storage.numel():
        source = f"torch.empty(0, dtype={tensor.dtype}).to({where})"
    else:
        text = base64.b64encode(storage.view(torch.uint8).numpy().tobytes()).decode()
        pieces = "\n".join(f"        {piece!r}" for piece in textwrap.wrap(text, 4096))
        source = f"{inliner.add(standalone.decoded)}({tensor.dtype},\n{pieces}\n    ).to({where})"
    return f"{source}.as_strided({list(tensor.shape)}, {list(tensor.stride())}, {tensor.storage_offset()})"
