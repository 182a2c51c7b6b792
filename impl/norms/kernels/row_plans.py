"""How the row norms share a matrix between programs. The limits were measured on an H200.

Each warp of a program repeats the work around a reduction, so a row goes to the fewest warps whose registers
can hold it.
"""

from dataclasses import dataclass
from typing import Any

from impl.norms.kernels.launching import ceil_div, power_of_two
from impl.norms.kernels.pieces import PERIOD

# The widest row that is read once in each direction.
WIDEST = 16384
# The columns that one program takes of a wider row.
PART = 4096
# A program takes several narrow rows, up to this many elements.
NARROW = 1024
# One warp's share of a piece: 8 elements for each thread, which is one load in half precision.
WARP_COLUMNS = 256
# With all the registers that a thread may have, this many warps fill a multiprocessor.
MOST_WARPS = 8


@dataclass(frozen=True)
class Plan:
    width: int
    warps: int
    block: int
    """The columns of a piece."""
    height: int = 1
    """The rows that a program holds."""
    parts: int = 1
    """The programs that share a row."""

    @property
    def pieces(self) -> int:
        return ceil_div(self.width, self.parts * self.block)

    @property
    def ragged(self) -> bool:
        return self.height == 1 and self.width % PERIOD.value != 0

    @property
    def elements(self) -> int:
        return self.height * self.block * self.pieces

    @property
    def resident(self) -> int:
        """How many programs of the backward pass share a multiprocessor."""
        programs = MOST_WARPS // self.warps
        if self.height > 1 or self.width > WIDEST:
            return 2 * programs  # These hold only 16 elements a thread.
        return programs

    @property
    def constants(self) -> dict[str, Any]:
        aligned = self.width
        if self.ragged:
            aligned -= 2 * (PERIOD.value - 1)
        return {
            "PIECES": self.pieces,
            "FULL": aligned // (self.parts * self.block),
            "BLOCK": self.block,
            "RAGGED": self.ragged,
            "num_warps": self.warps,
        }


def forward_plan(width: int, form: str, element_size: int) -> Plan:
    if not NARROW // 2 < width <= WIDEST:
        return _outer_plan(width)
    most_pieces = 8
    # LayerNorm reduces twice, and so gains the most from few warps.
    if form == "layer" and element_size == 2:
        most_pieces = 16 if width % PERIOD.value == 0 else 12
    return _by_warps(width, power_of_two(ceil_div(width, most_pieces * WARP_COLUMNS)))


def backward_plan(width: int) -> Plan:
    """The backward pass keeps five values for each column, so it holds fewer pieces."""
    if not NARROW // 2 < width <= WIDEST:
        return _outer_plan(width)
    if width < NARROW:
        return _by_warps(width, 1)
    warps = max(power_of_two(ceil_div(width, 5 * WARP_COLUMNS)), 2)
    if warps <= MOST_WARPS:
        return _by_warps(width, warps)
    # A sixth piece fits only where there is no edge.
    whole = _by_warps(width, MOST_WARPS)
    if whole.pieces == 6 and not whole.ragged:
        return whole
    return _by_warps(width, MOST_WARPS, parts=2)


def _outer_plan(width: int) -> Plan:
    """For the narrowest and the widest rows, which both directions treat alike."""
    if width > WIDEST:
        return _by_warps(width, MOST_WARPS, parts=ceil_div(width, PART))
    block = max(power_of_two(width), 64)
    return Plan(width, warps=2, block=block, height=NARROW // block)


def _by_warps(width: int, warps: int, parts: int = 1) -> Plan:
    return Plan(width, warps, warps * WARP_COLUMNS, parts=parts)
