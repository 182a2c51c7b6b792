"""The API breaks that hit a recorded program: a name or an argument that it uses, and that is gone."""

import msgspec

from harness.checks.attributes import missing_attributes
from harness.model.finding import USED, Finding, finding_id
from harness.model.states import Kind, Status
from harness.recording.model import Recording, Unrecorded, Use
from harness.worker.messages import CheckUses, UseProblems
from harness.worker.process import IMPORT_SECONDS, Worker, WorkerFailed


def check_uses(
    workers: list[Worker], recording: Recording, is_old_side_s: bool
) -> tuple[list[Finding], Recording]:
    """The breaks, and the recording without the calls that they rule out.

    A name that a script mentions counts only if the old release has it. With one release that is not known,
    unless the recording came from a file and so from some other release.
    """
    problems = [_problems(worker, recording) for worker in workers]
    findings: dict[str, Finding] = {}
    lost: dict[int | None, Use] = {}
    for use, before, now in zip(recording.uses, problems[0], problems[-1], strict=True):
        was_there = not before if len(workers) == 2 or is_old_side_s else use.arguments is not None
        if not (now and was_there) or use.imports:
            continue
        lost[use.call] = use
        name = finding_id(Kind.API, use.path, "used")
        # A call says more than an import does.
        if not use.by_package and (name not in findings or use.call is not None):
            summary = f"{now}, and {use.place} {'calls' if use.arguments else 'uses'} it"
            findings[name] = Finding(name, Kind.API, use.path, USED, "", Status.REGRESSED, summary)
    if len(workers) == 2:
        # Where the name itself is gone, that has been said.
        still_there = [
            use for use, now in zip(recording.uses, problems[-1], strict=True) if use.imports and not now
        ]
        findings = _no_longer_imported(workers, recording.module, still_there) | findings
    moved = [
        Unrecorded(
            use.path, "the package calls it itself, and the new release does that another way", use.place
        )
        for number, use in lost.items()
        if use.by_package and number is not None
    ]
    calls = [call for call in recording.calls if call.number not in lost]
    return list(findings.values()), msgspec.structs.replace(
        recording, calls=calls, unrecorded=[*recording.unrecorded, *moved]
    )


def _no_longer_imported(workers: list[Worker], module: str, uses: list[Use]) -> dict[str, Finding]:
    """The calls stay in the recording: they are replayed with the import that the program lacks."""
    now = missing_attributes(workers[1], module, uses)
    lost = [(use, missing) for use, missing in zip(uses, now, strict=True) if missing]
    before = missing_attributes(workers[0], module, [use for use, _ in lost])
    findings = {}
    for (use, missing), was_missing in zip(lost, before, strict=True):
        if was_missing == "":
            name = finding_id(Kind.API, use.path, "used")
            summary = f"now needs `import {missing}`, and {use.place} uses it without that"
            findings[name] = Finding(name, Kind.API, use.path, USED, "", Status.REGRESSED, summary)
    return findings


def _problems(worker: Worker, recording: Recording) -> list[str]:
    try:
        return worker.ask(CheckUses(recording.module, recording.uses), UseProblems, IMPORT_SECONDS).problems
    except WorkerFailed:
        return [""] * len(recording.uses)  # Making the calls will show it.
    finally:
        worker.stop()  # It has imported more than the package does by itself.
