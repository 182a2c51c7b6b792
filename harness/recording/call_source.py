"""A recorded call as Python source, for reports and reproducers."""

import keyword
from collections.abc import Callable
from typing import Any

import msgspec

from harness.cases.case import CALL, Case, describe_drawn, specs
from harness.recording import model
from harness.recording.model import CONSTRUCTOR, DETAILS, KIND, Node
from harness.suite.op import Args
from harness.suite.tensors import Data, TensorSpec


class SourceWriter:
    def __init__(self, case: Case, tensor: Callable[[str], str]) -> None:
        """`tensor` gives the source of the tensor at a path."""
        self.case = case
        self.tensor = tensor
        is_on_host = model.invocation_of(case.args).is_all_on_host(specs(case.args))
        self.working_device = "'cpu'" if is_on_host else "DEVICE"
        """The source of the device of its generators, and of autocast."""
        self.paths: list[str] = []
        """The package's names that the source so far needs."""
        self.is_exact = True
        """False once it holds an object whose tensors an expression cannot set."""

    def arguments(self, values: Args, positional: list[str], prefix: str = "") -> str:
        written = [self.value(values[name], prefix + name) for name in positional]
        for name, value in inside(values).items():
            if name not in positional:
                source = self.value(value, prefix + name)
                is_name = name.isidentifier() and not keyword.iskeyword(name)
                written.append(f"{name}={source}" if is_name else f"**{{{name!r}: {source}}}")
        return ", ".join(written)

    def constructor(self, value: Args, prefix: str) -> str:
        details = msgspec.convert(value[DETAILS], model.Object)
        self.paths.append(details.path)
        arguments = self.arguments(value[CONSTRUCTOR], details.positional, f"{prefix}{CONSTRUCTOR}.")
        return f"{details.path}({arguments})"

    def value(self, value: Any, path: str) -> str:
        if isinstance(value, TensorSpec):
            return self.tensor(path)
        if isinstance(value, list | tuple):
            items = ", ".join(self.value(item, f"{path}.{index}") for index, item in enumerate(value))
            return f"[{items}]" if isinstance(value, list) else f"({items}{',' if len(value) == 1 else ''})"
        if isinstance(value, dict) and KIND in value:
            return self._node(value, f"{path}.")
        if isinstance(value, dict):
            return (
                "{"
                + ", ".join(f"{name!r}: {self.value(item, f'{path}.{name}')}" for name, item in value.items())
                + "}"
            )
        if isinstance(value, float) and value - value != 0:
            return f"float('{value}')"
        return repr(value)

    def _node(self, value: Args, prefix: str) -> str:
        details = value[DETAILS]
        match Node(value[KIND]):
            case Node.DTYPE:
                return f"torch.{details or self.case.dtype}"
            case Node.DEVICE:
                return f"torch.device({'DEVICE' if details else repr('cpu')})"
            case Node.GENERATOR:
                return f"torch.Generator({self.working_device}).manual_seed({details + self.case.seed})"
            case Node.SLICE:
                return f"slice({self.arguments(value, list(inside(value)), prefix)})"
            case Node.MAPPING:
                return f"dict(zip({self.arguments(value, list(inside(value)), prefix)}))"
            case Node.ENUM | Node.FUNCTION:
                self.paths.append(details)
                return details
            case Node.ACTIVATION:
                return f"torch.nn.{details}({self.arguments(value, [], prefix)})"
            case Node.RECORD:
                record = msgspec.convert(details, model.Record)
                self.is_exact &= bool(record.path) or not record.is_tuple
                self.paths.append(record.path or "types.SimpleNamespace")
                return f"{self.paths[-1]}({self.arguments(value, [], prefix)})"
            case Node.OBJECT:
                self.is_exact &= not inside(value)
                return self.constructor(value, prefix)
            case Node.ALIAS:
                alias = msgspec.convert(details, model.Alias)
                view = f".contiguous().as_strided{alias.view}" if alias.view else ""
                return self.tensor(alias.of) + view


def inside(value: Args) -> Args:
    """Without the keys that describe a call or a node."""
    return {name: item for name, item in value.items() if not name.startswith("(")}


def describe(case: Case) -> str:
    """Any case in one line, for people."""
    if CALL not in case.args:
        return describe_drawn(case)
    from_case = specs(case.args)

    def tensor(path: str) -> str:
        spec = from_case.get(path)
        if spec is None or isinstance(spec, Data):
            return path
        return f"{spec.dtype or case.dtype}[{', '.join(map(str, spec.shape))}]"

    return SourceWriter(case, tensor).arguments(case.args, [])
