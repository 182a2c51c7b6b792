"""Makes a recorded call again, on whichever release is imported."""

import collections
import contextlib
import dataclasses
import enum
import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
import torch

from harness.cases.case import CALL, leaves
from harness.recording import activations, model, names, results
from harness.recording.file import dtype_named
from harness.recording.model import ATTRIBUTES, CONSTRUCTOR, DETAILS, KIND, Node
from harness.suite.op import Args

_LEAST_POISON = 60_000.0
"""Fresh memory reads as NaN, or as more than this in any float dtype."""
_MOST_INSPECTED = 2**22
"""Elements. At a production size, a larger parameter has no memory."""


def prepare(module: str, /, **args: Any) -> Callable[[], dict[str, Any]]:
    """A binding for any recorded op. `args` are the case's, with tensors in place."""
    return _Replay(module, args).prepare()


class _Replay:
    def __init__(self, module: str, args: Args) -> None:
        self.module = module
        self.invocation = model.invocation_of(args)
        self.args = {name: value for name, value in args.items() if name != CALL}
        given = {path: each for path, each in leaves(self.args) if isinstance(each, torch.Tensor)}
        # A case's host tensors are there already. Those of a timed workload are not.
        self.tensors = {path: t.cpu() if path in self.invocation.on_host else t for path, t in given.items()}
        # Without a GPU, CUDA is there only for a release that gets the emulated one.
        others = [each for path, each in given.items() if path not in self.invocation.on_host]
        is_cuda = any(each.is_cuda for each in others) if others else torch.cuda.is_available()
        self.device = torch.device("cuda" if is_cuda else "cpu")
        self.working_device = "cpu" if self.invocation.is_all_on_host(given) else self.device.type
        """That of its generators, and of autocast."""
        self.initial_values: dict[str, str] = {}
        """Of the parameters that the recorded ones replace."""

    def prepare(self) -> Callable[[], dict[str, Any]]:
        if self.invocation.is_optimizer:
            return self._run_optimizer
        values = self._built(self.args, "")
        made = None
        if self.invocation.method:
            made = values.pop("self")
            is_module = isinstance(made, torch.nn.Module) and self.invocation.method == "forward"
            function = made if is_module else self._method(made, self.invocation.method)
        else:
            function = names.own(self.module, self.invocation.path)
        positional = [values.pop(name) for name in self.invocation.positional]

        def call() -> dict[str, Any]:
            with self._autocast(), torch.set_grad_enabled(not self.invocation.no_grad):
                result = results.plain(function(*positional, **values))
            outputs = {"output": result} | {
                results.name_of_written(path): self.tensors[path].detach() for path in self.invocation.results
            }
            if isinstance(result, tuple):
                outputs["structure"] = results.structure(result)
            if isinstance(made, torch.nn.Module):
                saved = made.state_dict(keep_vars=True)
                outputs |= {
                    f"self.{name}": each.detach() for name, each in made.named_buffers() if name in saved
                }
            return outputs | self.initial_values

        return call

    def _method(self, made: Any, name: str) -> Callable[..., Any]:
        method = getattr(made, name)
        if not names.defined_in(self.module, getattr(method, "__func__", None)):
            raise names.Missing(f"the method {name} is not its own")
        return method

    def _autocast(self) -> contextlib.AbstractContextManager[Any]:
        if not self.invocation.autocast:
            return contextlib.nullcontext()
        return torch.autocast(self.working_device, dtype_named(self.invocation.autocast))

    def _run_optimizer(self) -> dict[str, Any]:
        parameters = {
            name: torch.nn.Parameter(each.clone())
            for name, each in self._built(self.args["params"], "params.").items()
        }
        groups = [
            {**options, "params": [each for name, each in parameters.items() if name.startswith(f"{index}.")]}
            for index, options in enumerate(self.args["groups"])
        ]
        optimizer = self._object(self.args["self"], "self.", groups)
        history = []
        for index, step in enumerate(self.args["steps"]):
            gradients = self._built(step["gradients"], f"steps.{index}.gradients.")
            for name, parameter in parameters.items():
                parameter.grad = gradients[name].to(parameter.device) if name in gradients else None
            for number, options in step["options"].items():
                optimizer.param_groups[int(number)].update(options)
            optimizer.step()
            history.append({name: each.detach().clone() for name, each in parameters.items()})
        return {"output": history}

    def _built(self, values: Args, prefix: str) -> dict[str, Any]:
        return {
            name: self._value(value, prefix + name)
            for name, value in values.items()
            if not name.startswith("(")
        }

    def _value(self, value: Any, path: str) -> Any:
        if isinstance(value, torch.Tensor):
            return self.tensors[path]
        if isinstance(value, list | tuple):
            return type(value)(self._value(item, f"{path}.{index}") for index, item in enumerate(value))
        if isinstance(value, dict):
            return self._node(value, f"{path}.") if KIND in value else self._built(value, f"{path}.")
        if isinstance(value, str) and value in ("cuda", "cuda:0"):
            return str(self.device)
        return value

    def _node(self, value: Args, prefix: str) -> Any:
        details = value[DETAILS]
        match Node(value[KIND]):
            case Node.DTYPE:
                return dtype_named(details) if details else self.tensors[self.invocation.leading].dtype
            case Node.DEVICE:
                return self.device if details else torch.device("cpu")
            case Node.GENERATOR:
                # The global seed is the same on both sides, and changes when other draws are wanted.
                return torch.Generator(self.working_device).manual_seed(details + torch.initial_seed())
            case Node.SLICE:
                return slice(*self._built(value, prefix).values())
            case Node.MAPPING:
                return dict(zip(*self._built(value, prefix).values(), strict=True))
            case Node.ENUM:
                member = names.own(self.module, details)
                if not isinstance(member, enum.Enum):
                    raise names.Missing(f"{details} is no member of an enum")
                return member
            case Node.FUNCTION:
                return self._function(details)
            case Node.ACTIVATION:
                return activations.named(details)(**self._built(value, prefix))
            case Node.RECORD:
                return self._record(msgspec.convert(details, model.Record), self._built(value, prefix))
            case Node.OBJECT:
                return self._object(value, prefix)
            case Node.ALIAS:
                alias = msgspec.convert(details, model.Alias)
                tensor = self.tensors[alias.of]
                if alias.view is None:
                    return tensor
                shape, strides, offset = alias.view
                whole = tensor.contiguous()
                return whole.as_strided(shape, strides, whole.storage_offset() + offset)

    def _function(self, path: str) -> Any:
        name = path.removeprefix("torch.nn.functional.")
        found = vars(torch.nn.functional).get(name)
        if inspect.isroutine(found) and name[0] != "_" and names.defined_in("torch", found):
            return found
        return names.own(self.module, path)

    def _record(self, details: model.Record, fields: dict[str, Any]) -> Any:
        if details.path:
            kind = names.own(self.module, details.path)
            # A dataclass with a constructor of its own may derive some of its fields.
            if isinstance(kind, type) and dataclasses.is_dataclass(kind):
                derived = {each.name for each in dataclasses.fields(kind)} - set(
                    inspect.signature(kind).parameters
                )
                fields = {name: value for name, value in fields.items() if name not in derived}
            return kind(**fields)
        if details.is_tuple:
            return collections.namedtuple("Record", fields, rename=True)(*fields.values())
        if all(name.isidentifier() for name in fields):
            with contextlib.suppress(TypeError):  # A field is named by a keyword.
                return _dataclass(tuple(fields))(**fields)
        return types.SimpleNamespace(**fields)

    def _object(self, value: Args, prefix: str, parameters: Any = None) -> Any:
        details = msgspec.convert(value[DETAILS], model.Object)
        given = self._built(value[CONSTRUCTOR], f"{prefix}{CONSTRUCTOR}.")
        if parameters is not None:
            given[next(iter(details.positional), "params")] = parameters
        positional = [given.pop(name) for name in details.positional]
        # Initial weights are drawn at random, and are then replaced. The call must not seem random for that.
        with (
            torch.random.fork_rng([self.device] if self.device.type == "cuda" else []),
            _fresh_memory_as_nan(),
        ):
            made = names.own(self.module, details.path)(*positional, **given)
        for name, attribute in value.get(ATTRIBUTES, {}).items():
            if not name.startswith("_"):
                setattr(made, name, attribute)
        if isinstance(made, torch.nn.Module):
            self.initial_values |= _initial_values(made, prefix)
            _load(made.to("cpu" if details.on_host else self.device), details, self._built(value, prefix))
        return made


