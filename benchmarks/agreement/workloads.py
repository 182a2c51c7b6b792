"""What one process launches on the GPU: its share of the operations, or of a package."""

import functools
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from triton.runtime.autotuner import Autotuner

from benchmarks import plain
from benchmarks.agreement import operations, packages, twin
from harness.cases import drawing
from harness.cases.case import Case
from harness.cases.input_class import InputClass
from harness.cases.tensors import input_values
from harness.targets.release import Release
from harness.worker.calls import run_case
from harness.worker.messages import RunRequest
from harness.worker.wire import Packed


@dataclass
class Results:
    comparisons: list[twin.Comparison]
    failures: list[str] = field(default_factory=list)
    recorded: dict[str, Any] = field(default_factory=dict)

    def attempt(self, name: str, call: Callable[[], Any]) -> Any:
        try:
            return call()
        except Exception as error:
            self.failures.append(f"{name}: {type(error).__name__}: {str(error)[:100]}")
            return None


def run_operations(part: int, parts: int) -> Results:
    results = Results(twin.install())
    with tempfile.TemporaryDirectory() as folder:
        module = operations.kernels(Path(folder))
        for operation in operations.OPERATIONS[part::parts]:
            out = results.attempt(
                operation.name, functools.partial(operations.result, module, operation, "cuda")
            )
            if out is not None:
                results.recorded[operation.name] = out.view(torch.uint8).numpy()
                results.recorded[f"{operation.name}.epsilon"] = np.array(results.comparisons[-1].epsilon)
    return results


def run_package(release: Release, part: int, parts: int) -> Results:
    session = plain.imported(release, "cuda")
    Autotuner.prune_configs = lambda tuner, _, prune=Autotuner.prune_configs: prune(tuner, _)[:1]
    results = Results(twin.install())
    torch.manual_seed(0)
    for name, call in list(packages.CALLS.get(release.package, {}).items())[part::parts]:
        dtypes = [torch.bfloat16] if release.package == "fla-core" else [torch.bfloat16, torch.float32]
        for dtype in dtypes:
            results.attempt(name, functools.partial(packages.forward_and_backward, call, dtype))
    ops = [session.suites.ops[name] for name in session.package.calls]
    cases = [
        Case(op.name, args, InputClass(), name, 0)
        for op in ops[part::parts]
        for name, args in zip(op.dtypes, reversed(drawing.draw(op.cases, 0, 24)), strict=False)
    ]
    # After a crash the GPU is of no use to this process, so each op gets its ordinary dtype first.
    for case in sorted(cases, key=lambda case: case.dtype != "float32"):
        run_case(session, RunRequest(Packed(case), input_values(case), None))
        if results.comparisons and results.comparisons[-1].problem.startswith(twin.CRASHES):
            break
    return results
