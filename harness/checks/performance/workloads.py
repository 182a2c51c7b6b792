"""What to time: each op's own workloads, and the user's."""

import inspect
import math
from collections.abc import Iterator, Sequence

import torch

from harness.cases.case import Case, specs
from harness.cases.input_class import InputClass
from harness.cases.tensors import differentiable
from harness.common.errors import UsageError, suggestion
from harness.project.config import Config
from harness.suite.loading import Suites, suite_mistake
from harness.suite.op import ASPECTS, Op, Workload
from harness.suite.tensors import Data


def workloads(
    op: Op, suites: Suites, config: Config, device: str, label: str = ""
) -> Iterator[tuple[str, str, Case]]:
    """Each workload's name, aspect and case. A user's workload replaces the op's of the same name."""
    own = [_checked(op, workload) for name, workload in config.workloads if name == (label or op.name)]
    for workload in {workload.name: workload for workload in (*op.workloads, *own)}.values():
        if workload.large and device != "cuda":
            continue
        assert op.workload
        try:
            case = Case(op.name, op.workload(**workload.params), InputClass(), workload.dtype, seed=0)
        except Exception as error:
            if workload in own:
                raise UsageError(
                    f"Workload {workload.name!r} of {op.name} cannot be built: {error}"
                ) from error
            raise suite_mistake(error, suites.paths) from error
        for aspect in ASPECTS if differentiable(case) else ASPECTS[:1]:
            yield workload.name, aspect, case


def _checked(op: Op, workload: Workload) -> Workload:
    if op.workload is None:
        raise UsageError(f"Op {op.name} takes no workloads: its suite gives it no workload function.")
    signature = inspect.signature(op.workload)
    try:
        signature.bind(**workload.params)
    except TypeError as error:
        hint = "".join(
            suggestion(key, signature.parameters)
            for key in workload.params
            if key not in signature.parameters
        )
        raise UsageError(
            f"Workload {workload.name!r} of {op.name}: {error}.{hint} Its parameters are: "
            f"{', '.join(signature.parameters)}."
        ) from None
    return workload


def check_names(config: Config, known: Sequence[str]) -> None:
    for name, workload in config.workloads:
        if name not in known:
            raise UsageError(
                f"Workload {workload.name!r} is for an unknown op {name!r}.{suggestion(name, known)}"
            )


def input_bytes(case: Case) -> int:
    drawn = [spec for spec in specs(case.args).values() if not isinstance(spec, Data)]
    return sum(math.prod(spec.shape) * getattr(torch, spec.dtype or case.dtype).itemsize for spec in drawn)
