"""A coverage-guided differential fuzzer: it finds the cases on which two releases differ.

An op's `seeds` are its strategy's draws or its recorded calls. `mutators` derive cases from them, the
`runner` has each one tried, and the `result_table` makes findings of the trials. The `corpus` keeps the cases
that reached new changed code, and `operands` says which limits that code compares with. `op_search` drives it
all for one op, `work_queue` shares out the ops and the time, and `op_result` sums each search up.
"""
