"""A reproducer that calls the package as a user would, and checks one element against the reference."""

from harness.cases.case import Case
from harness.cases.tensors import differentiable, may_overwrite
from harness.explain.inlining import Inliner
from harness.explain.script_parts import REFUSAL, SEEN_BY_THE_DEVICE, Tensors, element_check, function
from harness.model.finding import Evidence
from harness.model.states import Fault, State
from harness.suite.op import Op
from harness.trial.prepare import is_invalid
from harness.worker.messages import DirectCall


def functions(
    op: Op, case: Case, aspect: str, side: Evidence, call: DirectCall, inliner: Inliner
) -> list[str] | None:
    """None if this form cannot show the finding."""
    if not call.source or side.defaults or any(may_overwrite(op, path) for path in differentiable(case)):
        return None
    if aspect == "backward" and not (call.upstream and call.upstream.keys() <= call.outputs.keys()):
        return None
    returned = _returned(case, aspect, side, call)
    check = _check(op, case, aspect, side, returned)
    if check is None:
        return None

    padded = side.fault is Fault.READS_OUTSIDE
    tensors = Tensors(op, case, inliner, padded)
    lines = ["inputs = {", *(f"    {path!r}: {code}," for path, code in tensors.inputs().items()), "}"]
    if side.fault is Fault.OVERWRITES:
        lines.append("given = [(tensor, tensor.detach().clone()) for tensor in inputs.values()]")
    lines.append(f"result = {call.source}")
    if aspect == "backward":
        gradients = (tensors.upstream(name, shape) for name, shape in call.upstream.items())
        lines.append(f"upstream = [{', '.join(gradients)}]")
        if side.fault is Fault.OVERWRITES:
            lines.append("given += [(tensor, tensor.clone()) for tensor in upstream]")
        lines.append(
            f"torch.autograd.backward([{', '.join(call.outputs[name] for name in call.upstream)}], upstream)"
        )
    if side.fault is Fault.OVERWRITES:
        lines.append("return given")
    elif returned:
        lines.append(f"return {returned}")
    return [function("test()", check), function("run(fill)" if padded else "run()", lines)]


def _returned(case: Case, aspect: str, side: Evidence, call: DirectCall) -> str:
    """The output that is wrong, or else all of them in a list."""
    if aspect == "forward":
        by_name = call.outputs
    else:
        by_name = {path: f"inputs[{path!r}].grad" for path in differentiable(case)}
    if side.output:
        return by_name.get(side.output, "")
    return f"[{', '.join(by_name.values())}]" if by_name else ""


def _check(op: Op, case: Case, aspect: str, side: Evidence, returned: str) -> list[str] | None:
    if is_invalid(op, case.input_class):
        return [line.format(call="run()") for line in REFUSAL]
    if side.state is not State.WRONG or side.fault in SEEN_BY_THE_DEVICE:
        return ["run()"]
    if side.fault is Fault.OVERWRITES:
        return ['assert all(torch.equal(*pair) for pair in run()), "it changed a tensor that it was given"']
    if not returned:
        return None
    if side.fault is Fault.READS_OUTSIDE:
        return [
            "run(fill=None)",
            'torch.testing.assert_close(run(fill=1000), run(fill=-7), msg="it reads outside its inputs")',
        ]
    if side.fault is Fault.READS_UNINITIALISED:
        return [
            "torch.use_deterministic_algorithms(True, warn_only=True)  # torch.empty now holds NaN.",
            'assert not any(each.isnan().any() for each in run()), "it reads uninitialised memory"',
        ]
    return element_check(side, "A dense float64 reference" if op.oracle else "The other release")
