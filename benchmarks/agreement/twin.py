"""Repeats a GPU's launches on the CPU device."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.compiler.compiler import CompiledKernel, make_backend

from harness.device.cards import CARDS
from harness.device.faults import DeviceFault, FaultKind
from harness.device.triton import frontend, ir
from harness.device.triton.kernel import TritonDevice, TritonMonitor

CRASHES = "it crashes on the GPU"
MOST_ROUNDINGS = 32
"""How far an inexact result may be from the GPU's, in units of the kernel's narrowest float."""
_EPSILONS = {
    "f64": 2.0**-52,
    "f32": 2.0**-23,
    "f16": 2.0**-10,
    "bf16": 2.0**-7,
    "f8E4M3FN": 2.0**-3,
    "f8E5M2": 2.0**-2,
}
_APPROXIMATE = {
    "arith.divf", "math.sqrt", "math.rsqrt", "math.exp", "math.exp2", "math.log", "math.log2", "math.sin",
    "math.cos", "math.erf", "tt.extern_elementwise", "tt.elementwise_inline_asm",
}  # fmt: skip
_IN_ANY_ORDER = {"tt.dot", "tt.atomic_rmw", "tt.descriptor_reduce"}


@dataclass(frozen=True)
class Comparison:
    kernel: str
    epsilon: float
    """0 if every operation of the kernel is exact."""
    problem: str
    """Empty if the two agree."""
    operations: frozenset[str]


def epsilon_of(operations: Sequence[ir.Operation]) -> float:
    """The precision to which two right executions agree: 0 if they must give the same bits."""
    names = {op.name for op in operations}

    def is_inexact(op: ir.Operation) -> bool:
        on_floats = any(kind.element in _EPSILONS for kind in (*op.operand_types, *op.result_types))
        if op.name in ("tt.reduce", "tt.scan"):
            return any(inner.name in ("arith.addf", "arith.mulf") for inner in ir.walk(op.regions[0]))
        return on_floats and op.name in _APPROXIMATE | _IN_ANY_ORDER

    may_be_fused = "arith.mulf" in names and not names.isdisjoint({"arith.addf", "arith.subf"})
    if not may_be_fused and not any(map(is_inexact, operations)):
        return 0.0
    epsilons = [_EPSILONS.get(kind.element, 0.0) for op in operations for kind in op.result_types]
    for op in operations:
        if op.name == "tt.dot" and op.operand_types[0].element == "f32" and op.integer("inputPrecision") == 0:
            epsilons.append(2.0**-10)  # tf32
    return max(epsilons)


def difference(ours: torch.Tensor, theirs: torch.Tensor, epsilon: float) -> str:
    """Empty if they agree. Any NaN equals any other."""
    if not ours.is_floating_point():
        wrong = ours != theirs
    else:
        ours, theirs = ours.double(), theirs.double()
        wrong = (ours.view(torch.int64) != theirs.view(torch.int64)) & ~(ours.isnan() & theirs.isnan())
        if epsilon and theirs.isfinite().any():
            # An element that is a difference of larger ones has their error, so a typical size counts too.
            sizes = theirs[theirs.isfinite()].abs()
            typical = sizes[sizes > 0].median().nan_to_num(0) if sizes.any() else 0
            near = (ours - theirs).abs() <= MOST_ROUNDINGS * epsilon * (theirs.abs() + typical)
            wrong &= ~(near & theirs.isfinite())
    if not wrong.any():
        return ""
    first = int(wrong.flatten().nonzero()[0])
    return (
        f"{int(wrong.sum())} of {wrong.numel()} elements differ: "
        f"number {first} is {ours.flatten()[first].item()}, and {theirs.flatten()[first].item()} on the GPU"
    )


class _Faults(TritonMonitor):
    def __init__(self) -> None:
        self.found: list[DeviceFault] = []

    def fault(self, fault: DeviceFault) -> None:
        self.found.append(fault)


def install() -> list[Comparison]:
    """From now on the first launch of each compiled kernel is repeated. Returns the list that they go to."""
    comparisons: list[Comparison] = []
    seen = set()
    stock = CompiledKernel.run

    def run(kernel: Any) -> Any:
        launcher = stock.fget(kernel)

        def launch(*arguments: Any) -> None:
            on_gpu = functools.partial(launcher, *arguments)
            if kernel.hash in seen or not math.prod(arguments[:3]):
                on_gpu()
                return
            seen.add(kernel.hash)
            with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.no_grad():
                comparisons.extend(_compare(kernel, arguments[:3], arguments[9:], on_gpu))

        return launch

    CompiledKernel.run = property(run)
    return comparisons


def _compare(
    kernel: Any, grid: Sequence[int], arguments: Sequence[Any], on_gpu: Callable[[], None]
) -> list[Comparison]:
    """Empty for a kernel with a race, and for one that reaches memory by an address that it was given."""
    source, target = kernel.src, kernel.metadata.target
    settings = {name: _as_tuples(value) for name, value in kernel.metadata._asdict().items()}
    options = make_backend(target).parse_options(settings)
    sources = frontend.sources_of(source)
    functions = frontend.functions_of(
        source, sources, frontend.key_of(source, sources, options), target, options
    )
    operations = [op for function in functions for op in ir.walk(function.regions[0])]
    names = frozenset(op.name for op in operations)
    if "tt.int_to_ptr" in names and "tt.ptr_to_int" not in names:
        on_gpu()
        return []

    tensors = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor)]
    by_address = {tensor.untyped_storage().data_ptr(): tensor for tensor in tensors}
    before = {address: tensor.untyped_storage().cpu() for address, tensor in by_address.items()}
    copies = {address: storage.clone() for address, storage in before.items()}

    def on_cpu(tensor: torch.Tensor) -> torch.Tensor:
        storage = copies[tensor.untyped_storage().data_ptr()]
        return torch.empty(0, dtype=tensor.dtype).set_(
            storage, tensor.storage_offset(), tensor.shape, tensor.stride()
        )

    name = f"{source.fn.fn.__module__}.{source.name}"
    epsilon = epsilon_of(operations)
    faults = _Faults()
    problem = ""
    try:
        twin = TritonDevice(CARDS[f"sm_{target.arch}"], faults).compile(source, target, settings)
        twin.launch(grid, tree_map_only(torch.Tensor, on_cpu, arguments))
    except Exception as error:
        problem = f"{type(error).__name__}: {error}"
    reported = "".join(f" (the device reports {each.kind.name} {each.what})" for each in faults.found[:1])
    try:
        on_gpu()
        torch.cuda.synchronize()
    except torch.AcceleratorError:
        return [Comparison(name, epsilon, f"{CRASHES}, given {tensors[0].dtype}{reported}", names)]
    if any(each.kind is FaultKind.RACE for each in faults.found):
        return []
    for address, tensor in by_address.items():
        after = tensor.untyped_storage().cpu()
        problem = problem or _changes(tensor.dtype, before[address], copies[address], after, epsilon)
    return [Comparison(name, epsilon, problem and problem + reported, names)]


def _as_tuples(value: Any) -> Any:
    """A compiled kernel's options come from JSON, and must be hashable again."""
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value


def _changes(dtype: torch.dtype, before: Any, ours: Any, theirs: Any, epsilon: float) -> str:
    """Compares the elements of a storage that either side has changed."""
    length = before.nbytes() // dtype.itemsize * dtype.itemsize

    def as_rows(storage: Any) -> torch.Tensor:
        return torch.empty(0, dtype=torch.uint8).set_(storage)[:length].view(-1, dtype.itemsize)

    changed = ((as_rows(ours) != as_rows(before)) | (as_rows(theirs) != as_rows(before))).any(1)
    if not changed.any():
        return ""
    return difference(as_rows(ours)[changed].view(dtype), as_rows(theirs)[changed].view(dtype), epsilon)
