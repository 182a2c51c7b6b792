"""libdevice is linked at compile time, so in the interpreter its functions fail or silently return None."""

from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.extra.cuda import libdevice as cuda_libdevice
from triton.runtime.interpreter import TensorHandle, interpreter_semantic

from harness.worker.interpreter.arithmetic import needs_gpu

_ANGULAR = ("sin", "cos", "tan", "sinh", "cosh", "tanh")
_AS_IN_NUMPY = "exp exp2 expm1 log log2 log10 log1p sqrt cbrt floor ceil trunc rint abs fmod isnan isinf"
_KNOWN: dict[str, Any] = {
    **{name: getattr(np, name) for name in (*_ANGULAR, *_AS_IN_NUMPY.split())},
    **{f"a{name}": getattr(np, f"arc{name}") for name in (*_ANGULAR, "tan2")},
    **{f"fast_{name}f": getattr(np, name) for name in ("exp", "log", "log2", "sin", "cos", "divide")},
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": lambda x: torch.tensor(x).erf().numpy(),
    "pow": np.power,
}


def _elementwise(function: Any) -> Any:
    def apply(*operands: Any) -> Any:
        tensors = [interpreter_semantic.to_tensor(operand) for operand in operands]
        data, dtype = function(*(tensor.handle.data for tensor in tensors)), tl.int1
        if data.dtype != bool:
            data, dtype = data.astype(tensors[0].handle.data.dtype), tensors[0].dtype
        is_block = any(tensor.type.is_block() for tensor in tensors)
        whole = tl.block_type(dtype, list(data.shape)) if is_block else dtype
        return tl.tensor(TensorHandle(data, dtype), whole)

    return apply


def install() -> None:
    for module in (libdevice, cuda_libdevice):
        for name, function in list(vars(module).items()):
            if callable(function) and not name.startswith("_"):
                stand_in = _elementwise(_KNOWN[name]) if name in _KNOWN else needs_gpu(f"libdevice.{name}")
                setattr(module, name, stand_in)
