"""Perturbs a run by about one rounding, as another correct implementation would.

A call's results are perturbed, and so are its inputs for as long as it runs. The second shows where terms
cancel, so that another order of summation moves a result by much more than its last bit.
"""

import contextlib
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from harness.worker.programs.trace.values import has_values, tensors_of
from harness.worker.script_messages import Noise

LEAST_ROUNDING = 2.0**-18
"""32 roundings of float32, which leaves room for long sums and for approximate instructions."""
TF32 = 2.0**-10
_PERTURBED = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_EXACT_OPERATORS = (
    "copy", "clone", "cat", "stack", "index", "gather", "embedding", "where", "masked_fill", "max", "min",
    "sort", "topk", "pad", "flip", "roll", "repeat", "like", "new_", "view", "abs", "neg", "relu", "tri",
)  # fmt: skip


def rounding_of(tensors: Iterable[torch.Tensor]) -> float:
    """Of the lowest precision among these and autocast's. 8-bit values move when their inputs do."""
    dtypes = {
        tensor.dtype.to_real() for tensor in tensors if tensor.is_floating_point() or tensor.is_complex()
    }
    dtypes |= {torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)}
    return max([LEAST_ROUNDING, *(torch.finfo(dtype).eps for dtype in dtypes if dtype in _PERTURBED)])


class Perturber:
    """Its methods are to be called with torch's modes and autograd out of the way."""

    def __init__(self, noise: Noise, process: str) -> None:
        self.first_call = 0 if noise.in_torch else noise.starts.get(process, 2**62)
        self._roundings = noise.roundings
        self._seed = zlib.crc32(f"{noise.seed} {process}".encode())
        self._generators: dict[torch.device, torch.Generator] = {}

    def perturbed(self, tensor: torch.Tensor, rounding: float) -> torch.Tensor:
        values = _floats_in(tensor)
        # Whole numbers are counts, positions or masks, which any implementation gets exactly.
        if values is None or bool((values == values.round()).all() and values.abs().max() < 2**24):
            return tensor
        if values.device not in self._generators:
            self._generators[values.device] = torch.Generator(values.device).manual_seed(self._seed)
        wide = values.to(torch.promote_types(values.dtype, torch.float32))
        draws = torch.empty_like(wide).uniform_(-1, 1, generator=self._generators[values.device])
        moved = wide + wide * draws * (rounding * self._roundings)
        # A probability stays one, and nothing overflows.
        limit = torch.finfo(values.dtype).max
        moved = torch.where(wide.abs() <= 1, moved.clamp(-1, 1), moved.clamp(-limit, limit))
        moved = torch.where(wide.isfinite(), moved, wide).to(values.dtype)
        return torch.view_as_complex(moved.contiguous()) if tensor.is_complex() else moved

    def perturb(self, tensor: torch.Tensor, rounding: float) -> None:
        if _is_writable(tensor):
            _write(tensor, self.perturbed(tensor, rounding))

    def perturb_for_a_while(self, tensors: Iterable[torch.Tensor], rounding: float) -> Callable[[], None]:
        """Returns what puts the old values back, and perturbs those that were written meanwhile."""
        distinct = {(each.data_ptr(), each.shape): each.data for each in tensors if _is_writable(each)}
        saved = []
        for tensor in distinct.values():
            before = tensor.clone()
            self.perturb(tensor, rounding)
            saved.append((tensor, before, tensor.clone()))

        def restore() -> None:
            for tensor, before, during in reversed(saved):
                if has_values(tensor):
                    _write(tensor, torch.where(tensor == during, before, self.perturbed(tensor, rounding)))

        return restore


def _floats_in(tensor: torch.Tensor) -> torch.Tensor | None:
    if tensor.layout != torch.strided or not tensor.numel() or tensor.is_conj():
        return None
    values = torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor.detach()
    return values if values.dtype in _PERTURBED else None


def _is_writable(tensor: torch.Tensor) -> bool:
    if _floats_in(tensor) is None:
        return False
    return all(stride or size == 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def _write(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """Unseen by autograd, as a kernel's own write would be."""
    with torch.inference_mode() if tensor.is_inference() else contextlib.nullcontext():
        tensor.data.copy_(values)


class InTorch(TorchDispatchMode):
    """Perturbs what torch's operators compute, for a difference that begins outside any traced call."""

    def __init__(self, perturb: Callable[[list[torch.Tensor], list[torch.Tensor]], None]) -> None:
        super().__init__()
        self._perturb = perturb

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        words = operator._schema.name.partition("::")[2]
        is_exact = operator.namespace == "aten" and any(_is_named(words, each) for each in _EXACT_OPERATORS)
        if not (is_exact or operator.is_view or operator._schema.is_mutable):
            inputs = list(tensors_of(args, "", with_numbers=False).values())
            if any(each.is_floating_point() or each.is_complex() for each in inputs):
                self._perturb(inputs, list(tensors_of(result, "", with_numbers=False).values()))
        return result


def _is_named(operator: str, word: str) -> bool:
    """`max` is in `amax` and `max_pool2d`, and not in `softmax`."""
    return any(part.removeprefix("a").startswith(word.removeprefix("a")) for part in _tails(operator))


def _tails(operator: str) -> Iterator[str]:
    parts = operator.split("_")
    return ("_".join(parts[index:]) for index in range(len(parts)))
