"""Turns the arguments of a live call into plain data."""

import dataclasses
import enum
import inspect
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
import numpy
import torch

from harness.cases import properties, samples
from harness.cases.case import CALL, specs, substitute
from harness.cases.parts import COMPLEX_DTYPES, as_real, holds_floats
from harness.recording import activations, model, names, option_variants
from harness.recording.construction import SCALARS, Construction, construction_of, plain_attributes
from harness.recording.file import MOST_RANK
from harness.recording.model import ATTRIBUTES, CONSTRUCTOR, Invocation, Node, Sample, Use, node
from harness.recording.overrides import inspecting
from harness.suite.op import DTYPES, Args
from harness.suite.tensors import Recorded, RecordedFloats, RecordedInts, TensorSpec

_MOST_FLOATS = 2**14
_MOST_INTS = 2**18
"""Of one tensor. Indices and masks have a structure, which a corner of them loses."""
_MOST_TENSORS = 128
_MOST_VALUES = 4096
_MOST_DEPTH = 8
_LONGEST_TEXT = 1000


class Unrecordable(Exception):
    """Its text is the reason."""


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def sample_of(tensor: torch.Tensor) -> Sample:
    limit = _MOST_FLOATS if holds_floats(tensor) else _MOST_INTS
    with inspecting():
        corner = samples.corner(tensor.detach(), limit)
        flat = torch.empty(corner.numel(), dtype=corner.dtype, device="cpu")
        flat.view(corner.shape).copy_(corner)
        content = flat.view(torch.uint8).numpy().tobytes() if flat.numel() else b""
    dtype = dtype_name(corner.dtype)
    shape = list(corner.shape)
    return Sample(samples.digest_of(dtype, shape, content), dtype, shape, content)


def named_arguments(function: Callable[..., Any], args: tuple[Any, ...], skip: int) -> list[str]:
    """A name for each positional argument. The function's first `skip` parameters get none of them."""
    try:
        parameters = list(inspect.signature(function).parameters.values())[skip:]
    except (TypeError, ValueError):
        parameters = []
    known = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return [*known, *map(str, range(len(known), len(args)))][: len(args)]


