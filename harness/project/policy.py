"""A change can edit the suite and the policy that judge it. This notices that, or uses the base's copies."""

import os
from pathlib import Path

from harness.common.errors import UsageError
from harness.project.config import Config, load_config, read_table
from harness.project.programs import Programs
from harness.suite.files import files_of
from harness.targets import git


def base_config(config_file: Path, commit: str, scratch: Path) -> Path | None:
    """The base's pyproject.toml, among its own files in `scratch`."""
    try:
        git.export(config_file.parent, commit, scratch)
    except git.GitFailed:
        return None  # The project's folder is itself new.
    return scratch / config_file.name if (scratch / config_file.name).is_file() else None


def programs_under_base(base: Programs, edited: Programs) -> Programs:
    """Programs are the change's own, wherever it has moved them. It cannot drop one that is still there."""
    scripts = [each for each in base.scripts if os.path.isfile(each[0]) and each not in edited.scripts]
    calls = [each for each in base.calls if each.is_file() and each not in edited.calls]
    pytest = edited.pytest or base.pytest
    return Programs(
        [*edited.scripts, *scripts], pytest, [*edited.calls, *calls], may_be_gone=pytest == base.pytest
    )


def _contents(config: Config, root: Path) -> dict[str, bytes]:
    files = [file for suite in config.suites for file in files_of(suite)]
    return {os.path.relpath(f, root): f.read_bytes().replace(b"\r\n", b"\n") for f in files if f.is_file()}


def changes(config_file: Path, base_file: Path | None) -> list[str]:
    """What differs from the base in `[tool.harness]` and in the suites that it names."""
    try:
        table, base = (read_table(base_file), load_config(base_file)) if base_file else ({}, Config())
    except UsageError:
        return ["[tool.harness]"]  # Repairing a broken policy must not be blocked by it.
    before = _contents(base, base_file.parent) if base_file else {}
    present = config_file.is_file()
    after = _contents(load_config(config_file), config_file.parent) if present else {}
    changed = sorted(name for name in before | after if before.get(name) != after.get(name))
    edited_table = read_table(config_file) if present else {}
    if table != edited_table:
        changed.insert(0, "[tool.harness]")
    return changed
