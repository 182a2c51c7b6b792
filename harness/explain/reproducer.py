"""Writes a finding as a script that needs only torch and the package."""

import textwrap
from typing import Any

from harness.cases import modes
from harness.cases.case import Case, decode, leaves, specs, substitute
from harness.cases.tensors import (
    TEXT,
    differentiable,
    gradient_layouts,
    input_layouts,
    input_values,
    may_overwrite,
    seed_for,
)
from harness.cases.values import DRAWN, FIXED
from harness.checks.numerics.reference import Reference, from_oracle
from harness.checks.numerics.sources import Oracle
from harness.explain import standalone
from harness.explain.inlining import Inliner
from harness.report.formatting import printable
from harness.report.model import Evidence, Fault, Finding
from harness.suite.binding import Defaulted
from harness.suite.loading import Package, Suites
from harness.suite.op import Op
from harness.suite.tensors import Data, Floats, TensorSpec
from harness.targets.release import Release

_OWN_NAMES = {"run", "test", "oracle", "call", "DEVICE", "DEFAULTS", "torch"}
_FAULTS = {
    Fault.READS_OUTSIDE: """\
first, second = run(call, fill=1000), run(call, fill=-7)
torch.testing.assert_close(first[NAME], second[NAME], msg="it depends on memory outside its inputs")""",
    Fault.READS_UNINITIALISED: """\
torch.use_deterministic_algorithms(True, warn_only=True)  # torch.empty now holds NaN.
assert not run(call)[NAME].isnan().any(), 'it depends on uninitialised memory'""",
    Fault.OVERWRITES: 'assert not run(call)["overwritten"], "it changed a tensor that it was given"',
}
_REFUSAL = """\
try:
    run(call)
except Exception:
    return
raise AssertionError("it accepted an invalid input")"""


class _Code(str):
    def __repr__(self) -> str:
        return str(self)


def reproducer(suites: Suites, release: Release, finding: Finding, interpreted: bool) -> str | None:
    """None where a plain script cannot show the finding, or the suite's code cannot be copied."""
    assert finding.case
    case = Case.from_json(finding.case)
    op, package = suites.ops[case.op], suites.package(release.package)
    module, title = release.module, release.title
    if not op.oracle or case.input_class.mode not in ("", modes.AUTOTUNING):
        return None
    inliner, side = Inliner(_OWN_NAMES), finding.old if finding.status == "fixed" else finding.new
    defaults = decode(side.defaults) if side else {}
    try:
        if case.input_class.kind in op.refuses:
            truth, assertion = None, _REFUSAL
        elif side and side.state not in ("right", "wrong") and finding.aspect == "forward":
            truth, assertion = None, "run(call)"  # It must merely return.
        else:
            truth = from_oracle(op, case.given(defaults), input_values(case), Oracle(op, suites))
            assertion = _assertion(finding, side, truth) or ""
        if not assertion:
            return None
        inliner.add(op.oracle, "oracle")
        inliner.add(package.calls[op.name], "call")
        run = _run(op, case, truth if finding.aspect == "backward" else None, inliner, bool(defaults))
        set_up = _set_up(package, module, op, case, inliner, interpreted)
    except (LookupError, OSError, TypeError, AttributeError):
        return None
    story = f"{title}\n{op.name}, {finding.aspect}, {finding.input_class}: {finding.summary}"
    header = "\n".join(
        f"# {line}" for text in printable(story).splitlines() for line in textwrap.wrap(text, 100)
    )
    preamble = [
        header,
        *sorted({*inliner.imports, "import torch"}),
        "",
        'DEVICE = "cuda" if torch.cuda.is_available() else "cpu"',
        *["DEFAULTS = {}  # What the package chooses for the options that are left out."] * bool(defaults),
    ]
    test = "def test():\n" + textwrap.indent(assertion, "    ")
    closing = "\n".join([*set_up, 'if __name__ == "__main__":\n    test()\n    print("passed")'])
    return "\n\n\n".join(["\n".join(preamble), test, run, *inliner.definitions, closing]) + "\n"


def _assertion(finding: Finding, side: Evidence | None, truth: Reference) -> str | None:
    expected = truth.expected[finding.aspect]
    if side is None or not expected:
        return "run(call)" if side else None
    names = [side.output] if side.output in expected else list(expected)
    keys = {name: repr(name if finding.aspect == "forward" else f"gradient of {name}") for name in names}
    if finding.kind == "memory":
        check = _FAULTS.get(side.fault) if side.fault else None
        return check and "\n".join(dict.fromkeys(check.replace("NAME", key) for key in keys.values()))
    if side.state == "wrong" and not side.output:
        return None
    lines = ["actual, truth = run(call), run(oracle, torch.float64)"]
    for name, key in keys.items():
        if expected[name].dtype == TEXT:
            lines.append(f"assert actual[{key}] == truth[{key}], (actual[{key}], truth[{key}])")
            continue
        lines.append(f"assert actual[{key}].shape == truth[{key}].shape")
        if side.element:
            at = side.element.index or "..."
            at = at if side.element.index else "[...]"
            lines.append(
                f"torch.testing.assert_close(actual[{key}]{at}, truth[{key}]{at}, rtol=0, "
                f"atol={side.element.tolerance or 0:.2g}, equal_nan=True)"
            )
    return "\n".join(lines)


