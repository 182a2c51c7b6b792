"""Adam and its variants as `torch.optim.Optimizer` classes, and the choice between their implementations."""

import sys

from impl.optim import variants
from impl.optim.adam import Adam, AdamW, FairseqAdam, RAdam
from impl.optim.factory import build_adam, detect_capabilities
from impl.optim.selection import AdamOptions, Capabilities, Choice, Implementation, choose_adam
from impl.optim.variants import AdaBelief, AdamP, Lion, StableAdamW

# `torch.save(optimizer)` names the class by its module, which had this name in 0.1.0.
sys.modules["impl.optim.kin"] = variants

__all__ = [
    "AdaBelief",
    "Adam",
    "AdamOptions",
    "AdamP",
    "AdamW",
    "Capabilities",
    "Choice",
    "FairseqAdam",
    "Implementation",
    "Lion",
    "RAdam",
    "StableAdamW",
    "build_adam",
    "choose_adam",
    "detect_capabilities",
]
