"""State that an earlier `impl` saved still loads, and continues as it did there.

`checkpoints_0.1.0.jsonl` was written by commit e0cb665 on a CPU. For each class it has the state after four
steps, and the parameter four steps later.
"""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from impl import optim

LINES = Path(__file__).with_name("checkpoints_0.1.0.jsonl").read_text().splitlines()


@pytest.mark.parametrize("saved", [json.loads(line) for line in LINES], ids=lambda saved: saved["class"])
def test_an_old_checkpoint_continues_the_same_way(saved):
    param = torch.nn.Parameter(torch.tensor(saved["parameter"]))
    state = {name: value if name == "step" else torch.tensor(value) for name, value in saved["state"].items()}
    optimizer = getattr(optim, saved["class"])([param])
    optimizer.load_state_dict({"state": {0: state}, "param_groups": saved["param_groups"]})
    for _ in range(4):
        param.grad = (3 * param.detach()).sin() + 0.1
        optimizer.step()
    # Not bit for bit, since the last bit of a sine depends on the processor.
    torch.testing.assert_close(param.detach(), torch.tensor(saved["four steps later"]), rtol=1e-6, atol=1e-6)


def test_a_whole_pickled_optimizer_finds_its_class():
    """In a new process, as a pickle of 0.1.0 names it."""
    program = r"import pickle; print(pickle.loads(b'cimpl.optim.kin\nLion\n.').__name__)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "Lion\n"
