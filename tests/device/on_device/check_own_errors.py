"""An error of the device's own is a gap in what was checked. One that a GPU would raise too is the program's."""

import pytest
import torch
import triton
import triton.language as tl

from harness.device.faults import CannotExecute
from harness.device.triton import frontend, ir, scheduler
from harness.device.triton.operations import BUILDERS


def fail(*_):
    raise KeyError("planted")


@pytest.mark.parametrize(
    ("step", "plant"),
    [
        (1, lambda patch: patch.setattr(frontend, "key_of", fail)),
        (2, lambda patch: patch.setattr(frontend, "module_of", fail)),
        (3, lambda patch: patch.setattr(ir, "parse", fail)),
        (4, lambda patch: patch.setitem(BUILDERS, "tt.load", fail)),
        (5, lambda patch: patch.setattr(scheduler, "run_grid", fail)),
    ],
)
def test_a_bug_at_any_stage_is_owned(monkeypatch, tmp_path, step, plant):
    @triton.jit
    def advance(x, STEP: tl.constexpr):
        tl.store(x, tl.load(x) + STEP)

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    plant(monkeypatch)
    words = r"advance because of a bug in kernel-harness \(KeyError: 'planted', at \w+\.py:\d+\)"
    with pytest.raises(CannotExecute, match=words):
        advance[(1,)](torch.zeros(1, device="cuda"), step)


def test_a_kernel_that_triton_refuses_with_a_plain_error_keeps_it():
    @triton.jit
    def advance(x):
        tl.store(x, tl.load(x) + 1)

    with pytest.raises(ValueError, match="misspelt"):
        triton.compile(triton.compiler.ASTSource(advance, {"misspelt": "*fp32"}))
