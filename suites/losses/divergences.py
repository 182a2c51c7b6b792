"""The Kullback-Leibler and Jensen-Shannon divergences between a student `x` and a teacher `target`.

The engine's value classes would make nonsense of probabilities. So a case either holds values like those of
a distribution, which keep their range, or holds logits, which take any and are normalised on the way in.
"""

import math
from collections.abc import Callable
from typing import Any

from hypothesis import strategies as st

from harness import Args, Data, Floats, Op, Workload

from ..norms.inputs import Cases
from . import oracles
from .inputs import CLASSES, ENTRY, IGNORED, ROWS, altered, derived, few, given, one_of, targets, together

FLOATS = ("x", "target", "head", "target_head")
KL_REDUCTIONS = ("batchmean", "sum", "mean", "none")


def log_probabilities(shape: tuple[int, ...], grad: bool) -> Floats:
    return Floats(shape, grad=grad, mean=-1 - math.log(shape[-1]), std=0.7, extremes=False)


def log_args(*shape: int) -> Args:
    return {"x": log_probabilities(shape, grad=True), "target": log_probabilities(shape, grad=False)}


def probability_args(*shape: int) -> Args:
    target = Floats(shape, grad=False, std=1 / shape[-1], positive=True, extremes=False)
    return {**log_args(*shape), "target": target}


def logits_args(rows: int, classes: int) -> Args:
    return {"x": Floats((rows, classes)), "target": Floats((rows, classes), grad=False), "from_logits": True}


def projected_args(rows: int, classes: int, width: int = 12) -> Args:
    return {
        "x": Floats((rows, width)),
        "target": Floats((rows, width), grad=False),
        "head": Floats((classes, width), std=width**-0.5, extremes=False),
        "target_head": Floats((classes, width), grad=False, std=width**-0.5, extremes=False),
        "from_logits": True,
    }


def drawn(build: Callable[[int, int], Args]) -> Cases:
    return together(st.builds(build, ROWS, CLASSES), ENTRY)


def labelled(cases: Cases, ignore_index: int = IGNORED) -> Cases:
    cases = derived(cases, "labels", lambda args: targets(args["x"].shape[0], 5, ignore_index))
    return cases if ignore_index == IGNORED else given(cases, ignore_index=ignore_index)


def projected_classes(**options: Any) -> dict[str, Cases]:
    """Kernels that take hidden states and a head for each model, and never hold all the logits."""
    cases = given(few(projected_args), **options)
    half = altered(cases, FLOATS, dtype="bfloat16", extremes=False)
    large = st.just(projected_args(2, 32771, 2))
    return {
        "projected": cases,
        "projected, with a temperature": given(cases, temperature=2.0),
        "projected, with ignored rows": labelled(cases, ignore_index=2),
        "projected, with a frozen head": altered(cases, ["head"], grad=False),
        "projected, with frozen hidden states": altered(cases, ["x"], grad=False),
        "projected, with confident models": altered(cases, ["x", "target"], std=1000.0, extremes=False),
        "projected, in bfloat16": half,
        "projected, bfloat16 summed in float32": given(half, float32_sums=True),
        "projected, bfloat16 summed in bfloat16": given(half, float32_sums=False),
        "projected onto a large vocabulary": given(large, **options),
    }


def other_shape(cases: Cases) -> dict[str, Cases]:
    def narrower(args: Args) -> Floats:
        rows, classes = args["x"].shape
        return Floats((rows, classes - 1), grad=False, positive=True)

    return {"a target with fewer classes": derived(cases, "target", narrower)}


def with_any_reduction(cases: Cases) -> Cases:
    return together(cases, one_of("reduction", KL_REDUCTIONS))


def with_zeros(dtype: str) -> Cases:
    args = {
        "x": Floats((2, 3), mean=-2, std=0.5, extremes=False, dtype=dtype),
        "target": Data([[0.0, 0.25, 0.75], [0.0, 1.0, 0.0]], dtype),
    }
    return with_any_reduction(st.just(args))


def kl_classes() -> dict[str, Cases]:
    cases = few(probability_args, KL_REDUCTIONS)
    logs = given(few(log_args, KL_REDUCTIONS), log_target=True)
    classes = {
        "zeros in the target": with_zeros("float32"),
        "zeros in a float16 target": with_zeros("float16"),
        "a floor under the target": given(cases, eps=0.1),
        "a target that needs a gradient": altered(logs, ["target"], grad=True),
        "a float32 target for bfloat16 input": altered(
            altered(cases, ["x"], dtype="bfloat16"), ["target"], dtype="float32"
        ),
        "one row": with_any_reduction(st.just(probability_args(1, 24))),
        "no rows": given(st.just(probability_args(0, 24)), reduction="sum"),
        "3-D": with_any_reduction(st.just(probability_args(2, 3, 5))),
        "a large vocabulary": given(st.just(probability_args(2, 16387)), reduction="batchmean"),
        "a large vocabulary and a log target": given(
            st.just(log_args(2, 16387)), reduction="none", log_target=True
        ),
        **projected_classes(reduction="batchmean"),
        "projected, with other reductions": given(
            labelled(few(projected_args, ["sum", "mean"])), temperature=0.5
        ),
    }
    for reduction in KL_REDUCTIONS:
        classes[f"reduction {reduction}"] = given(cases, reduction=reduction)
        classes[f"a log target, reduction {reduction}"] = given(logs, reduction=reduction)
    return classes


def jsd_classes() -> dict[str, Cases]:
    cases = few(log_args)
    return {
        "forward KL": given(cases, beta=0.0),
        "reverse KL": given(cases, beta=1.0),
        "ignored rows": labelled(cases),
        "another ignored index, and another beta": given(labelled(cases, ignore_index=2), beta=0.8),
        "ignored rows at either end of beta": together(labelled(cases), one_of("beta", [0.0, 1.0])),
        "every row ignored": derived(cases, "labels", lambda args: Data([IGNORED] * args["x"].shape[0])),
        "a target that needs a gradient": altered(cases, ["target"], grad=True),
        "one row": st.just(log_args(1, 24)),
        "hundreds of rows in bfloat16": altered(st.just(log_args(600, 5)), FLOATS, dtype="bfloat16"),
        "a large vocabulary": given(st.just(log_args(1, 65539)), beta=0.3),
        **projected_classes(beta=0.3),
    }


WORKLOADS = [
    Workload("small", {"rows": 16, "classes": 512}),
    Workload("large", {"rows": 4096, "classes": 128256}, dtype="bfloat16", large=True),
]

kl_div = Op(
    "kl_div",
    with_any_reduction(drawn(probability_args))
    | together(given(drawn(logits_args), reduction="batchmean"), st.sampled_from([{}, {"log_target": True}])),
    oracles.kl_div,
    classes=kl_classes(),
    refuses={
        **other_shape(few(probability_args, KL_REDUCTIONS)),
        "an unknown reduction": given(st.just(probability_args(3, 24)), reduction="average"),
    },
    workload=lambda rows, classes: {**probability_args(rows, classes), "reduction": "batchmean"},
    workloads=WORKLOADS,
)
jsd = Op(
    "jsd",
    together(drawn(log_args) | drawn(logits_args), st.sampled_from([{}, {"beta": 0.1}, {"beta": 0.7}])),
    oracles.jsd,
    classes=jsd_classes(),
    refuses={
        **other_shape(few(log_args)),
        "too few labels": derived(few(log_args), "labels", lambda args: targets(args["x"].shape[0] - 1, 5)),
    },
    workload=lambda rows, classes: log_args(rows, classes),
    workloads=WORKLOADS,
)
