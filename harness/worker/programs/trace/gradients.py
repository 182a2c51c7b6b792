"""Traces the backward pass of one call: the gradients that come into it, and those that it passes on.

A hook on an input would see the sum over everything that uses that input. So the hooks are on the nodes that
the call added to the graph, at the edges that lead out of it.
"""

import collections
import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch.autograd.graph import Node

from harness.worker.programs.trace.digests import digest_of
from harness.worker.programs.trace.log import Log
from harness.worker.programs.trace.noise import rounding_of
from harness.worker.programs.trace.values import has_values
from harness.worker.trace_file import Digest, Event

Edge = tuple[Any, int]
"""A node and one of its inputs, or a leaf tensor's identity."""
_MOST_NODES = 5000


class GraphBefore:
    """Taken before the call, since one that works in place gives its input a new node."""

    def __init__(self, inputs: Mapping[str, torch.Tensor]) -> None:
        self.first_node: int = torch._C._autograd._get_sequence_nr()
        self.inputs: dict[Edge, str] = {}
        for name, tensor in inputs.items():
            if tensor.requires_grad:
                edge = (tensor.grad_fn, tensor.output_nr) if tensor.grad_fn else (id(tensor), 0)
                self.inputs.setdefault(edge, name)

    def input_at(self, node: Any, index: int) -> str | None:
        # Autocast keeps one cast of a weight for all calls, so that cast counts as the weight.
        if type(node).__name__ == "ToCopyBackward0" and hasattr(node.next_functions[0][0], "variable"):
            return self.inputs.get((node, index)) or self.input_at(node.next_functions[0][0], 0)
        return self.inputs.get((id(node.variable), 0) if hasattr(node, "variable") else (node, index))

    def is_new(self, node: Any) -> bool:
        return node is not None and not hasattr(node, "variable") and node._sequence_nr() >= self.first_node


def trace_backward(
    log: Log, forward: Event, before: GraphBefore, outputs: Mapping[str, torch.Tensor]
) -> None:
    made = {name: each for name, each in outputs.items() if before.is_new(each.grad_fn)}
    exits: dict[Node, list[tuple[int, str]]] = collections.defaultdict(list)
    pending: list[Any] = list({each.grad_fn for each in made.values()})
    seen = set(pending)
    is_closed = True
    while pending and len(seen) < _MOST_NODES:
        node = pending.pop()
        for position, (following, index) in enumerate(node.next_functions):
            name = None if following is None else before.input_at(following, index)
            if name is not None:
                exits[node].append((position, name))
            elif before.is_new(following) and following not in seen:
                seen.add(following)
                pending.append(following)
            elif (
                following is not None and not before.is_new(following) and not hasattr(following, "variable")
            ):
                is_closed = False  # As through a view's base, or state from an earlier call.
    backward = _Backward(
        log, forward, collections.Counter(name for each in exits.values() for _, name in each)
    )
    for name, tensor in made.items():
        tensor.register_hook(_Hook(functools.partial(backward.take, name)))
    if is_closed and not pending:
        for node, edges in exits.items():
            node.register_hook(functools.partial(backward.pass_on, edges))


class _Hook(functools.partial[Any]):
    __torch_unserializable__ = True  # Saving the tensor drops it without a warning.


class _Backward:
    """It holds no node and no tensor of the forward pass, which would keep the graph alive."""

    def __init__(self, log: Log, forward: Event, edges: collections.Counter[str]) -> None:
        self._log = log
        self._forward = forward
        self._edges = edges
        self._upstream: dict[str, Digest] = {}
        self._sums: dict[str, tuple[int, torch.Tensor]] = {}
        self._pass: int | None = None

    def _is_first_pass(self) -> bool:
        """What a second one sends through these nodes depends on what an implementation saves."""
        if self._pass is None:
            self._pass = torch._C._current_graph_task_id()
        return self._pass == torch._C._current_graph_task_id()

    def take(self, name: str, gradient: torch.Tensor | None) -> torch.Tensor | None:
        if gradient is None or not (self._log.can_look and has_values(gradient)):
            return None
        with self._log.looking():
            if self._is_first_pass():
                self._upstream[f"gradient of {name}"] = digest_of(gradient)
            moved = self._perturbed(gradient)
        return _with_graph_of(gradient, moved)

    def pass_on(self, edges: list[tuple[int, str]], gradients: Any, _: Any) -> Any:
        if not self._log.can_look:
            return None
        passed = list(gradients)
        for position, name in edges:
            gradient = passed[position]
            if gradient is None or not has_values(gradient):
                continue
            with self._log.looking():
                moved = self._perturbed(gradient)
                if self._is_first_pass():
                    self._add(name, moved.detach())
            passed[position] = _with_graph_of(gradient, moved)
        return tuple(passed) if self._log.instructions.noise else None

    def _perturbed(self, gradient: torch.Tensor) -> torch.Tensor:
        perturber = self._log.perturber(self._forward.start)
        return perturber.perturbed(gradient, self._forward.rounding) if perturber else gradient

    def _add(self, name: str, gradient: torch.Tensor) -> None:
        if self._edges[name] == 1:
            self._write(name, gradient)
            return
        count, total = self._sums.pop(name, (0, None))
        if total is None:  # Some of the edges may never be taken.
            torch.autograd.Variable._execution_engine.queue_callback(functools.partial(self._flush, name))
        self._sums[name] = (count + 1, gradient.clone() if total is None else total + gradient)
        if count + 1 == self._edges[name]:
            self._flush(name)

    def _flush(self, name: str) -> None:
        if name in self._sums:
            with self._log.looking():
                self._write(name, self._sums.pop(name)[1])

    def _write(self, name: str, gradient: torch.Tensor) -> None:
        forward = self._forward
        label = f"gradient of {name}"
        event = Event(
            forward.op,
            f"backward to {name}",
            forward.number,
            forward.role,
            forward.place,
            self._log.step,
            forward.start,
            inputs=forward.inputs | self._upstream,
            outputs={label: digest_of(gradient)},
            rounding=max(forward.rounding, rounding_of([gradient])),
            generators=forward.generators,
        )
        self._log.write(event, {label: gradient})


def _with_graph_of(gradient: torch.Tensor, moved: torch.Tensor) -> torch.Tensor:
    """A gradient may be differentiated in its turn."""
    if moved is gradient or not gradient.requires_grad:
        return moved
    return gradient + (moved - gradient.detach())
