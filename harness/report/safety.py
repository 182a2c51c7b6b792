"""Whether an upgrade is safe for the user's program, and for which of its calls."""

from collections.abc import Sequence

from harness.report.formatting import counted, listed
from harness.report.model import NOT_REPLAYED, USED, Kind, Program, Report, Status, Verdict

_RESULTS = (Kind.NUMERICS, Kind.MEMORY)


def answer(report: Report, program: Program, is_alone: bool) -> str:
    own = [f for f in report.findings if (f.op in program.calls or f.aspect == USED) and not f.waived]

    def ops(kinds: Sequence[Kind], status: Status) -> list[str]:
        return list(dict.fromkeys(f.op for f in own if f.kind in kinds and f.status is status))

    gone = [f.op for f in own if f.aspect == USED]
    broken = ops(_RESULTS, Status.REGRESSED)
    checked = {f.op for f in own if f.cases} - {f.op for f in own if f.aspect == NOT_REPLAYED}
    others = [op for op in program.calls if op not in (*gone, *broken)]
    fine = [op for op in others if op in checked]
    unknown = [op for op in others if op not in checked]
    parts = [
        (gone, "can no longer be used", "can no longer be used"),
        (broken, *(("is wrong", "are wrong") if is_alone else ("regressed", "regressed"))),
        (unknown, "was not checked", "were not checked"),
        (ops([Kind.PERFORMANCE], Status.REGRESSED), "costs more", "cost more"),
        ([op for op in ops(_RESULTS, Status.FIXED) if op in fine], "was fixed", "were fixed"),
    ]
    said = [f"{listed(names, 3)} {one if len(names) == 1 else many}" for names, one, many in parts if names]
    if not program.is_whole:
        said.append("it stopped early")
    if fine:
        calls = counted(len({*program.calls, *gone}), "call")
        said.append(f"no regression in {len(fine)} of its {calls}")

    if gone or broken:
        verdict = "not safe"
    elif fine and not unknown and program.is_whole and report.verdict is not Verdict.INCOMPLETE:
        verdict = "safe"
    else:
        verdict = "not known to be safe"
    return f"{verdict} for {listed(program.names, 2)} ({'; '.join(said) or 'it made no call'})"
