"""Sorts a group's tensors into as few launches as their devices, dtypes and step counts allow."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
import triton.language as tl
from torch import Tensor

from impl.optim.base import Entry
from impl.optim.coefficients import Coefficients
from impl.optim.kernels.adam import adam_kernel, keep_scales_kernel
from impl.optim.kernels.tables import Addresses, tables
from impl.optim.state import State

WARPS = 8
_TYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}
_Place = tuple[torch.Size, tuple[int, ...], torch.device]


@dataclass
class _Batch:
    addresses: list[Addresses] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    operands: list[tuple[Tensor, Tensor, Tensor]] = field(default_factory=list)
    """Each parameter, and the weight and gradient behind the addresses: copies must outlive the launch."""


def update_all(
    entries: list[Entry], moments: Sequence[str], fp16_stats: bool, rule_at: Callable[[int], Coefficients]
) -> None:
    """The kernel walks flat memory, so a tensor that does not lie as its parameter does is copied first."""
    batches: dict[tuple[torch.device, torch.dtype, torch.dtype, int], _Batch] = defaultdict(_Batch)
    moment_dtype = torch.float16 if fp16_stats else torch.float32
    for param, grad, state in entries:
        if not (size := param.numel()):
            continue
        weight = param if _is_dense(param) else param.contiguous()
        place = (weight.shape, weight.stride(), weight.device)
        grad = _laid_out_as(place, grad, grad.dtype)
        for name in moments:
            state[name] = _laid_out_as(place, state[name], moment_dtype)
        first, second = state["exp_avg"].data_ptr(), state["exp_avg_sq"].data_ptr()
        extra = _extra(state, weight, moments, fp16_stats)
        batch = batches[param.device, param.dtype, grad.dtype, state["step"]]
        batch.addresses.append((weight.data_ptr(), grad.data_ptr(), first, second, extra))
        batch.sizes.append(size)
        batch.operands.append((param, weight, grad))
    for (*_, step), batch in batches.items():
        _launch(batch, rule_at(step), "max_exp_avg_sq" in moments, fp16_stats)
        for param, weight, _ in batch.operands:
            if weight is not param:
                param.copy_(weight)
        torch.autograd.graph.increment_version([param for param, _, _ in batch.operands])


def _is_dense(tensor: Tensor) -> bool:
    """Whether its elements fill a run of memory, in whatever order."""
    if tensor.is_contiguous():
        return True
    return tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True)).is_contiguous()


def _laid_out_as(place: _Place, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """The kernel trusts these addresses, so whatever may have changed since the last step is checked."""
    if (tensor.shape, tensor.stride(), tensor.device) == place and tensor.dtype == dtype:
        return tensor
    shape, strides, device = place
    if tensor.shape != shape:
        raise RuntimeError(
            f"a parameter has shape {list(shape)}, and its gradient or state {list(tensor.shape)}: "
            "build a new optimizer after resizing a parameter"
        )
    return torch.empty_strided(shape, strides, dtype=dtype, device=device).copy_(tensor)


def _extra(state: State, weight: Tensor, moments: Sequence[str], fp16_stats: bool) -> int:
    if fp16_stats:
        state["scales"] = state["scales"].to(weight.device)
        return state["scales"].data_ptr()
    return state["max_exp_avg_sq"].data_ptr() if "max_exp_avg_sq" in moments else 0


def _launch(batch: _Batch, rule: Coefficients, amsgrad: bool, fp16_stats: bool) -> None:
    _, weight, grad = batch.operands[0]
    with torch.cuda.device_of(weight):
        if weight.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("the step count is kept on the host: call step() outside the CUDA graph")
        rows, owners = tables(batch.addresses, batch.sizes, weight.device)
        peaks = weight.new_zeros((len(rows), 2), dtype=torch.float32) if fp16_stats else None
        for measure in (True, False) if fp16_stats else (False,):
            adam_kernel[(len(owners),)](
                rows,
                owners,
                peaks,
                rule.sign,
                rule.l2,
                rule.beta1,
                1 - rule.beta1,
                rule.beta2,
                1 - rule.beta2,
                rule.shrink,
                rule.size,
                rule.eps,
                PARAM_TYPE=_TYPES[weight.dtype],
                GRAD_TYPE=_TYPES[grad.dtype],
                COUPLED=rule.l2 != 0,
                ADAPTIVE=rule.adaptive,
                AMSGRAD=amsgrad,
                FP16_STATS=fp16_stats,
                MEASURE=measure,
                num_warps=WARPS,
            )
        if fp16_stats:
            keep_scales_kernel[(len(rows),)](rows, peaks, num_warps=1)
