"""Makes `torch.cuda`, `nvidia-smi` and NVML describe the same card."""

import ctypes
import json
import os
import uuid
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from harness.device.backend import build, smi
from harness.device.backend.library import DeviceLibrary
from harness.device.cards import Card

_UUID = uuid.UUID(int=0)
_DRIVER = "580.0.0"
_CUDA = "12.8"
"""Where torch's own build names no version."""
_MEGAHERTZ = 1500
"""Nominal: nothing that is timed here says anything about a GPU."""


def properties(card: Card) -> Any:
    """As `torch.cuda.get_device_properties` gives them."""
    major, minor = divmod(card.capability, 10)
    return SimpleNamespace(
        name=card.name,
        major=major,
        minor=minor,
        multi_processor_count=card.multiprocessors,
        total_memory=card.memory_gib * 2**30,
        L2_cache_size=card.l2_mib * 2**20,
        max_threads_per_multi_processor=card.threads_per_multiprocessor,
        max_threads_per_block=1024,
        regs_per_multiprocessor=65536,
        shared_memory_per_block=48 * 1024,
        shared_memory_per_block_optin=card.shared_memory,
        shared_memory_per_multiprocessor=card.shared_memory + (1024 if major >= 8 else 0),
        warp_size=32,
        is_integrated=0,
        is_multi_gpu_board=0,
        gcnArchName=card.name,
        uuid=_UUID,
        clock_rate=_MEGAHERTZ * 1000,
        memory_clock_rate=_MEGAHERTZ * 1000,
        memory_bus_width=4096,
        pci_bus_id=0,
        pci_device_id=0,
        pci_domain_id=0,
    )


def publish(card: Card, library: DeviceLibrary, folder: Path) -> None:
    """To this process, and for `nvidia-smi` also to those that it starts."""
    torch.version.cuda = version = torch.version.cuda or _CUDA
    memory = f"{card.memory_gib * 1024} MiB"
    answers = {
        "name": card.name,
        "uuid": f"GPU-{_UUID}",
        "index": "0",
        "count": "1",
        "compute_cap": f"{card.capability / 10:.1f}",
        "driver_version": _DRIVER,
        "cuda_version": version,
        "pci.bus_id": "00000000:00:00.0",
        "memory.total": memory,
        "memory.free": memory,
        "memory.used": "0 MiB",
        "utilization.gpu": "0 %",
        **{f"clocks.{each}": f"{_MEGAHERTZ} MHz" for each in ("sm", "current.sm", "max.sm", "max.memory")},
    }
    os.environ[smi.CARD] = json.dumps(answers)
    os.environ["PATH"] = os.pathsep.join([str(folder / build.TOOLS), os.environ.get("PATH", os.defpath)])
    major, minor = map(int, version.split(".")[:2])
    ctypes.CDLL(str(folder / build.NVML)).describe_card(
        card.name.encode(),
        answers["uuid"].encode(),
        _DRIVER.encode(),
        card.capability,
        1000 * major + 10 * minor,
        ctypes.c_ulonglong(card.memory_gib * 2**30),
        library.held_bytes,
    )
