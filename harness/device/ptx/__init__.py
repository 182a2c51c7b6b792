"""Runs the kernels of CUDA C++ extensions, from their PTX.

An extension's host code runs natively, linked to the small CUDA runtime in `cuda`. That hands each launch to
`launch`. A kernel's text is read (`syntax`), and translated (`lowering`, `instructions`) to the few dozen
operations of the C++ `executor`, which runs a warp at a time and checks every access.
"""
