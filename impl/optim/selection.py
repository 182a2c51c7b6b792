"""Which Adam to use, as a pure function of the options and the machine."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Literal


class Implementation(StrEnum):
    FUSED = "fused Adam"
    PLAIN = "plain Adam"
    RADAM = "RAdam"
    HABANA = "Habana's FusedAdamW"


@dataclass(frozen=True, kw_only=True)
class AdamOptions:
    """The options of fairseq and its forks. With none set, the rule is that of fairseq 0.9."""

    use_old_adam: bool = False
    """Pass over the fused kernel."""
    fallback: Literal["adam", "radam"] = "adam"
    """What to use in its place."""
    tpu: bool = False
    fp16_adam_stats: bool = False
    use_habana: bool = False
    use_fused_adam: bool = False
    """Means Habana's, and so counts only with `use_habana`."""

    def __post_init__(self) -> None:
        if self.fallback not in ("adam", "radam"):
            raise ValueError(f"fallback={self.fallback!r}: give 'adam' or 'radam'")


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    cuda: bool = False
    fused: bool = False
    """Whether what the fused kernel needs is installed."""
    habana: bool = False
    """Whether Habana's package is installed."""


@dataclass(frozen=True)
class Choice:
    implementation: Implementation
    reason: str
    fp16_stats: bool = False


def choose_adam(options: AdamOptions, machine: Capabilities) -> Choice:
    """Raises `ImportError` if Habana's is asked for and missing, and `NotImplementedError` if fp16 statistics
    are asked of any but the fused Adam."""
    implementation, reason = _first_that_applies(options, machine)
    if options.fp16_adam_stats and implementation is not Implementation.FUSED:
        raise NotImplementedError(
            f"fp16_adam_stats needs the fused Adam, and {implementation} was chosen because {reason}"
        )
    return Choice(implementation, reason, options.fp16_adam_stats)


def _first_that_applies(options: AdamOptions, machine: Capabilities) -> tuple[Implementation, str]:
    if options.tpu:
        return Implementation.PLAIN, "tpu is set"
    if options.use_habana and options.use_fused_adam:
        if not machine.habana:
            raise ImportError(
                "use_habana with use_fused_adam needs habana_frameworks; install it or unset one"
            )
        return Implementation.HABANA, "use_habana and use_fused_adam are set"
    fallback = Implementation.RADAM if options.fallback == "radam" else Implementation.PLAIN
    if options.use_old_adam:
        return fallback, "use_old_adam is set"
    if not machine.cuda:
        return fallback, "there is no CUDA device"
    if not machine.fused:
        return fallback, "Triton is not installed"
    return Implementation.FUSED, "there is a CUDA device and Triton is installed"
