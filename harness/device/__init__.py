"""A GPU on the CPU. It imports nothing else of the harness.

`backend` gives torch a `cuda` device. `triton` and `ptx` each execute one kernel language, and tell a
`Monitor` what they find. `running` puts the three under a user's program.
"""
