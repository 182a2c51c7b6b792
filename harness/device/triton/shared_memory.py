"""How much shared memory and tensor memory a kernel needs.

Only the compiler knows the true figures. `estimate` reads a generous bound off the IR, so that small kernels
need not ask it. `needed` runs its passes up to those that allot the memory: the rest of a compilation takes
most of the time for a kernel with large tiles, and changes nothing here.
"""

import contextlib
import hashlib
import math
import re
from typing import Any, NamedTuple

import msgspec
from triton._C import libtriton
from triton.backends.nvidia import compiler as nvidia
from triton.compiler.compiler import make_backend
from triton.runtime.cache import get_cache_manager

from harness.device.triton import frontend, ir
from harness.device.triton.kernel_source import KernelSource

_FILE = "on-chip-memory.json"
_MARGIN = 1.125
"""For what the estimate leaves out: padding, barriers and small scratch buffers."""
_TENSOR_MEMORY_ROWS = 128
_PRODUCTS = ("tt.dot", "tt.dot_scaled")
_DESCRIPTOR_LOADS = ("tt.descriptor_load", "tt.descriptor_gather")
_DESCRIPTOR_STORES = ("tt.descriptor_store", "tt.descriptor_reduce", "tt.descriptor_scatter")
_REARRANGING = ("tt.load", "tt.store", "tt.atomic_rmw", "tt.trans", "tt.reshape", "tt.join", "tt.cat")
_UNSPLIT = (0, 2)
"""The input precisions tf32 and ieee."""


class MemoryNeeds(NamedTuple):
    shared_bytes: int
    tensor_columns: int
    """Tensor memory holds the accumulators of products, on the cards that have it."""


class MemoryBound(NamedTuple):
    """What a kernel may need at most, as far as that does not depend on the options of its launch."""

    loops: list[tuple[int, int | None]]
    """Of each loop that may be pipelined: the bytes that one turn loads, and its own `num_stages`."""
    other_bytes: int
    tensor_columns: int

    def at_most(self, launch_stages: int) -> MemoryNeeds:
        staged = sum(size * max(launch_stages if own is None else own, 1) for size, own in self.loops)
        return MemoryNeeds(math.ceil((staged + self.other_bytes) * _MARGIN), self.tensor_columns)


def estimate(operations: list[ir.Operation]) -> MemoryBound:
    """`operations` are all those of a kernel, nested ones included."""
    products = [op for op in operations if op.name in _PRODUCTS]
    loops = [_pipelined_loads(op) for op in operations if op.name == "scf.for"]
    # These buffers can outlive their operation. A scratch buffer cannot, so only the largest counts.
    lasting = sum(map(_operand_bytes, products))
    lasting += sum(_bytes(op.operand_types[0]) for op in operations if op.name in _DESCRIPTOR_STORES)
    scratch = max(map(_scratch_bytes, operations), default=0)
    return MemoryBound(loops, lasting + scratch, sum(map(_tensor_columns, products)))


def _pipelined_loads(loop: ir.Operation) -> tuple[int, int | None]:
    """The compiler pipelines a loop that has a product, a descriptor or a `num_stages` of its own."""
    inside = list(ir.walk(loop.regions[0]))
    stages = loop.integer("tt.num_stages") if "tt.num_stages" in loop.attributes else None
    if stages is None and not any(op.name in (*_PRODUCTS, *_DESCRIPTOR_LOADS) for op in inside):
        return 0, None
    # An inner loop is counted by itself, with the launch's stages. If the two are fused, it gets this one's.
    candidates = _outside_loops(loop.regions[0]) if stages is None else inside
    loads = [op for op in candidates if op.name in ("tt.load", *_DESCRIPTOR_LOADS)]
    return sum(_bytes(op.result_types[0]) for op in loads), stages


def _outside_loops(blocks: list[ir.Block]) -> list[ir.Operation]:
    found = [op for block in blocks for op in block.operations if op.name != "scf.for"]
    return found + [inner for op in found for region in op.regions for inner in _outside_loops(region)]


def _operand_bytes(product: ir.Operation) -> int:
    operands = product.operand_types[:2]
    if product.name == "tt.dot_scaled":  # A byte may hold two values, each of which is widened to 16 bits.
        return 4 * sum(map(_bytes, operands))
    # Eight-bit values may be widened to 16 bits too.
    return _parts(product) * sum(max(_bytes(kind), 2 * math.prod(kind.shape)) for kind in operands)


