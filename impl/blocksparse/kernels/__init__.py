"""The Triton kernels and their launchers, imported only when one is about to run.

Inputs are read through their own strides, outputs are contiguous, and every address is 64-bit.
"""
