"""A gate on a project whose change only rewrites its ops in another correct way."""

import pytest

pytestmark = pytest.mark.slow

BY_HAND = """
import torch
def softmax(x):
    exponentials = (x.float() - x.float().amax(-1, keepdim=True)).exp()
    return (exponentials / exponentials.sum(-1, keepdim=True)).to(x.dtype)
def layer_norm(x):
    centred = x.float() - x.float().mean(-1, keepdim=True)
    return (centred * torch.rsqrt(centred.square().mean(-1, keepdim=True) + 1e-5)).to(x.dtype)
def row_sum(x):
    return x.sum(-1)
"""
BY_TORCH = """
import torch
def softmax(x):
    return x.float().softmax(-1).to(x.dtype)
def layer_norm(x):
    return torch.nn.functional.layer_norm(x.float(), x.shape[-1:]).to(x.dtype)
def row_sum(x):
    return x.flip(-1).sum(-1)
"""


def test_the_suite_that_init_writes_lets_them_pass_both_ways(cli, write, tmp_path):
    by_hand = write(tmp_path / "by hand", {"mk/__init__.py": BY_HAND})
    by_torch = write(tmp_path / "by torch", {"mk/__init__.py": BY_TORCH})
    assert "3 of 3" in cli("init", cwd=by_hand).out
    for old, new in ((by_hand, by_torch), (by_torch, by_hand)):
        done = cli("gate", old, new, "--only", "numerics", "--no-causes", cwd=by_hand)
        assert done.status == 0, done.out
        assert {finding["status"] for finding in done.report["findings"]} == {"same", "changed"}
