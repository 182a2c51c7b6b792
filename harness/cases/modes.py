"""The circumstances of a call that make input classes of their own."""

INTERLEAVED = "a second call before the first is used"
AUTOTUNING = "the call that autotunes"
DEEP = "past 2^31 elements"
OTHER_CONFIGS = "other autotune configurations"

TUNE = -1
"""As a case's `config`: try candidates first, as the first call in a user's process does."""
