"""What differs for a recorded op, which has no oracle and no strategy.

`variants` makes its cases, `laws` finds out which release is wrong where the two differ, and `admission`
decides what a variant that may not be valid is allowed to show.
"""
