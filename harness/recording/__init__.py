"""A program's calls into a package, as ops and cases.

To record, `interception` wraps the package's functions and classes, the `recorder` chooses the calls to keep,
and `capture` turns their arguments into plain data. They go into a `journal` at once, and end up in a `file`.
To check, `ops` makes an op of each callee, `sizes` varies a call's sizes, and `replay` makes the call again.
"""