def _parts(product: ir.Operation) -> int:
    """A product such as `tf32x3` splits each operand into up to three of less precision."""
    is_whole = "inputPrecision" not in product.attributes or product.integer("inputPrecision") in _UNSPLIT
    return 1 if is_whole else 3


def _scratch_bytes(op: ir.Operation) -> int:
    """Values go through shared memory whenever they move between warps."""
    if op.name in ("tt.gather", "tt.histogram", *_PRODUCTS, *_DESCRIPTOR_LOADS):
        return max(map(_bytes, [op.operand_types[0], *op.result_types]))
    # A vector is moved in small pieces, whatever its length.
    tiles = [kind for kind in (*op.operand_types, *op.result_types) if len(kind.shape) > 1]
    if op.name in ("tt.scan", "tt.reduce"):
        return sum(map(_bytes, tiles[: len(op.operands)]))
    if op.name in _REARRANGING:
        return max((_bytes(kind) for kind in tiles if not kind.is_pointer), default=0)
    return 0


def _tensor_columns(product: ir.Operation) -> int:
    """Two accumulators, so that one can be read while the other is filled, and the left operand."""
    *batch, rows, columns = product.result_types[0].shape
    depth = product.operand_types[0].shape[-1]
    blocks = math.prod(batch) * math.ceil(rows / _TENSOR_MEMORY_ROWS)
    return _parts(product) * blocks * (2 * columns + depth)


def _bytes(kind: ir.Type) -> int:
    bits = re.search(r"\d+", kind.element)
    return math.prod(kind.shape) * (8 if kind.is_pointer or not bits else max(int(bits[0]) // 8, 1))


def needed(source: Any, found: KernelSource, target: Any, options: Any) -> MemoryNeeds | None:
    """None if the passes fail, as where this Triton has others, so that only a whole compilation can tell."""
    if not found.is_complete:
        return _allotted(source, target, options)
    # Warps, stages and alignment change nothing in a kernel's meaning, and much in its buffers.
    parts = [frontend.key_of(source, found, options), options.num_warps, options.num_stages, source.attrs]
    key = hashlib.sha256(repr(parts).encode()).hexdigest()
    with contextlib.suppress(OSError, msgspec.DecodeError):
        path = get_cache_manager(key).get_file(_FILE)
        if path:
            with open(path, "rb") as file:
                return msgspec.json.decode(file.read(), type=MemoryNeeds)
    allotted = _allotted(source, target, options)
    if allotted is not None:
        with contextlib.suppress(OSError):
            get_cache_manager(key).put(msgspec.json.encode(allotted), _FILE)
    return allotted


def _allotted(source: Any, target: Any, options: Any) -> MemoryNeeds | None:
    backend = make_backend(target)
    try:
        module = frontend.module_of(source, backend, options)
        module = backend.make_ttir(module, {}, options, target.arch)
        module = backend.make_ttgir(module, {}, options, target.arch)
        manager = libtriton.ir.pass_manager(module.context)
        libtriton.passes.ttgpuir.add_combine_tensor_select_and_if(manager)
        _add_warp_groups(manager)
        libtriton.passes.convert.add_scf_to_cf(manager)
        libtriton.passes.gluon.add_inliner(manager)
        ptx = nvidia.get_ptx_version_from_options(options, target.arch)
        libtriton.nvidia.passes.ttgpuir.add_allocate_shared_memory_nv(manager, target.arch, ptx)
        libtriton.nvidia.passes.ttnvgpuir.add_allocate_tensor_memory(manager)
        manager.run(module, "shared_memory")
    except Exception:  # If the kernel is at fault, the whole compilation says so.
        return None
    return MemoryNeeds(module.get_int_attr("ttg.shared"), module.get_int_attr("ttg.tensor_memory_size") or 0)


def _add_warp_groups(manager: Any) -> None:
    try:
        libtriton.passes.ttgpuir.add_allocate_warp_groups(manager)
    except TypeError:  # From Triton 3.8 it asks whether a sanitizer is on.
        libtriton.passes.ttgpuir.add_allocate_warp_groups(manager, False)