@contextlib.contextmanager
def _fresh_memory_as_nan() -> Iterator[None]:
    """A layer is made on the host, where the guards may not watch. torch's deterministic mode fills it."""
    usual = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode(usual or "warn")
    try:
        yield
    finally:
        if torch.is_deterministic_algorithms_warn_only_enabled():  # Else the constructor changed it.
            torch.set_deterministic_debug_mode(usual)


@functools.cache
def _dataclass(fields: tuple[str, ...]) -> type:
    return dataclasses.make_dataclass("Record", fields)


def _initial_values(module: torch.nn.Module, prefix: str) -> dict[str, str]:
    """What each new parameter starts as, in words that do not depend on the random draws.

    One that holds poison has no entry. So a release that stops initialising it lacks a result, and one that
    leaves it to a checkpoint, as the old release did, is not blamed.
    """
    found = {}
    for name, parameter in module.named_parameters():
        if torch.nn.parameter.is_lazy(parameter) or parameter.is_meta or not parameter.is_floating_point():
            continue
        if not 1 < parameter.numel() <= _MOST_INSPECTED:
            continue
        least, most = map(float, parameter.detach().float().aminmax())
        if -_LEAST_POISON < least <= most < _LEAST_POISON:
            words = f"all {least + 0.0:.4g}" if least == most else "varied"
            found[f"initial value of {prefix}{name}"] = words
    return found


def _load(module: torch.nn.Module, details: model.Object, state: dict[str, torch.Tensor]) -> None:
    """The case's own tensors go in, as with `torch.func.functional_call`, so that they get the gradients."""
    for name, each in module.named_modules():
        each.training = name not in details.evaluating
    parameters = dict(module.named_parameters(remove_duplicate=False))
    buffers = dict(module.named_buffers(remove_duplicate=False))
    moved = {
        name: buffers[name].to(dtype_named(dtype))
        for name, dtype in details.buffers.items()
        if name in buffers
    }
    # A parameter that the recording lacks keeps its initial values, in the dtype of the others.
    dtype = next((each.dtype for each in state.values() if each.is_floating_point()), None)
    moved |= {
        name: each.detach().to(dtype)
        for name, each in parameters.items()
        if dtype and each.is_floating_point()
    }
    for name, tensor in (moved | state).items():
        made = parameters.get(name, buffers.get(name))
        if made is None or made.shape != tensor.shape:
            has = "no" if made is None else f"the shape {list(made.shape)} for its"
            raise RuntimeError(f"the module has {has} `{name}`, so its checkpoints do not load")
        owner, _, last = name.rpartition(".")
        inner = module.get_submodule(owner)
        tensors: dict[str, Any] = inner._parameters if name in parameters else inner._buffers
        tensors[last] = tensor
