"""Runs one of the instructions' kernels from its PTX: through CUDA's driver on a GPU, or on the emulator."""

import ctypes

import numpy as np
import torch

from benchmarks.cuda_agreement.instructions import SCRATCH_BYTES, THREADS, Kernel, Words
from harness.device.backend.library import has_card
from harness.device.ptx.cuda import calls
from harness.device.ptx.syntax import Module


def results_of(kernel: Kernel) -> Words:
    given = torch.from_numpy(kernel.inputs().view(np.int64)).cuda()
    found = torch.zeros(len(kernel.results), THREADS, dtype=torch.int64, device="cuda")
    launch(
        kernel.ptx, [given, found, torch.zeros(SCRATCH_BYTES, dtype=torch.uint8, device="cuda")], 1, THREADS
    )
    return found.cpu().numpy().view(np.uint64)


def launch(ptx: str, tensors: list[torch.Tensor], blocks: int, threads: int, shared_bytes: int = 0) -> None:
    """Of the kernel `probe`, whose arguments are all pointers."""
    pointers = [ctypes.c_uint64(each.data_ptr()) for each in tensors]
    arguments = (ctypes.c_uint64 * len(pointers))(*map(ctypes.addressof, pointers))
    if has_card():
        device = calls.device()
        loaded = device.load(Module(ptx), "probe")
        device.launch(loaded, (blocks, 1, 1), (threads, 1, 1), shared_bytes, ctypes.addressof(arguments))
        return
    driver = ctypes.CDLL("libcuda.so.1")
    module, function = ctypes.c_void_p(), ctypes.c_void_p()
    error = (
        driver.cuModuleLoadData(ctypes.byref(module), ptx.encode())
        or driver.cuModuleGetFunction(ctypes.byref(function), module, b"probe")
        or driver.cuLaunchKernel(function, blocks, 1, 1, threads, 1, 1, shared_bytes, None, arguments, None)
        or driver.cuCtxSynchronize()
    )
    if error:
        raise RuntimeError(f"CUDA's driver gave error {error}")
