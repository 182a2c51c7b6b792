"""report.json."""

import dataclasses
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from harness.errors import UsageError, without_credentials
from harness.files import read_json, sole_writer, write_all
from harness.report import codec
from harness.report.model import SCHEMA, Report

T = TypeVar("T")
REPORTS = Path("reports")
FILE = "report.json"
HISTORY = "history.json"
REPRODUCERS = "reproduce"
_BESIDE = (
    f"{REPRODUCERS}/numerics_*.py",
    f"{REPRODUCERS}/memory_*.py",
    "benchmark-old.json",
    "benchmark-new.json",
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

    return "{\n" + ",\n".join(member(*item) for item in dataclasses.asdict(report).items()) + "\n}\n"


def save(report: Report, folder: Path, beside: Mapping[str, str] | None = None) -> Path:
    """`beside` holds the files that go with it. Those of an earlier report in the folder are removed."""
    texts = {folder / name: text for name, text in {**(beside or {}), FILE: to_json(report)}.items()}
    with sole_writer(folder):
        write_all(folder, texts)
        for path in [path for pattern in _BESIDE for path in folder.glob(pattern) if path not in texts]:
            path.unlink(missing_ok=True)
    return folder / FILE


def locate(path: Path | None) -> Path:
    """A report from its file or its folder; by default the newest under ./reports."""
    if path is not None and (not path.is_dir() or (path / FILE).is_file()):
        return path / FILE if path.is_dir() else path
    if not (found := list((path or REPORTS).rglob(FILE))):
        raise UsageError(
            f"There is no report under {path or REPORTS}/. Run `harness compare OLD NEW`, or give a path."
        )
    return max(found, key=lambda file: file.stat().st_mtime)


def history_at(path: Path) -> Path | None:
    """The history at or in `path`, if that is one."""
    file = path / HISTORY if path.is_dir() else path
    return file if file.name == HISTORY and file.is_file() else None


def load(path: Path) -> Report:
    return load_as(Report, SCHEMA, path)


def load_as(kind: type[T], newest: int, path: Path) -> T:
    data = read_json(path)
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
        return codec.read(kind, data, kind.__name__.lower())
    except codec.Mismatch as mismatch:
        raise UsageError(f"{path} is damaged: {mismatch}. Produce it again.") from None


def json_schema() -> dict[str, Any]:
    head = {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "kernel-harness report"}
    return head | codec.schema(Report)
