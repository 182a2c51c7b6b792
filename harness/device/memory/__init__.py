"""The memory that kernels reach: its allocations, the bytes that were touched, and the accesses that race."""
