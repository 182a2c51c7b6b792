"""Lets Inductor generate kernels for the emulated card. They then run as any other Triton kernel does."""

import sys
from collections.abc import Callable
from typing import Any

import torch

from harness.device import children
from harness.device.backend.library import CARD

_SETTINGS = {
    # The device's kernels exist in this process alone, and cannot be saved or sent to another.
    "compile_threads": 1,
    "fx_graph_cache": False,
    "fx_graph_remote_cache": False,
    "bundle_triton_into_fx_graph_cache": False,
    "use_static_cuda_launcher": False,
    "use_static_triton_launcher": False,
    # A real GPU must never read what was chosen here.
    "autotune_local_cache": False,
    "autotune_remote_cache": False,
    # These time their choices, or need a kernel's machine code.
    "shape_padding": False,
    "dynamic_scale_rblock": False,
    "triton.autotune_pointwise": False,
}


def install() -> None:
    """Each part waits for its module, since importing Inductor takes seconds."""
    vars(torch._C._dynamo.guards)["_empty_strided_cuda"] = _empty_strided
    _with_module("torch._dynamo.device_interface", _describe_the_card)
    _with_module("torch._inductor.runtime.triton_helpers", _keep_the_driver)
    _with_module("torch._inductor.compile_fx", _configure)


def _with_module(name: str, action: Callable[[Any], None]) -> None:
    if name in sys.modules:
        action(sys.modules[name])
    else:
        children.after_import(name, lambda: action(sys.modules[name]))


def _empty_strided(size: Any, stride: Any, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_strided(size, stride, dtype=dtype, device=CARD)


def _describe_the_card(module: Any) -> None:
    """The class took torch's own functions as it was made, or None for those that a CPU build lacks."""
    interface = module.CudaInterface
    interface.get_raw_stream = staticmethod(torch._C._cuda_getCurrentRawStream)
    interface.Stream, interface.Event = torch.cuda.Stream, torch.cuda.Event
    for name in ("current_stream", "device_count", "_exchange_device", "_maybe_exchange_device"):
        setattr(interface, name.removeprefix("_"), staticmethod(getattr(torch.cuda, name)))


def _keep_the_driver(helpers: Any) -> None:
    """Each generated module would put NVIDIA's driver back in the place of the device."""
    helpers.set_driver_to_gpu = lambda: None


def _configure(compile_fx: Any) -> None:
    from torch._functorch import config as autograd_config
    from torch._inductor import config
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    for name in _SETTINGS.keys() & config.get_config_copy():
        setattr(config, name, _SETTINGS[name])
    autograd_config.enable_autograd_cache = False
    # Its trees of CUDA graphs reach into the caching allocator, which the device does not have.
    vars(compile_fx)["cudagraphify"] = lambda model, *args, **kwargs: model
    # All configurations take the same time, so the first that compiles is kept.
    CachingAutotuner.bench = lambda *args, **kwargs: 1.0  # type: ignore[method-assign]
