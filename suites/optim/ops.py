"""The eight optimizers as ops: which options each is run with."""

from collections.abc import Callable, Mapping
from typing import Any

from hypothesis import strategies as st

from harness import Args, Op, Workload

from . import oracles
from .programs import KINDS, ORDINARY, Cases, having, moving, transformer

WORKLOADS = [
    Workload("small", {"layers": 1, "width": 32, "vocabulary": 256, "context": 32}),
    Workload("gpt2", {"layers": 12, "width": 768, "vocabulary": 50257, "context": 1024}, large=True),
]
# Large learning rates lift an error in the update well above the rounding of the parameter.
SHARED = {
    "lr": st.sampled_from([0.1, 0.01]),
    "betas": st.sampled_from([(0.9, 0.999), (0.9, 0.95), (0.5, 0.9), (0.0, 0.99)]),
    "weight_decay": st.sampled_from([0.0, 0.1]),
}
EPS = {"eps": st.sampled_from([1e-8, 1e-6])}

LARGE_EPS = {"a large eps": {"eps": 0.1}}
# With a short memory, the second moment often falls below its maximum.
AMSGRAD = {"amsgrad": {"amsgrad": True, "betas": (0.9, 0.8)}}
MAXIMIZE = {"maximize": {"maximize": True}}
COUPLED = {"weight decay added to the gradient": {"decoupled": False, "weight_decay": 0.1}}
DECAY = {"weight decay": {"weight_decay": 0.5}}


def optimizer(
    oracle: Callable[..., Any],
    options: Mapping[str, st.SearchStrategy[Any]],
    variants: Mapping[str, Args],
    *,
    moments: int = 2,
    float64: bool = False,
) -> Op:
    """`variants` are classes that set further options. float64 is only for rules whose scalars do not cancel,
    since the oracle has no more digits than the release then."""

    def explicit(cases: Cases) -> Cases:
        drawn = st.fixed_dictionaries({**SHARED, **options})
        return st.builds(lambda program, chosen: {**program, **chosen}, cases, drawn)

    ordinary = explicit(ORDINARY)
    return Op(
        oracle.__name__,
        ordinary,
        oracle,
        classes={
            "the package's defaults": ORDINARY,
            **{name: explicit(cases) for name, cases in KINDS.items()},
            **{name: having(ordinary, **more) for name, more in (DECAY | dict(variants)).items()},
        },
        refuses={
            "a negative learning rate": having(ordinary, lr=-0.1),
            "a beta above 1": having(ordinary, betas=(1.5, 0.999)),
        },
        overwrites=["params"],
        dtypes=["float32", "float16", "bfloat16", *["float64"] * float64],
        program="steps",
        gradients=["steps"],
        workload=transformer,
        workloads=WORKLOADS,
        least_work=moving(moments),
    )


adam = optimizer(oracles.adam, EPS, LARGE_EPS | AMSGRAD | MAXIMIZE, float64=True)
adamw = optimizer(oracles.adamw, EPS, LARGE_EPS | AMSGRAD | MAXIMIZE, float64=True)
fairseq_adam = optimizer(oracles.fairseq_adam, EPS, LARGE_EPS | AMSGRAD, float64=True)
radam = optimizer(
    oracles.radam,
    {**EPS, "decoupled": st.just(True), "degenerated_to_sgd": st.just(True)},
    {
        **LARGE_EPS,
        **MAXIMIZE,
        **COUPLED,
        "no steps before rectification": {"degenerated_to_sgd": False, "weight_decay": 0.1},
    },
)
adabelief = optimizer(
    oracles.adabelief,
    {"eps": st.sampled_from([1e-16, 1e-12]), "rectify": st.just(False)},
    {**LARGE_EPS, **AMSGRAD, **COUPLED, "rectified": {"rectify": True}},
)
adamp = optimizer(
    oracles.adamp,
    EPS,
    {
        **LARGE_EPS,
        "Nesterov momentum": {"nesterov": True},
        # Random gradients seldom pass the usual threshold. At this one rows, tensors and neither all occur.
        "frequent projections": {"delta": 1.0, "wd_ratio": 0.3, "weight_decay": 0.5},
    },
)
stable_adamw = optimizer(oracles.stable_adamw, EPS, LARGE_EPS)
lion = optimizer(oracles.lion, {}, {}, moments=1)
