"""How each PTX instruction is made of the executor's operations. A module handles one family."""

from harness.device.ptx.instructions import accesses, conversions, floats, integers, matrices, warps
from harness.device.ptx.instructions.registry import translation_of

__all__ = ["accesses", "conversions", "floats", "integers", "matrices", "translation_of", "warps"]
