"""Runs a case on the CPU device, and compiles the kernels that it launched to machine code."""

import hashlib

from harness.cases.tensors import input_values
from harness.model.states import State
from harness.worker import best_config, emulation
from harness.worker.call_trace import TRACE
from harness.worker.calls import run_case
from harness.worker.messages import Compile, Compiled, KernelBuild, RunRequest
from harness.worker.outcome import Outcome
from harness.worker.session import Session


def compile_case(session: Session, request: Compile) -> Compiled:
    """An autotuned kernel is given in the configuration that spills least."""
    outcomes: list[Outcome] = []

    def build() -> dict[str, KernelBuild]:
        inputs = input_values(request.case.case())
        outcomes.append(run_case(session, RunRequest(request.case, inputs, None)))
        wanted = [each for each in TRACE.kernels if request.only is None or each.name in request.only]
        builds = emulation.build(wanted)
        for name in dict.fromkeys(each.name for each in TRACE.kernels):
            builds.setdefault(name, KernelBuild()).digest = _digest(name)
        return builds

    kernels = best_config.least_spills(build)
    for result in (outcomes[0].forward, outcomes[0].backward):
        if result.failure and (result.state is State.GAP or not kernels):
            return Compiled(kernels, result.failure.message)
    return Compiled(kernels, "" if kernels else "it launched none")


def _digest(name: str) -> str:
    """Of each specialisation that the call launched, and of the configurations that it could have chosen."""
    launched = sorted(
        each.digest and f"{each.digest} {shared}"
        for each, shared in TRACE.kernels.items()
        if each.name == name
    )
    selection = best_config.current()
    configs = [
        (places, [config.all_kwargs() for config in tuner.configs])
        for tuner, places in (selection.choices.items() if selection else ())
        if tuner.base_fn.__name__ == name
    ]
    return hashlib.sha256(repr((launched, configs)).encode()).hexdigest() if all(launched) else ""
