"""The gated units: an activation of `gate`, times `up`."""

import math
from collections.abc import Callable
from typing import Any

from hypothesis import strategies as st
from torch import Tensor

from harness import Args, Deep, Floats, Op, Workload
from harness.strategies import same_shape, sizes

from ..norms.inputs import Cases, Shape, among, wide

ORDINARY = st.tuples(st.integers(2, 6), st.sampled_from([5, 32, 100]) | sizes(260, least=3))
FEW = st.sampled_from([(2, 5), (3, 100), (4, 32)])
"""For a class that is about an option. Some kernels are compiled for each width."""
SHAPES: dict[str, list[Shape]] = {
    "1-D": [(5,), (64,)],
    "3-D and 4-D": [(2, 3, 5), (2, 2, 3, 16)],
    "one row": [(1, 5), (1, 1024)],
    "one column": [(3, 1)],
    "no rows": [(0, 8)],
    "thousands of rows": [(2100, 3)],
    "wide rows": [(2, 16387)],
    "rows wider than 65536": [(1, 65539)],
}


def swiglu_oracle(
    gate: Tensor,
    up: Tensor,
    gate_multiplier: float = 1.0,
    down_multiplier: float = 1.0,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    in_place: bool = False,
) -> Tensor:
    scaled = wide(gate) * gate_multiplier
    # Models round the activation to their dtype before they multiply, so a kernel may too.
    result = (scaled * scaled.sigmoid()).to(gate.dtype) * up * down_multiplier
    if weight is not None:
        result = result @ weight.mT
    return result if bias is None else result + bias


def geglu_oracle(gate: Tensor, up: Tensor, approximate: str = "tanh") -> Tensor:
    x = wide(gate)
    if approximate == "tanh":
        share = (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh()) / 2
    else:
        share = (1 + (x / math.sqrt(2)).erf()) / 2
    return (x * share).to(gate.dtype) * up


def gated_args(shape: Shape) -> Args:
    return same_shape(["gate", "up"], shape)


def varied(**options: Any) -> Cases:
    return FEW.map(lambda shape: {**gated_args(shape), **options})


def projected(with_bias: bool) -> Cases:
    def build(shape: Shape) -> Args:
        args = {**gated_args(shape), "weight": Floats((7, shape[-1]), std=shape[-1] ** -0.5, extremes=False)}
        return {**args, "bias": Floats((7,), extremes=False)} if with_bias else args

    return among(build, [(2, 3, 5), (4, 100)])


def gated_op(name: str, oracle: Callable[..., Tensor], classes: dict[str, Cases]) -> Op:
    return Op(
        name,
        ORDINARY.map(gated_args),
        oracle,
        classes={
            **{title: among(gated_args, shapes) for title, shapes in SHAPES.items()},
            "a frozen gate": FEW.map(lambda shape: {"gate": Floats(shape, grad=False), "up": Floats(shape)}),
            "only `up` strided": FEW.map(
                lambda shape: {"gate": Floats(shape, strided=False), "up": Floats(shape)}
            ),
            **classes,
        },
        refuses={"halves of different widths": st.just({"gate": Floats((3, 8)), "up": Floats((3, 6))})},
        overwrites=["gate", "up"],
        workload=lambda rows, width: gated_args((rows, width)),
        workloads=[
            Workload("small", {"rows": 16, "width": 256}),
            Workload("large", {"rows": 16384, "width": 14336}, dtype="bfloat16", large=True),
        ],
        deep=Deep(gated_args((3, 1031)), ["gate", "up"]),
    )


swiglu = gated_op(
    "swiglu",
    swiglu_oracle,
    {
        "a gate multiplier": varied(gate_multiplier=0.7),
        "a down multiplier": varied(down_multiplier=1.3),
        "both multipliers": varied(gate_multiplier=-1.5, down_multiplier=0.4),
        "in place": varied(in_place=True),
        "fused with a projection": projected(with_bias=False),
        "fused with a projection and a bias": projected(with_bias=True),
    },
)
geglu = gated_op("geglu", geglu_oracle, {"the exact GELU": varied(approximate="none")})
