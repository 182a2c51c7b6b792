"""Makes a case's call in one of the opt-in modes."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from harness.cases import modes
from harness.cases.tensors import Tensors
from harness.model.states import Fault
from harness.worker import compile_checks
from harness.worker.call_trace import TRACE
from harness.worker.outcome import Gap
from harness.worker.session import Session

Prepare = Callable[[], Callable[[], Any]]
_DELAY_CYCLES = 50_000_000


def autocast(prepare: Prepare, inputs: Tensors, session: Session) -> Any:
    with torch.autocast("cpu" if _are_on_host(inputs) else session.tensor_device, torch.float16):
        return prepare()()


def _are_on_host(inputs: Tensors) -> bool:
    return bool(inputs) and not any(tensor.is_cuda for tensor in inputs.values())


def compiled(prepare: Prepare, inputs: Tensors, session: Session) -> Any:
    """A package that runs on the host has its graphs traced, functionalised and run as they are."""
    from torch._dynamo import lookup_backend

    graphs = []

    def backend(graph: Any, examples: Any) -> Any:
        graphs.append(graph)
        return lookup_backend("inductor" if session.tensor_device == "cuda" else "aot_eager")(graph, examples)

    restore = _restorer(inputs.values())
    with compile_checks.FakeCheck(), torch.no_grad():
        prepare()()
    restore()
    torch.compiler.reset()
    with compile_checks.noting_graph_breaks(session.root):
        result = torch.compile(lambda: prepare()(), backend=backend)()
    if not graphs and Fault.GRAPH_BREAK not in TRACE.faults:
        raise Gap("torch.compile captured nothing of it")
    return result


def _restorer(tensors: Iterable[torch.Tensor]) -> Callable[[], None]:
    """What brings back the values that they have now."""
    saved = [(tensor.data, tensor.detach().clone()) for tensor in tensors]

    def restore() -> None:
        for tensor, values in saved:
            tensor.copy_(values)

    return restore


def _hidden(inputs: Tensors) -> Callable[[], None]:
    """Put other values in the float inputs, and return what brings the true ones back."""
    reveal = _restorer(inputs.values())
    for tensor in inputs.values():
        if tensor.is_floating_point():
            tensor.data.mul_(0.5)
    return reveal


def _require_a_gpu(inputs: Tensors) -> None:
    if not any(tensor.is_cuda for tensor in inputs.values()):
        raise Gap("it runs on the host, where there are no streams and no graphs")


def graphed(prepare: Prepare, inputs: Tensors, _: Session) -> Any:
    """Captured on other values, so that whatever escaped the graph shows in the replay."""
    _require_a_gpu(inputs)
    reveal = _hidden(inputs)
    call = prepare()
    graph = torch.cuda.CUDAGraph()
    # torch does not go back to the earlier stream when a capture fails.
    with torch.no_grad(), torch.cuda.stream(torch.cuda.current_stream()):
        call()  # Compiling and tuning cannot be captured.
        with torch.cuda.graph(graph):
            result = call()
    reveal()
    graph.replay()
    torch.cuda.synchronize()
    return result


def on_side_stream(prepare: Prepare, inputs: Tensors, _: Session) -> Any:
    """The inputs arrive late on that stream, so a kernel launched on another one reads the wrong ones."""
    _require_a_gpu(inputs)
    reveal = _hidden(inputs)
    stream = torch.cuda.Stream()
    prepare()()  # Compiling would outlast the delay.
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(_DELAY_CYCLES)
        reveal()
        result = prepare()()
    torch.cuda.synchronize()
    return result


CALLS: dict[str, Callable[[Prepare, Tensors, Session], Any]] = {
    modes.AUTOCAST: autocast,
    modes.COMPILED: compiled,
    modes.GRAPHED: graphed,
    modes.SIDE_STREAM: on_side_stream,
}
