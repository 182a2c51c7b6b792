"""The steps of `harness init`, and the files that it writes."""

import contextlib
import json
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from harness.common.errors import UsageError
from harness.common.files import write_text
from harness.project.config import read_table
from harness.project.request import resolve_device
from harness.report.formatting import listed
from harness.scaffold import functions, locating
from harness.scaffold.functions import SUITE
from harness.scaffold.sampling import try_tests
from harness.suite.loading import load_suites
from harness.targets.index import Index
from harness.targets.install import Installer, package_named_by
from harness.targets.spec import parse_target
from harness.worker.process import Pool

WORKFLOW = Path(".github/workflows/kernel-harness.yml")
_CONFIG = Path("pyproject.toml")
_WORKFLOW = """name: kernel-harness
on:
  pull_request:
  push:  # It caches the results of the tests, which pull requests then need not produce.
    branches: [main, master]
permissions:
  contents: read
jobs:
  gate:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0
          persist-credentials: false
          submodules: recursive
      # Set this to the repository and release that you installed kernel-harness from.
      - uses: {action}
"""


def initialise(package: str | None, index: Index, action: str, progress: Callable[[str], None]) -> list[str]:
    """Returns what was done, in words. No file that is already there is overwritten."""
    start = Path.cwd()
    project = locating.project_folder(package)
    top = next((each for each in (project, *project.parents) if (each / ".git").exists()), start)
    index = replace(index, find_links=[folder.resolve() for folder in index.find_links])
    with contextlib.chdir(project):
        done = _configure(package, index, top, os.path.relpath(project, start), progress)
    workflow = Path(os.path.relpath(top / WORKFLOW))
    if workflow.exists():
        done.append(f"{workflow}: kept as it was")
    else:
        folder = json.dumps(project.relative_to(top).as_posix(), ensure_ascii=False)
        inputs = f"        with:\n          folder: {folder}\n" if project != top else ""
        write_text(workflow, _WORKFLOW.format(action=action) + inputs)
        done.append(f"{workflow}: gates pull requests with {action}; check that line")
    where = f" in {os.path.relpath(project)}" if project != start else ""
    return [*done, f"Next: commit these, and run `harness gate`{where} on a branch."]


def _configure(
    package: str | None, index: Index, top: Path, shown: str, progress: Callable[[str], None]
) -> list[str]:
    """In the project's folder, which the user knows as `shown`."""
    spec = parse_target(".")
    package = package or package_named_by(spec)
    if not package:
        raise UsageError(
            "Cannot tell which package is here. Run this in its project folder, or pass --package NAME. "
            "For a single NAME.py, that is its name."
        )
    if SUITE.exists() or (_CONFIG.exists() and read_table(_CONFIG)):
        raise UsageError(
            f"This project already has {SUITE} or [tool.harness]. Edit them, or remove them to start again."
        )
    index = index.showing(lambda step: progress(f"installing {package}: {step}"))
    installer = Installer(load_suites().package(package), index)
    with Pool([], resolve_device("auto")) as pool:
        pool.show = progress
        trial = try_tests(
            locating.tests_of(_CONFIG, top),
            installer,
            spec,
            pool,
            progress,
        )
    progress("trying the public functions")
    # Where there are tests, guessed arguments are not worth minutes of compiling.
    release = replace(trial.release, build_limit=1.0) if trial.paths else trial.release
    suite, summary = functions.first_suite(package, release)
    lists = {"suites": [str(SUITE)] if suite else [], "pytest": trial.paths, "requires": trial.requires}
    table = f'\n[tool.harness]\npackage = "{package}"\nunchecked = "fail"\n'
    table += "".join(
        f"{key} = {json.dumps(items, ensure_ascii=False)}\n" for key, items in lists.items() if items
    )
    if suite:
        write_text(SUITE, suite)
    with _CONFIG.open("a", encoding="utf-8") as file:
        file.write(table)
    gated = (
        f", which gates on {listed(trial.paths, 3)} and the calls made there"
        if trial.paths
        else ", with no tests to gate on"
    )
    return [
        f"{Path(shown, SUITE)}: {summary}" if suite else f"No suite was written: {summary}",
        f"{Path(shown, _CONFIG)}: added [tool.harness]{gated}",
        *(f"  {note}" for note in trial.notes),
    ]
