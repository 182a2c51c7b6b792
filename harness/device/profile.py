"""Adds up what each kernel of a program did, for `harness run --profile`. These counts hold on a GPU too."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from harness.device.memory.footprint import BytesMoved

_HEADINGS = ("kernel", "launches", "loaded", "stored", "arithmetic", "registers", "spills", "shared memory")


@dataclass
class _Totals:
    launches: int = 0
    loaded: int = 0
    stored: int = 0
    arithmetic: int | None = None
    specialisations: dict[Any, int] = field(default_factory=dict)
    """Each with the most dynamic shared memory that it was given."""


@dataclass
class Profile:
    _by_kernel: dict[str, _Totals] = field(default_factory=dict)

    def add(
        self, kernel: Any, moved: Iterable[BytesMoved], arithmetic: int | None, shared_bytes: int = 0
    ) -> None:
        """`arithmetic` is None for a CUDA kernel, whose instructions are not counted."""
        totals = self._by_kernel.setdefault(kernel.name, _Totals())
        totals.launches += 1
        for each in moved:
            totals.loaded += each.loaded
            totals.stored += each.stored
        if arithmetic is not None:
            totals.arithmetic = (totals.arithmetic or 0) + arithmetic
        totals.specialisations[kernel] = max(shared_bytes, totals.specialisations.get(kernel, 0))

    def table(self) -> str:
        """The kernel that moved most comes first. Each is compiled to machine code, for its resources."""
        if not self._by_kernel:
            return "The program launched no kernel. torch's own operators are not profiled."
        ranked = sorted(self._by_kernel.items(), key=lambda item: -item[1].loaded - item[1].stored)
        rows = [_HEADINGS, *((name, *_cells(totals)) for name, totals in ranked)]
        first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        return "\n".join(
            "  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in rows
        )


def _cells(totals: _Totals) -> tuple[str, ...]:
    arithmetic = "not counted" if totals.arithmetic is None else _scaled(totals.arithmetic, "FLOP")
    counts = (str(totals.launches), _scaled(totals.loaded, "B"), _scaled(totals.stored, "B"), arithmetic)
    try:
        used = [(each.resources, dynamic) for each, dynamic in totals.specialisations.items()]
    except Exception:  # Triton's back end and ptxas raise many kinds.
        return *counts, "does not compile", "", ""
    return (
        *counts,
        str(max(each["registers"] for each, _ in used)),
        _scaled(max(each["spills"] for each, _ in used), "B"),
        _scaled(max(each["shared_memory"] + dynamic for each, dynamic in used), "B"),
    )


def _scaled(count: int, unit: str) -> str:
    power = min((len(str(count)) - 1) // 3, 4)
    return f"{count / 1000**power:.4g} {' kMGT'[power].strip()}{unit}"
