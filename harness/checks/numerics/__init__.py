"""Values and memory.

`search` visits an op's input `classes`. Each case is a `trial` of four steps: `prepare`, `execute`, `judge`
and `diagnose`. A `result_table` collects the trials and gives the findings.
"""
