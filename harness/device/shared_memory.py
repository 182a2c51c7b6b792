"""How much shared memory a kernel needs, by the compiler's own passes up to the one that allots it.

The rest of a compilation takes most of its time for a kernel with large tiles, and changes nothing here.
"""

import contextlib
import hashlib
from typing import Any

from triton._C import libtriton
from triton.backends.nvidia import compiler as nvidia
from triton.compiler.compiler import make_backend
from triton.runtime.cache import get_cache_manager

from harness.device import frontend
from harness.device.sources import Sources

_FILE = "shared-memory.txt"


def needed(source: Any, found: Sources, target: Any, options: Any) -> int | None:
    """In bytes. None if this Triton has other passes, so that only a whole compilation can tell."""
    if not found.is_complete:
        return _allotted(source, target, options)
    # Warps, stages and alignment change nothing in a kernel's meaning, and much in its buffers.
    parts = [frontend.key_of(source, found, options), options.num_warps, options.num_stages, source.attrs]
    key = hashlib.sha256(repr(parts).encode()).hexdigest()
    with contextlib.suppress(OSError, ValueError):
        path = get_cache_manager(key).get_file(_FILE)
        if path:
            with open(path) as file:
                return int(file.read())
    allotted = _allotted(source, target, options)
    if allotted is not None:
        with contextlib.suppress(OSError):
            get_cache_manager(key).put(str(allotted), _FILE, binary=False)
    return allotted


def _allotted(source: Any, target: Any, options: Any) -> int | None:
    backend = make_backend(target)
    module = frontend.module_of(source, backend, options)
    module = backend.make_ttir(module, {}, options, target.arch)
    module = backend.make_ttgir(module, {}, options, target.arch)
    manager = libtriton.ir.pass_manager(module.context)
    try:
        libtriton.passes.ttgpuir.add_combine_tensor_select_and_if(manager)
        _add_warp_groups(manager)
        libtriton.passes.convert.add_scf_to_cf(manager)
        libtriton.passes.gluon.add_inliner(manager)
        ptx = nvidia.get_ptx_version_from_options(options, target.arch)
        libtriton.nvidia.passes.ttgpuir.add_allocate_shared_memory_nv(manager, target.arch, ptx)
        manager.run(module, "shared_memory")
    except (AttributeError, TypeError):
        return None
    return module.get_int_attr("ttg.shared")


def _add_warp_groups(manager: Any) -> None:
    try:
        libtriton.passes.ttgpuir.add_allocate_warp_groups(manager)
    except TypeError:  # From Triton 3.8 it asks whether a sanitizer is on.
        libtriton.passes.ttgpuir.add_allocate_warp_groups(manager, False)
