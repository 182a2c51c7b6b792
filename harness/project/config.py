"""`[tool.harness]` in pyproject.toml."""

import contextlib
import fnmatch
import reprlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.version import InvalidVersion, Version

from harness.common.errors import UsageError, suggestion
from harness.common.files import read_toml
from harness.project.programs import Programs, parse_programs
from harness.report.metrics import METRICS
from harness.suite.op import DTYPES, Workload

KINDS = ("numerics", "memory", "performance", "api")
_PROGRAMS = ("scripts", "pytest", "calls")
_JUDGED = [name for name, metric in METRICS.items() if metric.threshold is not None]


@dataclass(frozen=True)
class Acceptance:
    finding: str
    """A finding's id, or a glob of ids."""
    reason: str
    until: Version | None = None
    """It lapses once the new release has this version or a later one."""


@dataclass(frozen=True)
class Config:
    package: str | None = None
    suites: list[Path] = field(default_factory=list)
    fail_on: tuple[str, ...] = KINDS
    thresholds: list[tuple[str, str, float]] = field(default_factory=list)
    """An op glob, a metric and a fraction. The last match counts."""
    workloads: list[tuple[str, Workload]] = field(default_factory=list)
    accept: list[Acceptance] = field(default_factory=list)
    programs: Programs = field(default_factory=Programs)
    fails_unchecked: bool = False
    """Whether changed code that never ran makes a run incomplete."""
    requires: tuple[str, ...] = ()
    """What the tests and scripts need, beyond the release's own dependencies."""

    def threshold(self, op: str, metric: str, default: float) -> float:
        matches = [
            value
            for glob, name, value in self.thresholds
            if name == metric and fnmatch.fnmatch(op.lower(), glob)
        ]
        return matches[-1] if matches else default

    def thresholds_of(self, op: str) -> dict[str, float]:
        return {name: self.threshold(op, name, METRICS[name].threshold or 0.0) for name in _JUDGED}


def find_config(start: Path) -> Path | None:
    """The nearest pyproject.toml, looking no further up than the repository's root."""
    for folder in (start, *start.parents):
        if (folder / "pyproject.toml").is_file():
            return folder / "pyproject.toml"
        if (folder / ".git").exists():
            break
    return None


def read_table(path: Path) -> Any:
    tools = _lowered(_lowered(read_toml(path)).get("tool"))
    return tools.get("harness", {})


def _lowered(table: Any) -> dict[str, Any]:
    return {key.lower(): value for key, value in table.items()} if isinstance(table, dict) else {}


def load_config(path: Path | None, project: Path | None = None) -> Config:
    """`project` holds the scripts and the tests, if they are not beside the file: a change brings its own."""
    if path is None:
        return Config()
    raw = read_table(path)
    try:
        table = _table(
            raw,
            "tool.harness",
            [
                "package",
                "suites",
                "fail_on",
                "thresholds",
                "workloads",
                "accept",
                "unchecked",
                "requires",
                *_PROGRAMS,
            ],
        )
        fail_on = [kind.lower() for kind in _list(table.get("fail_on", list(KINDS)), str, "fail_on")]
        for kind in fail_on:
            _known(kind, KINDS, "fail_on")
        scripts, pytest, calls = (_list(table.get(key, []), str, key) for key in _PROGRAMS)
        return Config(
            _typed(table["package"], str, "package") if "package" in table else None,
            [
                path.parent / suite.replace("\\", "/")
                for suite in _list(table.get("suites", []), str, "suites")
            ],
            tuple(fail_on),
            _thresholds(_typed(table.get("thresholds", {}), dict, "thresholds")),
            [_workload(entry) for entry in _list(table.get("workloads", []), dict, "workloads")],
            [_acceptance(entry) for entry in _list(table.get("accept", []), dict, "accept")],
            parse_programs(scripts, pytest, calls, project or path.parent),
            _known(
                _typed(table.get("unchecked", "warn"), str, "unchecked").lower(),
                ["warn", "fail"],
                "unchecked",
            )
            == "fail",
            tuple(map(_requirement, _list(table.get("requires", []), str, "requires"))),
        )
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None


