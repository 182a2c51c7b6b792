import contextlib
import math
import tempfile
import textwrap
from pathlib import Path

import pytest

from harness.checks.scripts.findings import findings_of, summary_of
from harness.checks.scripts.procedure import Procedure
from harness.programs.script_runs import Script
from harness.targets.release import Release
from harness.worker.process import Pool
from harness.worker.script_messages import Instructions


@pytest.fixture(scope="module")
def pool():
    with Pool([], "cpu") as made:
        yield made


@pytest.fixture
def releases(write, tmp_path):
    """Write the package `toy`, a copy with these replacements, and the project's files."""

    def make(package, edits, files):
        old = new = "import torch\n" + textwrap.dedent(package)
        for before, after in edits.items():
            assert before in new
            new = new.replace(before, after)
        write(tmp_path, {"old/toy/__init__.py": old, "new/toy/__init__.py": new})
        return write(tmp_path / "project", files)

    return make


@pytest.fixture
def compared(pool, releases, tmp_path):
    """Run a script on both releases, without the search of its calls. Gives the findings and the summary."""

    def compare(package, edits, script, steps=100):
        imports = "import torch\n" if "import toy" in script else "import torch, toy\n"
        project = releases(package, edits, {"train.py": imports + textwrap.dedent(script)})
        old, new = (Release("toy", side, "", tmp_path / side, "toy") for side in ("old", "new"))
        # A data loader's sockets go in the scratch folder, and their paths must be short.
        with contextlib.chdir(project), tempfile.TemporaryDirectory() as scratch:
            pool.launcher(old).restart()  # A worker starts in its launcher's folder.
            program = Script(["train.py"], pool, Path(scratch), wants_cuda=False)
            instructions = Instructions("", "toy", steps)
            first = program.run(old, instructions, 120)
            assert first.is_whole, first.ending.failure
            outcome = Procedure(program, old, new, math.inf, print).compare(first, instructions)
            findings = [each.finding for each in findings_of(program, outcome, new)]
            return findings, summary_of(program, outcome, None)

    return compare


@pytest.fixture
def gate(cli, releases):
    def run(package, edits, script, *flags, name="train.py"):
        text = script if name.endswith(".ipynb") else "import torch, toy\n" + textwrap.dedent(script)
        project = releases(package, edits, {name: text})
        flags = ("--script", name, "--only", "numerics", "--cases", 1, *flags)
        return cli("gate", "../old", "../new", *flags, cwd=project)

    return run
