"""What both the command line and the engine must know, without the one importing the other."""

CHECKS = ("source", "api", "numerics", "performance")
SHARED_MEMORY = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
"""The architectures that kernels can be compiled for, with the most kB that one block may ask for."""
