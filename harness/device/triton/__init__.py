"""Runs Triton kernels on the CPU.

Triton's own binder and front end turn a launch into IR (`frontend`), which is read (`ir`), lowered to basic
blocks (`lowering`) and run with the programs as the leading axis of every value (`scheduler`, `operations`).
Every access goes through `memory`, which checks it. `driver` puts all that in the place of Triton's driver.
"""
