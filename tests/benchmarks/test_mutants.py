"""The detection score must be able to tell a fault from a harmless edit, and a survivor from a catch."""

import ast
import dataclasses
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.mutants import edits
from benchmarks.mutants.scoring import score
from benchmarks.mutants.trying import Result

pytestmark = pytest.mark.slow

pytest.importorskip("triton")
ROOT = Path(__file__).parents[2]


def test_every_edit_changes_one_place_and_leaves_valid_code(tmp_path):
    kinds, seen = edits.FAULTS | edits.SAME_BITS | edits.OTHER_BITS, set()
    for file in (
        "impl/blocksparse/kernels/rows.py",
        "impl/blocksparse/distribution.py",
        "impl/norms/rows.py",
        "impl/norms/kernels/activations.py",
        "impl/optim/kernels/adam.py",
        "impl/optim/kernels/launching.py",
    ):
        original = (ROOT / file).read_text()
        for edit in (edit for function in edits.functions(ROOT, file) for edit in function.edits(kinds)):
            (tmp_path / "copy.py").write_text(original)
            edits.apply([dataclasses.replace(edit, file="copy.py")], tmp_path)
            edited = (tmp_path / "copy.py").read_text()
            ast.parse(edited)
            assert edited.splitlines()[edit.end[0] :] == original.splitlines()[edit.end[0] :]
            assert edited.splitlines()[: edit.start[0] - 1] == original.splitlines()[: edit.start[0] - 1]
            seen |= {edit.kind} if edited != original else set()
    assert seen == set(kinds)


def test_a_label_does_not_excuse_a_fault_that_changed_a_result():
    label = "accelerated_scan/scalar.py forward_scan: `BLOCK` -> `2048`"
    caught = Result("toy", "race", "an edit", "", True, True, True, False, True, None, "", 0)
    labelled = dataclasses.replace(caught, label_key=label, regressed=False)
    assert score([caught, dataclasses.replace(labelled, differs=False)])
    assert not score([caught, labelled])


@pytest.mark.extended
def test_faults_are_scored_beside_assert_close():
    command = ["-m", "benchmarks.mutants", "blksprs==1.10.2", "--op", "flow_push", "--count", "1"]
    command += ["--kind", "dropped initialisation", "--kind", "store for add", "--kind", "reordered"]
    done = subprocess.run([sys.executable, *command], cwd=ROOT, capture_output=True, text=True)
    words = " ".join(done.stdout.split())
    assert done.returncode == 0, done.stdout + done.stderr
    assert "store for add 1 1 1 1" in words
    assert "2 of 2 faults that change behaviour were reported. Of 1 harmless edits" in words
