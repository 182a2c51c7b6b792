"""Adam and its kin as `torch.optim.Optimizer` classes, and the choice between their implementations."""

from impl.optim.adam import Adam, AdamW, FairseqAdam, RAdam
from impl.optim.factory import build_adam, detect_capabilities
from impl.optim.kin import AdaBelief, AdamP, Lion, StableAdamW
from impl.optim.selection import AdamOptions, Capabilities, Choice, Implementation, choose_adam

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
