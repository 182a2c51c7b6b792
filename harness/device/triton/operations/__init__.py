"""The IR's operations, for a group of programs at once. Importing a module registers its own."""

from harness.device.triton.operations import (
    accesses,
    arithmetic,
    assembly,
    conversions,
    descriptors,
    external,
    grid,
    products,
    reductions,
    scaled_products,
    shapes,
)
from harness.device.triton.operations.registry import BUILDERS, NEEDS_LAUNCH, Context

__all__ = [
    "BUILDERS", "NEEDS_LAUNCH", "Context", "accesses", "arithmetic", "assembly", "conversions", "descriptors",
    "external", "grid", "products", "reductions", "scaled_products", "shapes",
]  # fmt: skip
