"""A reproducer that calls the package through a copy of its binding, and checks with a copy of the oracle."""

from harness.cases.case import Case, decode, leaves, specs, substitute
from harness.cases.tensors import TEXT, differentiable, input_values, may_overwrite
from harness.explain import standalone
from harness.explain.inlining import Inliner
from harness.explain.script_parts import REFUSAL, SEEN_BY_THE_DEVICE, Tensors, function
from harness.judge.reference import Reference, from_oracle
from harness.judge.reference_source import Oracle
from harness.model.finding import Evidence
from harness.model.states import Fault, State
from harness.recording.ops import op_of
from harness.suite.binding import Defaulted
from harness.suite.loading import Package, Suites
from harness.suite.op import Op
from harness.trial.prepare import is_invalid

_MEMORY_CHECKS = {
    Fault.READS_OUTSIDE: [
        "run(call)",
        "first, second = run(call, fill=1000), run(call, fill=-7)",
        'torch.testing.assert_close(first[NAME], second[NAME], msg="it reads outside its inputs")',
    ],
    Fault.READS_UNINITIALISED: [
        "torch.use_deterministic_algorithms(True, warn_only=True)  # torch.empty now holds NaN.",
        'assert not run(call)[NAME].isnan().any(), "it reads uninitialised memory"',
    ],
    Fault.OVERWRITES: ['assert not run(call)["overwritten"], "it changed a tensor that it was given"'],
}


class _Code(str):
    def __repr__(self) -> str:
        return str(self)


def functions(
    suites: Suites, package: Package, case: Case, aspect: str, side: Evidence, inliner: Inliner
) -> list[str] | None:
    """None if a script cannot show the finding."""
    op = op_of(suites, case)
    if not op.oracle:
        return None
    defaults = decode(side.defaults)
    reference = None
    if is_invalid(op, case.input_class):
        check = [line.format(call="run(call)") for line in REFUSAL]
    elif side.state not in (State.RIGHT, State.WRONG) and aspect == "forward":
        check = ["run(call)"]  # It must merely return.
    else:
        reference = from_oracle(op, case.given(defaults), input_values(case), Oracle(op, suites))
        check = _check(aspect, side, reference)
    if not check:
        return None
    inliner.add(op.oracle, "oracle")
    inliner.add(package.calls[op.name], "call")
    run = _run(op, case, reference if aspect == "backward" else None, inliner, bool(defaults))
    parts = [function("test()", check), function("run(function, device=DEVICE, wide=None, fill=None)", run)]
    if defaults:
        parts.insert(0, "DEFAULTS = {}  # What the package chooses for the options that are left out.")
    return parts


def _check(aspect: str, side: Evidence, reference: Reference) -> list[str]:
    expected = reference.expected[aspect]
    if not expected or side.state is not State.WRONG or side.fault in SEEN_BY_THE_DEVICE:
        return ["run(call)"]

    def key(name: str) -> str:
        return repr(name if aspect == "forward" else f"gradient of {name}")

    if side.fault:
        lines = [
            line.replace("NAME", key(name))
            for name in expected
            for line in _MEMORY_CHECKS.get(side.fault, [])
        ]
        return list(dict.fromkeys(lines))
    if side.output not in expected or reference.is_random:
        return []
    lines = [
        f"actual = run(call)[{key(side.output)}]",
        # On the CPU, as in a comparison: an oracle need not put its own tensors beside its arguments.
        f"expected = run(oracle, 'cpu', torch.float64)[{key(side.output)}]",
    ]
    if expected[side.output].dtype == TEXT:
        return [*lines, "assert actual == expected, (actual, expected)"]
    lines.append("assert actual.shape == expected.shape, (actual.shape, expected.shape)")
    if side.element:
        at = side.element.index or ""
        if not side.element.tolerance:  # It must be the reference's value, rounded once.
            lines.append(f"expected = expected.to({expected[side.output].dtype}).double()")
        options = f"rtol=0, atol={side.element.tolerance or 0:.2g}, equal_nan=True"
        lines.append(f"torch.testing.assert_close(actual{at}, expected{at}, {options})")
    return lines


def _run(op: Op, case: Case, reference: Reference | None, inliner: Inliner, has_defaults: bool) -> list[str]:
    """The body of a function that builds the inputs, makes one call and returns its results by name."""
    tensors = Tensors(op, case, inliner, padded=True, device="device", dtype="wide")
    upstream = reference.upstream if reference else {}
    written = tensors.inputs()
    written |= {
        f"upstream {name}": tensors.upstream(name, list(each.shape)) for name, each in upstream.items()
    }
    lines = ["inputs = {", *(f"    {path!r}: {code}," for path, code in written.items()), "}"]

    wanted = differentiable(case)
    writable = [path for path in specs(case.args) if may_overwrite(op, path)]

    def argument(path: str, _: object) -> _Code:
        # Autograd forbids in-place work on a leaf. Anything else keeps its strides, as a copy would not.
        return _Code(
            f"inputs[{path!r}].clone()" if path in writable and path in wanted else f"inputs[{path!r}]"
        )

    args = repr(substitute(case.args, argument))
    for word in ("inf", "-inf", "nan"):
        args = args.replace(f": {word}", f": float('{word}')")
    lines.append(f"args = {args}")
    if "gradient" in op.overwrites:
        writable += [f"upstream {name}" for name in upstream]
    lines.append(
        f"before = {{name: each.detach().clone() for name, each in inputs.items() if name not in {writable}}}"
    )

    if has_defaults:
        lines.append("args = args if function is call else DEFAULTS | args")
    lines.append(f"result = {inliner.add(standalone.made)}(function(**args))")
    if has_defaults:
        lines.append("DEFAULTS.update(getattr(result, 'defaults', {}))")
    if inliner.has(Defaulted):
        lines.append("result = getattr(result, 'result', result)")
    if op.observe:
        lines.append(
            f"result = {inliner.add(op.observe)}(result, **{'DEFAULTS | args' if has_defaults else 'args'})"
        )
    lines.append(
        f"found = dict({inliner.add(leaves)}(result if isinstance(result, dict) else {{'output': result}}))"
    )
    if upstream:
        outputs = ", ".join(f"found[{name!r}]" for name in upstream)
        gradients = ", ".join(f"inputs[{'upstream ' + name!r}]" for name in upstream)
        lines += [
            f"wanted = [inputs[name] for name in {wanted}]",
            f"gradients = torch.autograd.grad([{outputs}], wanted, [{gradients}], materialize_grads=True)",
            f"found |= dict(zip({[f'gradient of {name}' for name in wanted]}, gradients))",
        ]
    return [
        *lines,
        "found['overwritten'] = any(not torch.equal(inputs[name], value) for name, value in before.items())",
        f"return {{name: {inliner.add(standalone.plain)}(value) for name, value in found.items()}}",
    ]