class Capture:
    """The arguments of one call."""

    def __init__(self, module: str, file: str) -> None:
        self.module = module
        self.file = file
        """The one that makes the call, whose spelling of the package's names is kept."""
        self.samples: dict[str, Sample] = {}
        self.uses: list[Use] = []
        self.on_host: list[str] = []
        self.tensors: dict[str, torch.Tensor] = {}
        self.takes_gradients = torch.is_grad_enabled()
        self._viewed: set[str] = set()
        self._values = itertools.count()

    def finish(self, args: Args, invocation: Invocation) -> Args:
        """Tensors of the leading dtype go with the case's from here on, so that it can be varied."""
        floats = {path: spec for path, spec in specs(args).items() if isinstance(spec, RecordedFloats)}
        args = substitute(args, self._unless_viewed)
        # An activation leads before a weight, and a weight before a scale.
        ranked = sorted(floats, key=lambda path: (path.startswith("self."), len(floats[path].shape) < 2))
        real = [path for path in ranked if floats[path].dtype not in COMPLEX_DTYPES]
        if real and not invocation.autocast:
            invocation.leading = real[0]
            invocation.dtype = floats[real[0]].dtype or ""
            args = _following(args, invocation.dtype)
        elif ranked and all(floats[path].dtype == "complex128" for path in ranked):
            invocation.dtype = "float64"  # Complex tensors keep their dtype. This sets the precision.
        invocation.dtype = invocation.autocast or invocation.dtype
        invocation.on_host = self.on_host
        return {**args, CALL: msgspec.to_builtins(invocation)}

    def _unless_viewed(self, path: str, spec: TensorSpec) -> TensorSpec:
        """A view of a tensor needs that tensor's strides to stay."""
        if path in self._viewed and isinstance(spec, Recorded):
            return dataclasses.replace(spec, strided=False)
        return spec

    def path_of(self, value: Any, file: str = "") -> str:
        path = names.path_of(self.module, value, file or self.file)
        if path is None:
            raise Unrecordable(f"{getattr(value, '__qualname__', 'it')} has no name that can be imported")
        return path

    def arguments(self, values: Mapping[str, Any], prefix: str = "", depth: int = 0) -> Args:
        if not all(name.isidentifier() or name.isdecimal() for name in values):
            raise Unrecordable("a keyword is no name")
        return {name: self.value(value, prefix + name, depth + 1) for name, value in values.items()}

    def value(self, value: Any, path: str, depth: int = 0) -> Any:
        if next(self._values) > _MOST_VALUES or depth > _MOST_DEPTH:
            raise Unrecordable(f"`{path.partition('.')[0]}` holds too much, or is nested too deeply")
        if isinstance(value, enum.Enum):
            if names.defined_in(self.module, type(value)) and value.name.isidentifier():
                return node(Node.ENUM, f"{self.path_of(type(value))}.{value.name}")
            value = value.value
        if isinstance(value, numpy.generic):
            value = value.item()
        if isinstance(value, str) and len(value) > _LONGEST_TEXT:
            raise Unrecordable(f"`{path}` is a long text")
        if type(value) in SCALARS:
            return value
        if isinstance(value, torch.Tensor):
            return self.tensor(value, path)
        if isinstance(value, torch.dtype):
            return node(Node.DTYPE, dtype_name(value))
        if isinstance(value, torch.device):
            return node(Node.DEVICE, value.type != "cpu")
        if isinstance(value, torch._C.Generator):
            return node(Node.GENERATOR, value.initial_seed() % 2**31)
        return self._container(value, path, depth)

    def _container(self, value: Any, path: str, depth: int) -> Any:
        prefix = f"{path}."
        is_own = names.defined_in(self.module, type(value))
        if isinstance(value, slice):
            ends = {"start": value.start, "stop": value.stop, "step": value.step}
            return node(Node.SLICE) | self.arguments(ends, prefix, depth)
        if isinstance(value, tuple) and hasattr(value, "_asdict"):
            details = model.Record(self.path_of(type(value)) if is_own else None, is_tuple=True)
            return node(Node.RECORD, details) | self.arguments(value._asdict(), prefix, depth)
        if isinstance(value, list | tuple):
            items = [self.value(item, f"{prefix}{index}", depth + 1) for index, item in enumerate(value)]
            return items if isinstance(value, list) else tuple(items)
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            fields = {each.name: getattr(value, each.name) for each in dataclasses.fields(value) if each.init}
            details = model.Record(self.path_of(type(value)) if is_own else None)
            return node(Node.RECORD, details) | self.arguments(fields, prefix, depth)
        construction = construction_of(value)
        if is_own and type(value).__init__ is object.__init__ and not getattr(value, "__dict__", None):
            construction = Construction(object.__init__, (), {}, names.Place(self.file, 0))
        if construction and is_own:
            return self.object(value, construction, path, depth)
        if isinstance(value, Mapping):
            if all(isinstance(key, str) and key.isidentifier() for key in value):
                return self.arguments(value, prefix, depth)
            pairs = {"keys": list(value), "values": list(value.values())}
            return node(Node.MAPPING) | self.arguments(pairs, prefix, depth)
        if activations.is_activation(value):
            given = self.arguments(activations.options_of(value), prefix, depth)
            return node(Node.ACTIVATION, type(value).__name__) | given
        if callable(value) or is_own:
            return self._function(value, path)
        return self._configuration(value, path, depth)

    def _function(self, value: Any, path: str) -> Any:
        name = getattr(value, "__name__", "")
        if isinstance(name, str) and name[:1] != "_" and getattr(torch.nn.functional, name, None) is value:
            return node(Node.FUNCTION, f"torch.nn.functional.{name}")
        if inspect.isroutine(value) or isinstance(value, type):
            if names.defined_in(self.module, value):
                return node(Node.FUNCTION, self.path_of(value))
            raise Unrecordable(f"`{path}` is code of the program's own, and a recording holds no code")
        raise Unrecordable(f"`{path}` is a {type(value).__name__}, which cannot be saved for a replay")

    def _configuration(self, value: Any, path: str, depth: int) -> Any:
        """Another library's object, as far as its attributes are data."""
        attributes = getattr(value, "__dict__", None)
        if not attributes or inspect.ismodule(value):
            raise Unrecordable(f"`{path}` is a {type(value).__name__}, which is not plain data")
        fields = node(Node.RECORD, model.Record())
        for name, each in attributes.items():
            if (
                name.isidentifier()
                and name[0] != "_"
                and isinstance(each, (*SCALARS, tuple, list, dict, torch.dtype, torch.Tensor))
            ):
                fields[name] = self.value(each, f"{path}.{name}", depth + 1)
        return fields

    def object(self, made: Any, construction: Construction, path: str, depth: int = 0) -> Args:
        args = construction.args
        kwargs = dict(construction.kwargs)
        positional = named_arguments(construction.init, args, skip=1)
        details = model.Object(self.path_of(type(made), construction.place.file), positional)
        by_package = names.is_in_package(self.module, construction.place.file)
        self.uses.append(
            Use(details.path, str(construction.place), (len(args), tuple(kwargs)), by_package=by_package)
        )
        given = dict(zip(positional, args, strict=True)) | kwargs
        details.defaults = option_variants.left_out(construction.init, given)
        inside: Args = {CONSTRUCTOR: self.arguments(given, f"{path}.{CONSTRUCTOR}.", depth)}
        attributes = plain_attributes(made)
        before = construction.attributes
        changed = {name: now for name, now in attributes.items() if name in before and before[name] != now}
        if changed and not isinstance(made, torch.optim.Optimizer):
            inside[ATTRIBUTES] = changed
        if isinstance(made, torch.nn.Module):
            inside |= self._state(made, construction, details, path)
        return node(Node.OBJECT, details) | inside

    def _state(
        self, module: torch.nn.Module, construction: Construction, details: model.Object, path: str
    ) -> Args:
        """A buffer that is still the constructor's work is left to it, so that a change in that shows."""
        details.evaluating = [name for name, each in module.named_modules() if not each.training]
        state: dict[str, torch.Tensor] = dict(module.named_parameters(remove_duplicate=False))
        tensors = [*module.parameters(), *module.buffers()]
        details.on_host = bool(tensors) and not any(tensor.is_cuda for tensor in tensors)
        saved = module.state_dict(keep_vars=True)
        for name, buffer in module.named_buffers(remove_duplicate=False):
            if name in saved and not _is_unchanged(buffer, construction.buffers.get(name)):
                state[name] = buffer
            elif dtype_name(buffer.dtype) in DTYPES:
                details.buffers[name] = dtype_name(buffer.dtype)
        return {name: self.tensor(tensor, f"{path}.{name}", strided=False) for name, tensor in state.items()}

    def tensor(self, tensor: torch.Tensor, path: str, strided: bool = True) -> Any:
        is_plain = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        with inspecting():
            is_plain &= not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
            if (
                not is_plain
                or tensor.layout != torch.strided
                or tensor.is_meta
                or tensor.is_nested
                or tensor.is_quantized
            ):
                raise Unrecordable(
                    f"`{path}` is a special kind of tensor ({type(tensor).__name__}, {tensor.layout})"
                )
            if tensor.dim() > MOST_RANK or len(self.tensors) == _MOST_TENSORS:
                raise Unrecordable(
                    f"it takes over {_MOST_TENSORS} tensors, or one of over {MOST_RANK} dimensions"
                )
            alias = self._alias(tensor)
            if alias:
                self._viewed.update([alias.of] if alias.view else [])
                return node(Node.ALIAS, alias)
            self.tensors[path] = tensor
            if not tensor.is_cuda:
                self.on_host.append(path)
            return self._spec(tensor, strided)

    def _alias(self, tensor: torch.Tensor) -> model.Alias | None:
        """Views that do not overlap, as those of `chunk`, need none: each keeps its strides by itself."""
        for path, earlier in self.tensors.items():
            if tensor is earlier:
                return model.Alias(path)
            shares = tensor.untyped_storage().data_ptr() == earlier.untyped_storage().data_ptr()
            if not (shares and tensor.numel() and tensor.dtype == earlier.dtype and earlier.is_contiguous()):
                continue
            offset = tensor.storage_offset() - earlier.storage_offset()
            last = offset + sum(
                (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
            )
            if (
                offset >= 0
                and last < earlier.numel() <= _MOST_FLOATS
                and tensor.requires_grad == earlier.requires_grad
            ):
                return model.Alias(path, (list(tensor.shape), list(tensor.stride()), int(offset)))
        return None

    def _spec(self, tensor: torch.Tensor, strided: bool) -> TensorSpec:
        sample = sample_of(tensor)
        self.samples[sample.digest] = sample
        strides, offset = samples.strides_of(tensor)
        found = properties.of(tensor.detach())
        shared: Args = {
            "dtype": sample.dtype,
            "strided": strided,
            "sample": sample.digest,
            "strides": strides,
            "offset": offset,
            "properties": found,
        }
        if sample.dtype not in (*DTYPES, *COMPLEX_DTYPES):
            is_index = tensor.numel() and not holds_floats(tensor)
            largest = int(tensor.long().max()) if is_index else 0
            return RecordedInts(tensor.shape, max(largest + 1, 1), **shared)
        values = as_real(samples.corner(tensor.detach(), _MOST_FLOATS)).double()
        mean = float(values.mean())
        spread = float(values.std(correction=0)) if values.numel() else math.nan
        is_free = properties.PATTERN not in found and math.isfinite(spread)
        return RecordedFloats(
            tensor.shape,
            grad=tensor.requires_grad and self.takes_gradients,
            mean=mean if is_free else 0.0,
            std=(spread or abs(mean) / 2 or 0.5) if is_free else 1.0,
            extremes=is_free,
            **shared,
        )


def _is_unchanged(buffer: torch.Tensor, made: torch.Tensor | None) -> bool:
    with inspecting():
        return made is not None and torch.equal(made.to(buffer.device, buffer.dtype), buffer)


def _following(args: Args, dtype: str) -> Args:
    def freed(_: str, spec: TensorSpec) -> TensorSpec:
        return dataclasses.replace(spec, dtype=None) if spec.dtype == dtype else spec  # type: ignore[arg-type]

    def walk(value: Any) -> Any:
        if value == node(Node.DTYPE, dtype):
            return node(Node.DTYPE)
        if isinstance(value, dict):
            return {key: walk(item) for key, item in value.items()}
        return type(value)(map(walk, value)) if isinstance(value, list | tuple) else value

    return walk(substitute(args, freed))
