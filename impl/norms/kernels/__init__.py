"""The Triton kernels and their launchers, imported only when one is about to run.

Arithmetic is float32, every address is 64-bit, and no kernel uses atomics, so results repeat exactly.
"""
