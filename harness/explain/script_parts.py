"""The source that both kinds of reproducer are made of: tensors, shims and checks of memory."""

import textwrap
from collections.abc import Callable
from typing import Any

from harness.cases.case import Case, specs
from harness.cases.layouts import GRADIENT_LAYOUTS, Layout, alters
from harness.cases.tensors import differentiable, input_layouts, input_values, seed_for
from harness.cases.values import AROUND_A_NUMBER, DRAWN, FIXED, TINY_GRADIENT_SCALE, TINY_GRADIENTS
from harness.explain import standalone
from harness.explain.inlining import Inliner
from harness.model.finding import Evidence
from harness.model.states import Fault
from harness.suite.loading import Package
from harness.suite.op import Op
from harness.suite.tensors import Data, Floats, TensorSpec

REFUSAL = [
    "try:",
    "    {call}",
    "except Exception:",
    "    return",
    'raise AssertionError("it accepted an invalid input")',
]
SEEN_BY_THE_DEVICE = (Fault.WRITES_OUTSIDE, Fault.RACE, Fault.DIVERGENT_BARRIER, Fault.FALSE_HINT)
"""No assertion shows these. The script only makes the call, for the CPU device or a sanitizer to watch."""


class Tensors:
    """Writes a case's tensors. `device` and `dtype` are the script's variables for where floats end up."""

    def __init__(
        self, op: Op, case: Case, inliner: Inliner, padded: bool, device: str = "DEVICE", dtype: str = ""
    ) -> None:
        self.op = op
        self.case = case
        self.inliner = inliner
        self.move = f".to({device})"
        self.convert = f".to({device}, {dtype})" if dtype else self.move
        self.padded = padded
        """Whether each is surrounded by the variable `fill`."""

    def inputs(self) -> dict[str, str]:
        layouts = input_layouts(self.op, self.case)
        written = {}
        for path, spec in specs(self.case.args).items():
            code = self._placed(self._values(path, spec), layouts.get(path), isinstance(spec, Floats))
            written[path] = code + ".requires_grad_()" if path in differentiable(self.case) else code
        return written

    def upstream(self, name: str, shape: list[int]) -> str:
        seed = seed_for(self.case.seed, f"gradient of {name}")
        code = f"{self.inliner.add(standalone.normal)}({shape}, seed={seed})"
        if self.case.input_class.gradient_fill is not None:
            code = f"torch.full({shape}, {self.case.input_class.gradient_fill}, dtype=torch.float64)"
        elif self.case.input_class.values == TINY_GRADIENTS:
            code += f".mul({TINY_GRADIENT_SCALE})"
        code += f".to(torch.{self.case.dtype}){self.convert}"
        layout = GRADIENT_LAYOUTS.get(self.case.input_class.gradient)
        return self._placed(code, layout if layout and alters(layout, shape) else None, is_float=True)

    def _placed(self, code: str, layout: Layout | None, is_float: bool) -> str:
        is_padded = is_float and self.padded
        if layout:
            code = (
                f"{self.inliner.add(layout)}({code}, fill or 0)"
                if is_padded
                else f"{self.inliner.add(layout)}({code})"
            )
        return f"{self.inliner.add(standalone.padded)}({code}, fill)" if is_padded else code

    def _values(self, path: str, spec: TensorSpec) -> str:
        case = self.case
        dtype = f"torch.{spec.dtype or case.dtype}"
        if not isinstance(spec, Floats):
            values = input_values(case)[path]
            literal = str(values.tolist()).replace("nan", "torch.nan").replace("inf", "torch.inf")
            code = f"torch.tensor({literal}, dtype={dtype})"
            if not values.numel():
                code += f".reshape({list(values.shape)})"
            is_float = isinstance(spec, Data) and values.is_floating_point()
            return code + (self.convert if is_float else self.move)
        code = f"{self.inliner.add(standalone.normal)}({list(spec.shape)}, seed={seed_for(case.seed, path)})"
        value_class = case.input_class.values
        if value_class in DRAWN and spec.extremes:
            code = f"{self.inliner.add(DRAWN[value_class])}({code}, {dtype}, {case.magnitude})"
        elif value_class in FIXED and spec.extremes:
            code = f"{self.inliner.add(FIXED[value_class])}({code}, {dtype})"
        if spec.std != 1:
            code += f".mul({spec.std})"
        if spec.mean:
            code += f".add({spec.mean})"
        if case.input_class.number is not None and spec.extremes:
            around = self.inliner.add(AROUND_A_NUMBER[value_class])
            code = f"{around}({code}, {dtype}, {case.input_class.number})"
        if spec.positive:
            code += ".abs()"
        return f"{code}.to({dtype}){self.convert}"


def function(signature: str, lines: list[str]) -> str:
    return f"def {signature}:\n" + textwrap.indent("\n".join(lines), "    ")


def element_check(side: Evidence, reference: str) -> list[str] | None:
    """Holds what `run` returns to the reference, in the element that is furthest out."""
    element = side.element
    if element is None or element.expected is None or element.tolerance is None:
        return None
    return [
        f"actual = run(){element.index or ''}.item()",
        f"expected = {element.expected!r}  # {reference} gives this.",
        f'assert abs(actual - expected) <= {element.tolerance:.2g}, f"{{actual}} instead of {{expected}}"',
    ]


def shim_lines(package: Package, module: str, case: Case, inliner: Inliner) -> list[str]:
    """They import the package, with its shims before and after, and select the case's code path."""

    def applied(shim_function: Callable[[], Any], cpu_only: bool) -> str:
        call = f"{inliner.add(shim_function)}()"
        return f'if DEVICE == "cpu":\n    {call}' if cpu_only else call

    lines = [applied(shim.apply, shim.cpu_only) for shim in package.shims if shim.before_import]
    if lines:
        lines.append(f"import {module}")
    else:
        inliner.imports.add(f"import {module}")
    lines += [applied(shim.apply, shim.cpu_only) for shim in package.shims if not shim.before_import]
    form = package.forms(case.op).get(case.input_class.form)
    if form:
        lines += [f"form = {inliner.add(form)}()", "form.__enter__()"]
    return lines
