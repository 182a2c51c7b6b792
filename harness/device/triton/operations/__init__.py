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
from harness.device.triton.operations.registry import BUILDERS, NEEDS_LAUNCH, BuildContext

__all__ = [
    "BUILDERS", "NEEDS_LAUNCH", "BuildContext", "accesses", "arithmetic", "assembly", "conversions",
    "descriptors", "external", "grid", "products", "reductions", "scaled_products", "shapes",
]  # fmt: skip
