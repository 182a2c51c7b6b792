"""The performance metrics: their names, their default thresholds, and how their values are written."""

from dataclasses import dataclass
from typing import Literal

from harness.model.finding import Measurement


@dataclass(frozen=True)
class Metric:
    label: str
    unit: Literal["seconds", "bytes", "count"]
    threshold: float | None
    """The relative change that counts; None for a figure that is only shown."""


METRICS = {
    "device_time": Metric("device time", "seconds", 0.02),
    "wall_time": Metric("wall time", "seconds", 0.10),  # The host's share of a GPU call is far noisier.
    "time": Metric("time", "seconds", 0.02),
    "bytes_stored": Metric("bytes stored", "bytes", 0.05),
    "bytes_loaded": Metric("bytes loaded", "bytes", 0.05),
    "peak_memory": Metric("peak memory", "bytes", 0.05),
    "launches": Metric("launches", "count", 0.10),
    "allocations": Metric("allocations", "count", 0.10),
    "host_syncs": Metric("host synchronisations", "count", 0.10),
    "spills": Metric("spilled registers", "bytes", 0.10),
    "registers": Metric("registers", "count", None),
    "shared_memory": Metric("shared memory", "bytes", None),
    "first_call": Metric("first call", "seconds", None),
}
_UNITS = {
    "seconds": [(1, "s"), (1e-3, "ms"), (1e-6, "us"), (1e-9, "ns")],
    "bytes": [(1e12, "TB"), (1e9, "GB"), (1e6, "MB"), (1e3, "kB"), (1, "B")],
}


def metric(name: str) -> Metric:
    return METRICS.get(name, Metric(name, "count", None))


def amount(value: float, unit: str) -> str:
    if unit == "count":
        return f"{value:g}"
    size, symbol = next((step for step in _UNITS[unit] if value >= 0.9995 * step[0]), _UNITS[unit][-1])
    return f"{value / size:.3g} {symbol}"


def percent(ratio: float) -> str:
    if ratio >= 3:
        return f"{ratio:.1f}x"
    if abs(ratio - 1) < 0.1:
        return f"{ratio - 1:+.1%}"
    return f"{ratio - 1:+.0%}"


def change(measured: Measurement) -> str:
    """`device time 851 us -> 617 us (-27%)`."""
    shown = metric(measured.metric)
    if measured.old == measured.new and not measured.interval:
        return f"{shown.label} {amount(measured.new, shown.unit)} in both"
    text = f"{shown.label} {amount(measured.old, shown.unit)} -> {amount(measured.new, shown.unit)}"
    return text if measured.ratio is None or shown.unit == "count" else f"{text} ({percent(measured.ratio)})"


def certainty(measured: Measurement) -> str:
    parts = []
    if measured.same_launches:
        parts.append("the same kernels with the same launches")
    if measured.interval:
        level = "" if measured.confidence is None else f"{measured.confidence:.0%} "
        parts.append(f"{level}interval {' to '.join(map(percent, measured.interval))}")
    if measured.noise is not None:
        parts.append(f"noise floor {measured.noise:.1%}")
    if measured.floor:
        distance = measured.new / measured.floor
        parts.append(f"{distance:,.{2 if distance < 100 else 0}f} times the card's floor")
    return ", ".join(parts)
