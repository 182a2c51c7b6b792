"""How `impl` spells the sequence ops."""

from collections.abc import Callable
from typing import Any

from harness import Args, Binding, Unsupported, lookup

Call = Callable[[], Any]

binding = Binding("impl", module="impl")


def call(name: str, args: Args) -> Call:
    """It takes no hint but the chunk size, and always returns its states."""
    function = lookup(f"impl.sequences.{name}")
    hints = args.pop("hints", {})
    if hints.keys() - {"chunk_size"} or args.keys() & {"output_chunk_states", "output_scores"}:
        raise Unsupported("it has no such option")
    wants_states = args.pop("output_final_state", False)

    def run() -> Any:
        result = function(**args, **hints)
        if not isinstance(result, tuple):
            return result
        return result._asdict() if wants_states else result.output  # type: ignore[attr-defined]

    return run


@binding.op("sequences.causal_conv1d")
def causal_conv1d(**args: Any) -> Call:
    return call("causal_conv1d", args)


@binding.op("sequences.linear_attention")
def linear_attention(**args: Any) -> Call:
    return call("linear_attention", args)


@binding.op("sequences.gated_delta_rule")
def gated_delta_rule(**args: Any) -> Call:
    return call("gated_delta_rule", args)


@binding.op("sequences.attention")
def attention(**args: Any) -> Call:
    return call("attention", args)
