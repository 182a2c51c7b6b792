"""Faults that only show with an option that the script leaves alone."""

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("options")]

OLD = """
import torch

def smoothed(x, smoothing=0.0):
    if smoothing > 0:
        x = x * (1 - smoothing)
    return x + 1

def capped(x, cap: float | None = None):
    if cap is not None:
        x = cap * (x / cap).tanh()
    return x + 2

def normalised(x, eps=1e-5):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()

def picked(x, labels, ignored=-100):
    values = x.gather(1, labels.clamp(min=0)[:, None])[:, 0]
    if (labels == ignored).any():
        values = values.masked_fill(labels == ignored, 0)
    return values

def both(x, first=False, second=False):
    if first:
        x = 3 * x
        if second:
            x = x - 4
    return x + 5

def armed(x, extra=False, halve=False):
    y = x / 2 if halve else x
    return x + (y if extra else 9)

def in_half(x, fast=False):
    if fast:
        x = x * 6
    return x + 7

def wide(x, tiled=False):
    if tiled:
        x = x[:, :].neg()
    return x + 8

def summed(x, dim=-1):
    return x.cumsum(dim)

def checked(x, mode="floor"):
    if mode != "floor":
        raise ValueError(mode)
    return x.floor()

def reworded(x, scale=1.0, shift=0.0, bias: torch.Tensor | None = None):
    return x * scale + shift + (0 if bias is None else bias)
"""
FAULTS = {
    "smoothed": {"(1 - smoothing)": "(1 + smoothing)"},
    "capped": {"(x / cap).tanh()": "x.tanh()"},
    "normalised": {"+ eps)": "+ 1e-5)"},
    "picked": {"ignored, 0)": "ignored, 1)"},
    "both": {"3 * x": "x * 3", "x - 4": "x + 4"},
    "armed": {"(y if extra": "(x if extra"},
    "in_half": {"x * 6": "x * (5 + (x.itemsize > 2))"},
    "wide": {"x[:, :].neg()": "torch.cat([x[:, :3000].neg(), x[:, 3000:]], 1)"},
    "summed": {"cumsum(dim)": "cumsum(-1)"},
    "checked": {'if mode != "floor"': "if mode is None"},
}
SCRIPT = """
import torch, toy
x = torch.randn(4, 8)
for name in ("smoothed", "capped", "normalised", "both", "in_half", "wide", "summed", "checked", "reworded"):
    getattr(toy, name)(x)
toy.armed(x)
toy.picked(x, torch.tensor([3, 1, 7, 0]))
"""


@pytest.fixture(scope="module")
def compared(cli, write, tmp_path_factory):
    new = OLD.replace("x * scale + shift", "shift + scale * x")
    for edits in FAULTS.values():
        for before, after in edits.items():
            assert new.count(before) == 1
            new = new.replace(before, after)
    files = {"old/toy/__init__.py": OLD, "new/toy/__init__.py": new, "use.py": SCRIPT}
    folder = write(tmp_path_factory.mktemp("options"), files)
    flags = ["--script=use.py", "--only=numerics", "--cases=1", "--device=cpu", "--no-causes"]
    return cli("compare", "old", "new", *flags, cwd=folder)


@pytest.mark.parametrize("op", FAULTS)
def test_the_fault_is_found(compared, op):
    found_in = {each["input_class"] for each in compared.found(op=f"toy.{op}", status="regressed")}
    assert found_in
    assert all(
        name.startswith(("other options", "an invalid option", "sizes at a threshold")) for name in found_in
    )


def test_every_changed_line_ran(compared):
    assert compared.report["unchecked"] == []


def test_a_rewording_passes_with_every_option(compared):
    assert {each["status"] for each in compared.found(op="toy.reworded")} == {"same"}
    assert compared.found(op="toy.reworded", input_class="other options")
