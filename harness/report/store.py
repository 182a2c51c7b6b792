"""report.json."""

import dataclasses
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from harness.common.errors import UsageError, without_credentials
from harness.common.files import read_json, sole_writer, write_all
from harness.model.finding import Evidence, Finding
from harness.model.report import SCHEMA, Report
from harness.model.states import Fault, State

T = TypeVar("T")
REPORTS = Path("reports")
FILE = "report.json"
HISTORY = "history.json"
REPRODUCERS = "reproduce"
CALLS = "recorded.calls"
"""The recording that a report's cases take their values from."""
_FAULTS = frozenset(Fault)
_BESIDE = (
    f"{REPRODUCERS}/numerics_*.py",
    f"{REPRODUCERS}/memory_*.py",
    "benchmark-old.json",
    "benchmark-new.json",
    CALLS,
)


def default_folder(package: str, labels: list[str]) -> Path:
    package, *labels = (
        re.sub(r"[^\w.+=-]+", "-", without_credentials(name)).strip(".-")[-100:] or "target"
        for name in (package, *labels)
    )
    return REPORTS / package / "__".join(labels)


def to_json(report: Report) -> str:
    """One line for each finding, so that the file can be searched and diffed."""
    compact = json.JSONEncoder(allow_nan=False).encode

    def member(name: str, value: Any) -> str:
        if name == "findings" and value:
            return '  "findings": [\n' + ",\n".join(f"    {compact(item)}" for item in value) + "\n  ]"
        return f'  "{name}": {compact(value)}'

    members = [member(name, value) for name, value in msgspec.to_builtins(report).items()]
    return "{\n" + ",\n".join(members) + "\n}\n"


def save(report: Report, folder: Path, beside: Mapping[str, str | bytes] | None = None) -> Path:
    """`beside` holds the files that go with it. Those of an earlier report in the folder are removed."""
    contents: dict[str, str | bytes] = {**(beside or {}), FILE: to_json(report)}
    texts = {folder / name: content for name, content in contents.items()}
    with sole_writer(folder):
        write_all(folder, texts)
        for path in [path for pattern in _BESIDE for path in folder.glob(pattern) if path not in texts]:
            path.unlink(missing_ok=True)
    return folder / FILE


def locate(path: Path | None) -> Path:
    """A report from its file or its folder; by default the newest under ./reports."""
    if path is not None and (not path.is_dir() or (path / FILE).is_file()):
        return path / FILE if path.is_dir() else path
    found = list((path or REPORTS).rglob(FILE))
    if not found:
        raise UsageError(
            f"There is no report under {path or REPORTS}/. Run `harness compare OLD NEW`, or give a path."
        )
    return max(found, key=lambda file: file.stat().st_mtime)


def history_at(path: Path) -> Path | None:
    """The history at or in `path`, if that is one."""
    file = path / HISTORY if path.is_dir() else path
    return file if file.name == HISTORY and file.is_file() else None


def load(path: Path) -> Report:
    report = load_as(Report, SCHEMA, path)
    return dataclasses.replace(report, findings=[_migrated(finding) for finding in report.findings])


def _migrated(finding: Finding) -> Finding:
    """The first reports of format 1 name a fault or an exception only at the start of a message."""

    def migrated(side: Evidence | None) -> Evidence | None:
        if side is None or side.fault or side.exception:
            return side
        if side.state in (State.RAISED, State.REFUSED):
            return dataclasses.replace(side, exception=side.message.partition(":")[0])
        start = side.message.partition(",")[0]
        if side.state is State.WRONG and start in _FAULTS:
            return dataclasses.replace(side, fault=Fault(start))
        return side

    if finding.old is None and finding.new is None:
        return finding
    return dataclasses.replace(finding, old=migrated(finding.old), new=migrated(finding.new))


def load_as(kind: type[T], newest: int, path: Path) -> T:
    data = read_json(path, finite=True)
    if not isinstance(data, dict) or type(data.get("schema")) not in (int, float) or data["schema"] < 1:
        raise UsageError(
            f"{path} is not a kernel-harness report. Give the report.json that a comparison wrote."
        )
    if data["schema"] > newest:
        raise UsageError(
            f"{path} has format {data['schema']}, and this version reads up to {newest}. Upgrade "
            "kernel-harness."
        )
    try:
        # Not strict, since JSON does not tell 1.0 from 1. Unknown fields are passed over.
        return msgspec.convert(data, kind, strict=False)
    except msgspec.ValidationError as mismatch:
        raise UsageError(f"{path} is damaged: {mismatch}. Produce it again.") from None


def json_schema() -> dict[str, Any]:
    head = {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "kernel-harness report"}
    schema = msgspec.json.schema(Report)
    definitions = schema["$defs"]
    return definitions.pop("Report") | head | {"$defs": definitions}
