"""One update that Adam, AdamW, fairseq's Adam and RAdam all are, given the right scalars."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Coefficients:
    """The scalars of one step, worked out on the host in float64.

    g = sign grad + l2 w
    m = beta1 m + (1 - beta1) g
    v = beta2 v + (1 - beta2) g^2
    w = shrink w - size m / (sqrt(v) + eps)
    """

    sign: float
    l2: float
    beta1: float
    beta2: float
    shrink: float
    size: float
    eps: float
    adaptive: bool = True
    """If not, the last line has no divisor."""


def rectifier(step: int, beta2: float) -> float | None:
    """RAdam's r, or None while the second moment rests on too few samples: 5, as in the authors' code."""
    limit = 2 / (1 - beta2) - 1
    samples = limit - 2 * step * beta2**step / (1 - beta2**step)
    if samples <= 5:
        return None
    return math.sqrt((samples - 4) * (samples - 2) * limit / ((limit - 4) * (limit - 2) * samples))
