"""The Triton kernels and their launchers, imported only when one is about to run.

Inputs are read through their own strides, except attention's. Outputs are contiguous, and every address is
64-bit.
"""
