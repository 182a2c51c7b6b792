"""Programs for an optimizer: parameters, and steps of three kinds.

A list holds a gradient, or None, for each parameter. `{"lr": x}` sets every group's learning rate.
`"resume"` saves the optimizer, builds a new one and loads that.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from hypothesis import strategies as st

from harness import Args, Floats

Shape = tuple[int, ...]
Cases = st.SearchStrategy[Args]

SHAPE = st.sampled_from([(2, 3), (5,), (4, 8), (2, 3, 2, 2), (3, 11), (33,), (2, 4, 3, 3)])
# RAdam's rectified steps begin with the sixth. The engine drops the steps that a finding does not need.
LENGTH = st.integers(7, 9)


def program(shapes: Sequence[Shape], length: int) -> Args:
    """The value classes bend only the gradients: beside a huge parameter, any update is lost in rounding."""
    return {
        "params": [Floats(shape, grad=False, std=0.5, extremes=False) for shape in shapes],
        "steps": [[Floats(shape, grad=False) for shape in shapes] for _ in range(length)],
    }


def programs(shapes: st.SearchStrategy[Sequence[Shape]]) -> Cases:
    return st.builds(program, shapes, LENGTH)


ORDINARY = programs(st.lists(SHAPE, min_size=1, max_size=2))
SEVERAL = programs(st.lists(SHAPE, min_size=2, max_size=3))


def having(cases: Cases, **more: Any) -> Cases:
    return cases.map(lambda args: {**args, **more})


@st.composite
def scaled(draw: st.DrawFn, dtype: str, least: int, most: int) -> Args:
    """Gradients near powers of ten in this range, mostly the same one, in this dtype whatever the case's."""
    args, std = draw(ORDINARY), st.integers(least, most).map(lambda power: 10.0**power)
    usual = draw(std)
    scales = [draw(st.just(usual) | std) for _ in args["steps"]]
    return {
        "params": [replace(param, dtype=dtype) for param in args["params"]],
        "steps": [
            [replace(grad, std=scale, dtype=dtype, extremes=False) for grad in step]
            for step, scale in zip(args["steps"], scales, strict=True)
        ],
    }


@st.composite
def missing(draw: st.DrawFn, cases: Cases, starts: st.SearchStrategy[int]) -> Args:
    args, start, length = draw(cases), draw(starts), draw(st.integers(1, 3))
    index = draw(st.integers(0, len(args["params"]) - 1))
    for step in args["steps"][start : start + length]:
        if isinstance(step, list):
            step[index] = None
    return args


@st.composite
def interrupted(draw: st.DrawFn, cases: Cases, interruption: st.SearchStrategy[Any]) -> Args:
    """One interruption between two updates, and perhaps another anywhere."""
    args = draw(cases)
    places = [draw(st.integers(1, 5)), *draw(st.lists(st.integers(0, 6), max_size=1))]
    for place in places:
        args["steps"].insert(place, draw(interruption))
    return args


@st.composite
def grouped(draw: st.DrawFn, cases: Cases) -> Args:
    """The first parameter takes the optimizer's options, and the rest have their own."""
    args = draw(cases)
    own = {"lr": draw(st.sampled_from([0.03, 0.2])), "betas": (0.6, 0.8), "weight_decay": 0.3}
    return {**args, "groups": [{"params": [0]}, {"params": list(range(1, len(args["params"]))), **own}]}


def shaped(*choices: Sequence[Shape]) -> Cases:
    return programs(st.sampled_from(choices))


RESUME, NEW_LR = st.just("resume"), st.sampled_from([0.05, 0.3, 0.0]).map(lambda lr: {"lr": lr})
KINDS = {
    "gradients of any scale": scaled("float32", -12, 12),  # As far as float32 holds their squares.
    # Their squares underflow unless the moments are wider, and are still so after loading a checkpoint.
    "small float16 gradients": scaled("float16", -5, -4),
    "small float16 gradients and a resume": interrupted(scaled("float16", -5, -4), RESUME),
    "a gradient missing for a while": missing(SEVERAL, st.integers(1, 3)),
    "a gradient missing at first": missing(SEVERAL, st.just(0)),
    "an element whose gradient is always 0": having(ORDINARY, zero_element=True),
    "a reused gradient buffer": having(ORDINARY, reuse_buffers=True),
    "parameter groups": grouped(SEVERAL),
    "a changed learning rate": interrupted(ORDINARY, NEW_LR),
    "save and resume": interrupted(ORDINARY, RESUME),
    "a busy schedule": missing(interrupted(interrupted(grouped(SEVERAL), RESUME), NEW_LR), st.integers(0, 5)),
    "an empty parameter first": programs(st.tuples(st.sampled_from([(0,), (0, 3)]), SHAPE)),
    "an empty parameter last": programs(st.tuples(SHAPE, st.sampled_from([(0,), (0, 3)]))),
    "a parameter of one element": shaped([()], [(1,)], [(1, 1), (2, 3)]),
    "thousands of elements": shaped([(2049,)], [(65, 67), (5,)], [(3,), (32, 64)]),
}


def transformer(layers: int, width: int, vocabulary: int, context: int) -> Args:
    """One step on the parameters of a GPT-2 of this size, to be timed."""
    norm: list[Shape] = [(width,), (width,)]
    linears = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    block = [*norm, *norm, *linears, *(shape[1:] for shape in linears)]
    return {**program([(vocabulary, width), (context, width), *block * layers, *norm], 1), "record": False}


def moving(moments: int) -> Callable[..., tuple[int, int]]:
    """The least work of a step: it reads a gradient, and reads and writes a parameter and its moments."""

    def least_work(aspect: str, **args: Any) -> tuple[int, int]:
        sizes = [(param.numel(), param.element_size()) for param in args["params"]]
        return sum(count * (3 * size + 2 * moments * max(size, 4)) for count, size in sizes), 0

    return least_work
