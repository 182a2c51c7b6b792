"""What users rely on may grow, and may not shrink or change.

To pin what was added: python -m tests.test_compatibility > tests/fixtures/interface.txt
The other fixtures were written by the version that they name, and are never written again.
"""

import argparse
import inspect
import json
import shutil
from pathlib import Path

import jsonschema
import pytest

import harness
import harness.strategies
from harness.cases.case import Case
from harness.cli.arguments import FORMATS, parser
from harness.report import store

FIXTURES = Path(__file__).parent / "fixtures"
REPORT = FIXTURES / "report-format-1.json"
PROJECT = FIXTURES / "project-0.1.0"
RIGHT = "def double(x):\n    return x + x\n"
WRONG_IF_STRIDED = "def double(x):\n    return 2 * x if x.is_contiguous() else 3 * x\n"


def python_api():
    named = {
        f"{m.__name__}.{name}": getattr(m, name) for m in (harness, harness.strategies) for name in m.__all__
    }
    named |= {f"harness.Binding.{name}": getattr(harness.Binding, name) for name in ("op", "shim", "form")}
    for name, value in named.items():
        yield name
        if not inspect.isfunction(getattr(value, "__init__", None)) and not inspect.isfunction(value):
            continue
        parameters = inspect.signature(value).parameters.values()
        yield f"{name} requires {sorted(p.name for p in parameters if p.default is p.empty)}"
        for at, p in enumerate(parameters):
            yield f"{name} takes {p.name}" + ("" if p.default is p.empty else f"={p.default!r}")
            if p.kind is not p.KEYWORD_ONLY:
                yield f"{name} takes {p.name} at {at}"


def command_line(command, name="harness"):
    yield f"{name} requires {[a.metavar for a in command._actions if a.required]}"
    for at, action in enumerate(a for a in command._actions if not a.option_strings):
        yield f"{name} takes {action.metavar} at {at}, nargs {action.nargs}"
    for action in command._actions:
        if isinstance(action, argparse._SubParsersAction):
            for word, inner in action.choices.items():
                yield from command_line(inner, f"{name} {word}")
        for flag in action.option_strings if action.dest != "help" else ():
            kind = type(action).__name__.strip("_").removesuffix("Action")
            yield f"{name} {flag}: {kind}, nargs {action.nargs}, default {action.default!r}"
            yield from (f"{name} {flag} {choice}" for choice in action.choices or ())


def interface():
    """A line for each promise, so that an addition only adds lines."""
    return [*python_api(), *command_line(parser())]


def test_the_api_and_the_command_line_keep_their_promises():
    assert set((FIXTURES / "interface.txt").read_text().splitlines()) - set(interface()) == set()


def within(old, new):
    """`new` without the fields that `old` lacks."""
    if isinstance(old, dict):
        return {key: within(old[key], new[key]) for key in old}
    return [within(*pair) for pair in zip(old, new, strict=True)] if isinstance(old, list) else new


def test_a_report_of_format_1_loses_nothing_and_is_still_judged(cli):
    saved = json.loads(REPORT.read_text())
    jsonschema.validate(saved, store.json_schema())
    assert within(saved, json.loads(cli("report", REPORT, "--format", "json").out)) == saved
    assert cli("gate", "--report", REPORT).status == 1
    cases = [finding["case"] for finding in saved["findings"] if finding["case"]]
    assert cases and within(cases, [Case.from_json(case).to_json() for case in cases]) == cases


@pytest.mark.parametrize("form", FORMATS)
def test_a_report_of_format_1_opens_in_every_format(cli, form):
    done = cli("report", REPORT, "--all", "--format", form)
    assert (done.status, "gradient transposed" in done.words.replace("-", " ")) == (0, True)


def test_a_history_of_format_1_loses_nothing(cli):
    saved = json.loads((PROJECT / "history.json").read_text())
    assert within(saved, json.loads(cli("report", PROJECT / "history.json", "--format", "json").out)) == saved
    assert (
        "forward, with input expanded, narrowed, sliced or transposed"
        in cli("report", PROJECT / "history.json").words
    )


@pytest.mark.slow
def test_a_project_s_suite_policy_and_saved_cases_still_run(cli, write, tmp_path):
    project = shutil.copytree(PROJECT, tmp_path / "project")
    write(tmp_path, {"old/toy/__init__.py": RIGHT, "new/toy/__init__.py": WRONG_IF_STRIDED})
    done = cli("gate", tmp_path / "old", tmp_path / "new", "--cases", 1, "--no-causes", cwd=project)
    saved = json.loads((project / "report.json").read_text())["findings"]
    regressions = {f["id"]: f["waived"] for f in saved if f["status"] == "regressed"}
    assert done.status == 1 and any(regressions.values())
    assert regressions.items() <= {f["id"]: f["waived"] for f in done.found(status="regressed")}.items()
    assert "production" in done.classes(kind="performance")
    replay = ["replay", "numerics.double.forward.input-transposed", "--report", project]
    assert [cli(*replay, tmp_path / side, cwd=project).status for side in ("old", "new")] == [0, 1]


if __name__ == "__main__":
    print(*interface(), sep="\n")
