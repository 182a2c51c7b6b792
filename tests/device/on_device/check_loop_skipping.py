"""A launch that runs only the ends of its loops has, in the last turn, the integers of one that runs all."""

import pytest
import torch
import triton
import triton.language as tl


@triton.jit
def walk(turns, out, start, end, step, HOW: tl.constexpr):
    lanes = tl.arange(0, 2)
    value = lanes + 7
    previous = 0
    pointer = turns + lanes
    total = 0.0
    for index in range(start, end, step):
        tl.store(pointer, 1)
        tl.store(out + lanes, value)
        tl.store(out + 2, index)
        pointer += 2
        total += 1.0
        if HOW == "up":
            value += lanes * step + 3
        elif HOW == "down in two steps":
            value = value - 2 - step
        elif HOW == "wrapping":
            value += 2**27 + 1
        elif HOW == "by the index":
            value += index
        elif HOW == "modular":
            value = (value + 1) % 50
        elif HOW == "alternating":
            value = 5 - value
        elif HOW == "sometimes":
            if index % 5 == 4:
                value += 1
        elif HOW == "by what it loads":
            value += tl.load(out + 2) % 3
        elif HOW == "a turn behind":
            tl.store(out + 3, previous)
            previous = index
    tl.store(out + 4 + lanes, value)
    tl.store(out + 6, total.to(tl.int32) * 0)  # It keeps a float carried, whose sum skipping changes.


def run(how, start, end, step):
    turns = torch.zeros(len(range(start, end, step)), 2, dtype=torch.int32, device="cuda")
    out = torch.zeros(7, dtype=torch.int32, device="cuda")
    walk[(1,)](turns, out, start, end, step, how)
    return turns[:, 0].tolist(), out.tolist()


@pytest.fixture
def corners_only(device, monkeypatch):
    return lambda: monkeypatch.setattr(type(device), "runs_corners_only", True)


STEADY = ["up", "down in two steps", "wrapping", "constant"]
UNSTEADY = ["by the index", "modular", "alternating", "sometimes", "by what it loads", "a turn behind"]


@pytest.mark.parametrize("bounds", [(0, 100, 2), (5, 301, 7), (-40, 41, 3)])
@pytest.mark.parametrize("how", STEADY + UNSTEADY)
def test_only_a_steady_loop_is_skipped_and_it_ends_as_it_would_have(corners_only, how, bounds):
    every, expected = run(how, *bounds)
    corners_only()
    ran, actual = run(how, *bounds)
    assert actual == expected
    assert ran == ([1, *[0] * (len(every) - 3), 1, 1] if how in STEADY else every)