def _requirement(text: str) -> str:
    try:
        return str(Requirement(text))
    except InvalidRequirement:
        raise UsageError(
            f'{text!r} in requires is not a requirement. Write it as in "einops>=0.7".'
        ) from None


def parse_threshold(text: str) -> tuple[str, str, float]:
    """`[OP:]METRIC=5%`, as given on the command line."""
    where, equals, value = text.partition("=")
    if not equals:
        raise UsageError(f"--threshold {text}: write it as METRIC=5% or OP:METRIC=5%.")
    op, _, metric = where.rpartition(":")
    return _threshold(op or "*", metric, value)


def _threshold(op: str, metric: str, value: Any) -> tuple[str, str, float]:
    metric = _known(_key(metric), _JUDGED, "the thresholds")
    # A bare 5 could mean 5% or 500%, so the sign is required.
    if isinstance(value, str) and value.strip().endswith("%"):
        with contextlib.suppress(ValueError):
            percentage = float(value.strip()[:-1])
            if 0 <= percentage < 1e9:
                return op.lower(), metric, percentage / 100
    raise UsageError(f'The threshold of {metric} is {value!r}. Give a percentage in quotes, such as "5%".')


def _thresholds(table: dict[str, Any]) -> list[tuple[str, str, float]]:
    general = [
        _threshold("*", metric, value) for metric, value in table.items() if not isinstance(value, dict)
    ]
    by_op = {op: inner for op, inner in table.items() if isinstance(inner, dict)}
    return general + [_threshold(op, *item) for op, inner in by_op.items() for item in inner.items()]


def _workload(entry: Any) -> tuple[str, Workload]:
    table = _table(
        entry, "a workload", ["op", "name", "params", "dtype", "large"], required=["op", "name", "params"]
    )
    dtype = _known(_typed(table.get("dtype", "float32"), str, "dtype").lower(), DTYPES, "dtype")
    name = _typed(table["name"], str, "name")
    params = _typed(table["params"], dict, "params")
    large = _typed(table.get("large", True), bool, "large")
    return _typed(table["op"], str, "op").lower(), Workload(name, params, dtype=dtype, large=large)


def _acceptance(entry: Any) -> Acceptance:
    table = _table(
        entry, "an accepted finding", ["finding", "reason", "until"], required=["finding", "reason"]
    )
    try:
        until = Version(_typed(table["until"], str, "until")) if "until" in table else None
    except InvalidVersion:
        raise UsageError(f'until = {table["until"]!r} is not a version such as "2.1".') from None
    return Acceptance(_typed(table["finding"], str, "finding"), _typed(table["reason"], str, "reason"), until)


def _key(key: str) -> str:
    return key.strip().lower().replace("-", "_")


def _table(value: Any, where: str, keys: list[str], required: Iterable[str] = ()) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, item in _typed(value, dict, where).items():
        if _known(_key(key), keys, where) in table:
            raise UsageError(f"{where} has `{_key(key)}` in two spellings. Keep one.")
        table[_key(key)] = item
    for key in required:
        if table.get(key, "") == "":
            raise UsageError(f"{where} needs `{key}`.")
    return table


def _known(word: str, known: Iterable[str], where: str) -> str:
    if word not in known:
        raise UsageError(
            f"{word!r} is not known in {where}.{suggestion(word, known)} Known: {', '.join(known)}."
        )
    return word


def _typed(value: Any, kind: type, where: str) -> Any:
    if not isinstance(value, kind):
        wanted = {str: "text in quotes", dict: "a table", list: "a list in brackets", bool: "true or false"}[
            kind
        ]
        raise UsageError(f"{where} must be {wanted}, not {reprlib.repr(value)}.")
    return value


def _list(value: Any, kind: type, where: str) -> list[Any]:
    return [_typed(item, kind, f"each entry of {where}") for item in _typed(value, list, where)]
