"""The first step of a trial: a case's tensors and, once it is needed, the oracle's reference."""

import dataclasses
import inspect
import math
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
import numpy as np

from harness.cases import magnitudes, modes, properties, values
from harness.cases.case import Case, specs
from harness.cases.input_class import InputClass
from harness.cases.option_values import INVALID_OPTION
from harness.cases.tensors import Tensors, gradient_layouts, input_layouts, input_values
from harness.judge.arrays import as_array
from harness.judge.reference import Reference, from_oracle
from harness.judge.reference_source import Oracle, widened
from harness.recording.ops import op_of
from harness.suite.loading import Suites, suite_mistake
from harness.suite.op import ASPECTS, Op
from harness.suite.tensors import Floats, RecordedFloats
from harness.worker.messages import RunRequest
from harness.worker.wire import Packed


class Cost(NamedTuple):
    """What one run of a case may cost before it is stopped, and listed as not tried."""

    work: float = math.inf
    """In the CPU device's measure, which is the same on any machine. 2e9 is about a second."""
    seconds: float = math.inf
    """Of the old release's processor time. This covers compiling, and torch's own operators."""


UNLIMITED = Cost()
"""For a seed, which is stopped only if it hangs."""


@dataclass(frozen=True)
class Prepared:
    op: Op
    case: Case
    request: RunRequest
    aspects: tuple[str, ...]
    """Those that this case is there to judge."""
    oracle: Oracle | None
    reference: Reference | None = None
    """None until `with_reference`, and for as long as the oracle waits for a package's defaults."""

    @property
    def is_invalid(self) -> bool:
        return is_invalid(self.op, self.case.input_class)


def is_invalid(op: Op, input_class: InputClass) -> bool:
    """Whether the right outcome is an error."""
    return input_class.kind in (*op.refuses, INVALID_OPTION)


def prepare(suites: Suites, case: Case, cost: Cost = UNLIMITED) -> Prepared | None:
    """None if the case's class changes nothing about these arguments, as transposing a vector does not."""
    op = op_of(suites, case)
    if not applies(op, case):
        return None
    try:
        inputs = input_values(case)
    except Exception as error:
        raise suite_mistake(error, suites.paths) from error
    chosen = case.input_class
    if (chosen.number is not None or chosen.values in values.DRAWN) and not _are_representable(case, inputs):
        return None
    oracle = Oracle(op, suites) if op.oracle else None

    upstream: Tensors | None = None
    aspects: tuple[str, ...] = ASPECTS
    if is_invalid(op, chosen) or chosen.mode == modes.GRAPHED or not magnitudes.has_gradients(case):
        aspects = ("forward",)
        upstream = {}
    elif chosen.chooses_gradient_values:
        aspects = ("backward",)
    elif chosen.gradient and not input_layouts(op, case):
        if not gradient_layouts(case, _like_the_outputs(oracle, case, inputs)):
            return None
        aspects = ("backward",)
    request = RunRequest(Packed(case), inputs, upstream, most_work=cost.work, most_seconds=cost.seconds)
    return Prepared(op, case, request, aspects, oracle)


def with_reference(prepared: Prepared) -> Prepared:
    """The oracle also says which outputs take a gradient, so that a release cannot lose one unnoticed."""
    request = prepared.request
    if prepared.oracle is None or prepared.is_invalid or not is_complete(prepared.op, prepared.case):
        return prepared
    reference = from_oracle(prepared.op, prepared.case, request.inputs, prepared.oracle)
    if request.upstream is None:
        request = msgspec.structs.replace(request, upstream=reference.upstream)
    return dataclasses.replace(prepared, request=request, reference=reference)


def _are_representable(case: Case, inputs: Tensors) -> bool:
    """Whether the values that the class asks for survived their dtypes, and the properties of a recording."""
    exact = case.input_class.exact_value
    if exact is not None:
        floats = (tensor for tensor in inputs.values() if tensor.is_floating_point())
        return any(bool((tensor.double() == exact).any()) for tensor in floats)
    return all(np.isfinite(as_array(tensor)).all() for tensor in inputs.values())


def _like_the_outputs(oracle: Oracle | None, case: Case, inputs: Tensors) -> Tensors:
    """Without an oracle the outputs' shapes are unknown, and are taken to be like the inputs'."""
    if oracle is None or not is_complete(oracle.op, case):
        return inputs
    evaluation = oracle.evaluate(case, widened(inputs, oracle), {})
    assert evaluation
    return {
        name: each
        for name, each in evaluation.tensors["forward"].items()
        if each.is_floating_point() or each.is_complex()
    }


def applies(op: Op, case: Case) -> bool:
    chosen = case.input_class
    floats = [spec for spec in specs(case.args).values() if isinstance(spec, Floats)]
    if chosen.inputs and not input_layouts(op, case):
        return False
    varies_gradients = chosen.gradient or chosen.gradient_fill is not None
    if varies_gradients and not any(spec.grad for spec in floats) and not input_layouts(op, case):
        return False
    if chosen.values == values.TINY_GRADIENTS:
        if case.dtype == "float16" or not any(spec.grad for spec in floats):
            return False
    elif chosen.values == values.SLOW_DECAY:
        if not any(
            isinstance(each, RecordedFloats) and properties.may_be_gates(each.properties) for each in floats
        ):
            return False
    elif chosen.values and not any(spec.extremes for spec in floats):
        return False
    return not chosen.dtype or any(spec.dtype is None for spec in floats)


def is_complete(op: Op, case: Case) -> bool:
    """Whether the oracle can be called without waiting for a package's defaults."""
    assert op.oracle
    try:
        signature = inspect.signature(op.oracle)
        given = signature.bind_partial(**case.args).arguments
    except (TypeError, ValueError):  # Calling it names the mistake, if it is one.
        return True
    optional = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    return all(
        name in given or each.default is not each.empty or each.kind in optional
        for name, each in signature.parameters.items()
    )
