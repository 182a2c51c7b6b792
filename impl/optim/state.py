"""What an optimizer keeps for each parameter: a step count and moments in float32 or better."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

Group = dict[str, Any]
State = dict[str, Any]

SCALED = ("exp_avg", "exp_avg_sq")
"""With fp16 statistics, each of these is float16 and stands for itself times its entry in `scales`."""
LEAST_SCALE = 1e-8
FP16_MAX = 65504.0
FP16_LEAST = 2.0**-24


def wide_dtype(param: Tensor) -> torch.dtype:
    return torch.float64 if param.dtype == torch.float64 else torch.float32


def fill_in(state: State, param: Tensor, moments: Sequence[str], fp16_stats: bool) -> None:
    """Start whichever of these moments the parameter lacks, and keep those it has in the format asked for."""
    if state and fp16_stats != ("scales" in state):
        converted = restored(state, param, fp16_stats)
        state.clear()
        state.update(converted)
    for name in moments:
        if name not in state:
            state[name] = torch.zeros_like(param, dtype=torch.float16 if fp16_stats else wide_dtype(param))
    if fp16_stats and "scales" not in state:
        state["scales"] = torch.full((len(SCALED),), LEAST_SCALE, dtype=torch.float32, device=param.device)


def restored(saved: State, param: Tensor, fp16_stats: bool) -> State:
    """A copy of a checkpoint's state for this parameter, on its device and in the format asked for."""
    state = {
        name: value.to(param.device, copy=True) if isinstance(value, Tensor) and name != "step" else value
        for name, value in saved.items()
    }
    if not state:
        return state
    state["step"] = int(state["step"])  # torch.optim keeps a tensor.
    moments = [name for name in state if "exp_avg" in name]
    for name in moments:
        if state[name].shape != param.shape:
            raise ValueError(
                f"the checkpoint's {name} has shape {list(state[name].shape)} and its parameter "
                f"{list(param.shape)}: pass the parameters in the order that they were saved in"
            )
    if fp16_stats:
        return state if "scales" in state else _narrowed(state)
    state |= {name: state[name].to(wide_dtype(param)) for name in moments}
    for name, scale in zip(SCALED, state.pop("scales", ()), strict=False):
        state[name] *= scale
    return state


def _narrowed(state: State) -> State:
    first, second = (state[name].float() for name in SCALED)
    peaks = [moment.abs().max() if moment.numel() else moment.sum() for moment in (first, second)]
    scales = LEAST_SCALE + torch.stack(peaks) / FP16_MAX
    second = torch.where(second > 0, (second / scales[1]).clamp(min=FP16_LEAST), second)
    return {**state, "exp_avg": (first / scales[0]).half(), "exp_avg_sq": second.half(), "scales": scales}
