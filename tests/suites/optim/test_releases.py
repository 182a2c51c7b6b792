"""The bindings, on real releases."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from impl import optim
from suites.optim.pytorch_optimizer_binding import adds_eps_first

pytestmark = pytest.mark.slow


def findings(folder, *command):
    done = subprocess.run(
        [sys.executable, "-m", "harness", *command, "--only", "numerics", "--cases", "1", "--out", folder],
        env={**os.environ, "PYTHONPATH": str(Path(__file__).parents[3])},
        capture_output=True,
        text=True,
    )
    report = folder / "report.json"
    assert report.exists(), done.stdout + done.stderr
    return {f["id"].removeprefix("numerics."): f for f in json.loads(report.read_text())["findings"]}


@pytest.mark.extended
def test_pytorch_optimizer_3_10_breaks_stable_adamw_at_its_first_step(tmp_path):
    releases = ["pytorch-optimizer==3.9.0", "pytorch-optimizer==3.10.0"]
    found = findings(tmp_path, "compare", *releases, "--op", "stable_adamw", "--no-causes")
    broken = found["stable_adamw.forward.ordinary"]
    assert (broken["status"], len(broken["case"]["args"]["steps"])) == ("regressed", 1)


def test_the_place_of_eps_is_read_from_one_step():
    assert adds_eps_first(optim.FairseqAdam)
    assert not adds_eps_first(optim.AdamP)


@pytest.mark.extended
def test_fairseq_keeps_its_update_and_changes_its_choice(tmp_path):
    found = findings(tmp_path, "compare", "fairseq==0.9.0", "fairseq==0.12.2", "--no-causes")
    assert found["fairseq_adam.forward.ordinary"]["status"] == "same"
    assert found["adam_selection.forward.ordinary"]["status"] == "same"
    by_class = {f["input_class"]: f for f in found.values() if f["op"] == "adam_selection"}
    assert by_class["tpu"]["status"] == "changed"
    assert by_class["tpu"]["summary"] == "right (before: it has no tpu)"
    assert by_class["fp16_adam_stats"]["new"]["state"] == "right"
