"""Writes a finding as a script that needs only torch and the package.

Where the binding comes down to one call, the script makes that call and checks one element. Otherwise it is a
`general_script`, with copies of the binding and the oracle.
"""

import dataclasses
import textwrap

from harness.cases import modes
from harness.cases.case import Case
from harness.explain import direct_script, general_script, recorded_script
from harness.explain.inlining import Inliner
from harness.explain.script_parts import shim_lines
from harness.model.finding import Finding
from harness.model.states import State, Status
from harness.recording.ops import op_of
from harness.report.formatting import printable
from harness.suite.loading import Suites
from harness.targets.release import Release
from harness.worker.messages import DirectCall

SCRIPTED_MODES = ("", modes.AUTOTUNING)
"""The execution modes that a plain call has."""
_OWN_NAMES = {"run", "test", "oracle", "call", "inputs", "result", "upstream", "DEVICE", "DEFAULTS", "torch"}


def reproducer(suites: Suites, release: Release, finding: Finding, call: DirectCall) -> str | None:
    """None where a plain script cannot show the finding, or the suite's code cannot be copied."""
    assert finding.case
    case = Case.from_json(finding.case)
    side = finding.old if finding.status is Status.FIXED else finding.new
    if side is None or case.input_class.mode not in SCRIPTED_MODES:
        return None
    if finding.old and side.state is State.WRONG and not side.output and not side.fault:
        side = dataclasses.replace(side, defaults=side.defaults or finding.old.defaults)  # A lost default.
    package = suites.package(release.package)
    try:
        inliner = Inliner(_OWN_NAMES)
        if case.op in suites.recorded:
            functions = recorded_script.functions(
                op_of(suites, case), case, finding.aspect, side, call, inliner
            )
            module = release.module
        else:
            functions = direct_script.functions(
                op_of(suites, case), case, finding.aspect, side, call, inliner
            )
            module = call.module
        if functions is None and case.op not in suites.recorded:
            inliner = Inliner(_OWN_NAMES)
            functions = general_script.functions(suites, package, case, finding.aspect, side, inliner)
            module = release.module
        set_up = shim_lines(package, module, case, inliner)
    except (LookupError, OSError, TypeError, AttributeError):
        return None
    if functions is None:
        return None
    story = f"{release.title}\n{finding.op}, {finding.aspect}, {finding.input_class}: {finding.summary}"
    header = [f"# {line}" for text in printable(story).splitlines() for line in textwrap.wrap(text, 100)]
    imports = sorted({*inliner.imports, "import torch"})
    device = 'DEVICE = "cuda" if torch.cuda.is_available() else "cpu"'
    closing = [*set_up, 'if __name__ == "__main__":', "    test()", '    print("passed")']
    parts = ["\n".join([*header, *imports, "", device]), *functions, *inliner.definitions, "\n".join(closing)]
    return "\n\n\n".join(parts) + "\n"
