"""The execution modes of a call that make input classes of their own."""

INTERLEAVED = "a second call before the first is used"
AUTOTUNING = "the call that autotunes"
DEEP = "past 2^31 elements"
STACKED = "stacked past a threshold"
PRODUCTION = "addresses past 2^31 elements"
OTHER_ROWS = "other rows in the batch"
OTHER_CONFIGS = "other autotune configurations"
AUTOCAST = "autocast"
COMPILED = "torch.compile"
GRAPHED = "a CUDA graph"
SIDE_STREAM = "a side stream"

OPT_IN = {"autocast": AUTOCAST, "compile": COMPILED, "graph": GRAPHED, "stream": SIDE_STREAM}
"""By the names that `--modes` takes."""
STACKS = (DEEP, STACKED)
"""They run an op's `deep` case in full, many times over."""
DEFINING = (*STACKS, PRODUCTION, OTHER_ROWS)
"""A case in one of these modes would be a different case altogether without it."""

TUNE = -1
"""As a case's `config`: try candidates first, as the first call in a user's process does."""
