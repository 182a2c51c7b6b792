"""Runs a release's own Triton kernels on the CPU: Triton's interpreter, repaired to act as a GPU does.

Kernels stay ordinary `JITFunction`s and `TRITON_INTERPRET` stays unset, so a package takes the same
branches as it does for its users. Only the launch is replaced.
"""

REPAIRS = (
    "grid functions get plain arguments and may return lists",
    "`and` and `or` combine tensors element by element",
    "loop variables and float arguments are typed scalars, and loop bounds may be runtime values",
    "each address is checked before it is touched",
    "`maximum` and `minimum` skip NaN unless told to propagate it",
    "a dot smaller than the GPU's minimum is refused",
    "the autotuner runs a chosen configuration without timing any",
    "libdevice's common functions are computed by numpy",
    "choosing or synchronising a CUDA device and NVTX ranges do nothing",
)
