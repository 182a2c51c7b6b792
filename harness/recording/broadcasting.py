"""A call in which a tensor that was broadcast has its own values, as RoPE's angles can for each sequence."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from harness.cases.case import specs
from harness.cases.tensors import Tensors
from harness.recording import sizes
from harness.recording.model import Sizes
from harness.suite.op import Args
from harness.suite.tensors import RecordedFloats


class Widening(NamedTuple):
    """A dimension of 1, in all tensors of one shape, and the size that it gets."""

    paths: tuple[str, ...]
    axis: int
    size: int

    def applied_to(self, args: Args) -> Args:
        def change(path: str, value: Any) -> Any:
            if path not in self.paths:
                return value
            shape = [self.size if axis == self.axis else each for axis, each in enumerate(value.shape)]
            return dataclasses.replace(value, shape=shape, strides=None, offset=0)

        return sizes.rewritten(args, change, Sizes.GUESSED)

    def with_first_repeated(self, inputs: Tensors) -> Tensors:
        """The widened inputs, with the values that broadcasting would give them."""
        first = {path: inputs[path].narrow(self.axis, 0, 1) for path in self.paths}
        return inputs | {path: each.expand_as(inputs[path]).contiguous() for path, each in first.items()}


def widenings(args: Args) -> list[Widening]:
    """To the size that the largest tensor has there, counting dimensions from either end."""
    shapes = {
        path: tuple(spec.shape) for path, spec in specs(args).items() if isinstance(spec, RecordedFloats)
    }
    if not shapes or not sizes.movable(args):
        return []
    largest = max(shapes.values(), key=math.prod)

    def of(shape: tuple[int, ...]) -> Iterator[Widening]:
        paths = tuple(path for path, each in shapes.items() if each == shape)
        for axis in (axis for axis, size in enumerate(shape) if size == 1):
            beside = (largest[axis], largest[axis - len(shape)])
            yield from (Widening(paths, axis, size) for size in beside if size > 1)

    smaller = (shape for shape in shapes.values() if shape != largest and len(shape) <= len(largest))
    return list(dict.fromkeys(each for shape in smaller for each in of(shape)))
