"""The losses of a language model, in plain torch. Their arithmetic is float32 or wider."""

from impl.losses.divergences import jsd, kl_div
from impl.losses.entropy import CrossEntropyResult, cross_entropy, linear_cross_entropy

__all__ = ["CrossEntropyResult", "cross_entropy", "jsd", "kl_div", "linear_cross_entropy"]
