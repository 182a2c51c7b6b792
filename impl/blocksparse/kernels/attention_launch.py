"""Starts the attention kernels, with tiles that suit the heads and fit the card."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from triton.runtime.errors import OutOfResources

from impl.blocksparse.attention import Scoring
from impl.blocksparse.kernels.tiles import launch
from impl.blocksparse.schedule import Schedule

# The bytes of one token in a head of 64, and of 128, in half precision.
NARROW_BYTES = 128
WIDE_BYTES = 256


@dataclass(frozen=True)
class Stages:
    """A kernel's pipeline depth for narrow and for wide heads, as measured on an H200.

    The loads of a partner's number and of its tiles share the stages: 3 fetch one tile ahead, and 5 two.
    Deeper is not always faster, since fewer programs then fit a multiprocessor's shared memory.
    """

    narrow: int
    wide: int


@dataclass(frozen=True, eq=False)
class Launcher:
    """The arguments that all three kernels take."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None
    bias: Tensor | None
    scoring: Scoring

    @property
    def width(self) -> int:
        heads, queries, _ = self.scoring.pattern.shape
        return len(self.q) // (heads * queries) * self.scoring.pattern.block

    @property
    def value_width(self) -> int:
        return self.width * len(self.v) // len(self.k)

    @property
    def scale_late(self) -> bool:
        """A positive scale keeps the order of the scores, so it can wait and share the exponent's product."""
        return self.bias is None and self.scoring.scale > 0

    def run(self, kernel: Any, stages: Stages, plan: Schedule, *tensors: Tensor | None) -> None:
        """`tensors` are the kernel's own arguments, which come between v and the schedule."""
        *preferred, smallest = self._tilings(stages)
        for tile, depth in preferred:
            try:
                self._launch(kernel, tile, depth, plan, tensors)
            except OutOfResources:  # It is raised before anything runs.
                continue
            return
        self._launch(kernel, *smallest, plan, tensors)

    def _tilings(self, stages: Stages) -> list[tuple[int, int]]:
        """Tokens in a tile and pipeline stages, fastest first. The later ones need less shared memory."""
        token_bytes = max(self.width, self.value_width) * self.q.element_size()
        tilings = []
        if token_bytes <= NARROW_BYTES:
            tilings.append((64, stages.narrow))
        elif token_bytes <= WIDE_BYTES:
            tilings.append((64, stages.wide))
        if token_bytes <= 2 * WIDE_BYTES:
            tilings.append((32, 2))
        return [*tilings, (16, 1)]

    def _launch(
        self, kernel: Any, tile: int, depth: int, plan: Schedule, tensors: tuple[Tensor | None, ...]
    ) -> None:
        scoring, block = self.scoring, self.scoring.pattern.block
        tile = min(tile, block)
        launch(
            kernel,
            len(plan.tasks) * block // tile,
            self.q,
            self.k,
            self.v,
            *tensors,
            plan.tasks,
            plan.partners,
            self.mask,
            scoring.mask_layout.slots if scoring.mask_layout else None,
            self.bias,
            scoring.bias_layout.slots if scoring.bias_layout else None,
            scoring.pattern.shape[2],
            float(scoring.scale),
            BLOCK=block,
            TILE=tile,
            WIDTH=self.width,
            VALUE_WIDTH=self.value_width,
            CAUSAL=scoring.causal,
            SCALE_LATE=self.scale_late,
            num_stages=depth,
        )