def _values(case: Case, path: str, spec: TensorSpec, inliner: Inliner) -> str:
    dtype = f"torch.{spec.dtype or case.dtype}"
    if not isinstance(spec, Floats):
        values = input_values(case)[path]
        shape = f".reshape({list(values.shape)})" if not values.numel() else ""
        plain = f"torch.tensor({values.tolist()}, dtype={dtype}){shape}".replace("nan", "torch.nan").replace(
            "inf", "torch.inf"
        )
        return plain + (
            ".to(DEVICE, wide)" if isinstance(spec, Data) and values.is_floating_point() else ".to(DEVICE)"
        )
    code = f"{inliner.add(standalone.normal)}({list(spec.shape)}, seed={seed_for(case.seed, path)})"
    if case.input_class.values in DRAWN and spec.extremes:
        code = f"{inliner.add(DRAWN[case.input_class.values])}({code}, {dtype}, {case.magnitude})"
    elif case.input_class.values and spec.extremes:
        code = f"{inliner.add(FIXED[case.input_class.values])}({code}, {dtype})"
    code += (
        f".mul({spec.std})" * (spec.std != 1)
        + f".add({spec.mean})" * bool(spec.mean)
        + ".abs()" * spec.positive
    )
    return f"{code}.to({dtype}).to(DEVICE, wide)"


def _run(op: Op, case: Case, truth: Reference | None, inliner: Inliner, defaulted: bool) -> str:
    """A function that builds the inputs, makes one call and returns its results by name."""

    def placed(code: str, layout: Any, floats: bool = True) -> str:
        code = f"{inliner.add(layout)}({code}{', fill' * floats})" if layout else code
        return f"{inliner.add(standalone.padded)}({code}, fill)" if floats else code

    layouts, wanted = input_layouts(op, case), differentiable(case)
    lines = ["t = {}"]
    for path, spec in specs(case.args).items():
        code = placed(_values(case, path, spec, inliner), layouts.get(path), isinstance(spec, Floats))
        lines.append(f"t[{path!r}] = {code}" + ".requires_grad_()" * (path in wanted))
    # Autograd forbids in-place work on a leaf. Anything else must keep its strides, which a copy would not.
    free = [path for path in specs(case.args) if may_overwrite(op, path)]
    given = substitute(
        case.args, lambda path, _: _Code(f"t[{path!r}]" + ".clone()" * (path in free and path in wanted))
    )
    lines.append(
        "args = "
        + repr(given)
        .replace(": inf", ": torch.inf")
        .replace(": -inf", ": -torch.inf")
        .replace(": nan", ": torch.nan")
    )
    gradients = gradient_layouts(case, truth.upstream) if truth else {}
    for name, values in truth.upstream.items() if truth else ():
        seed = seed_for(case.seed, f"gradient of {name}")
        code = f"{inliner.add(standalone.normal)}({list(values.shape)}, seed={seed})"
        lines.append(
            f"t[{'upstream ' + name!r}] = "
            + placed(f"{code}.to({values.dtype}).to(DEVICE, wide)", gradients.get(name))
        )
    free += [f"upstream {name}" for name in truth.upstream] if truth and "gradient" in op.overwrites else []
    kept = f"if name not in {free}" if free else ""
    lines += [
        f"before = {{name: tensor.detach().clone() for name, tensor in t.items() {kept}}}".replace(" }", "}")
    ]
    options = "DEFAULTS | args" if defaulted else "args"
    lines += ["args = args if function is call else DEFAULTS | args"] * defaulted
    lines += [f"result = {inliner.add(standalone.made)}(function(**args))"]
    lines += ["DEFAULTS.update(getattr(result, 'defaults', {}))"] * defaulted
    lines += ["result = getattr(result, 'result', result)"] * inliner.has(Defaulted)
    lines += [f"result = {inliner.add(op.observe)}(result, **{options})"] if op.observe else []
    lines += [
        f"found = dict({inliner.add(leaves)}(result if isinstance(result, dict) else {{'output': result}}))"
    ]
    if truth:
        outputs = ", ".join(f"found[{name!r}]" for name in truth.upstream)
        upstream = ", ".join(f"t[{'upstream ' + name!r}]" for name in truth.upstream)
        lines += [
            f"gradients = torch.autograd.grad([{outputs}], [t[name] for name in {wanted}], [{upstream}], "
            "materialize_grads=True)"
        ]
        lines += [f"found |= dict(zip({[f'gradient of {name}' for name in wanted]}, gradients))"]
    lines += ["found['overwritten'] = any(not torch.equal(t[name], value) for name, value in before.items())"]
    lines += [f"return {{name: {inliner.add(standalone.plain)}(value) for name, value in found.items()}}"]
    return "def run(function, wide=None, fill=torch.nan):\n" + textwrap.indent("\n".join(lines), "    ")


def _set_up(
    package: Package, module: str, op: Op, case: Case, inliner: Inliner, interpreted: bool
) -> list[str]:
    def step(function: Any, cpu_only: bool, then: str = "") -> str:
        return ('if DEVICE == "cpu":\n    ' if cpu_only else "") + f"{inliner.add(function)}(){then}"

    steps = [step(standalone.interpret_triton, True)] if interpreted else []
    steps += [step(shim.apply, shim.cpu_only) for shim in package.shims if shim.before_import]
    steps += [f"__import__({module!r})"]
    steps += [step(shim.apply, shim.cpu_only) for shim in package.shims if not shim.before_import]
    if form := package.forms(op.name).get(case.input_class.form):
        steps += [f"form = {inliner.add(form)}()\nform.__enter__()"]
    return steps
