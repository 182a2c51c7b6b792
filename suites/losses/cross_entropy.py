"""Cross entropy of logits, and of hidden states that the op itself projects onto the classes."""

from collections.abc import Callable
from typing import Any

from hypothesis import strategies as st

from harness import Args, Data, Deep, Floats, Ints, Op, Workload

from ..norms.inputs import Cases, shifts
from . import oracles
from .inputs import (
    CLASSES,
    ENTRY,
    IGNORED,
    REDUCTIONS,
    ROWS,
    altered,
    class_weights,
    derived,
    few,
    given,
    one_of,
    random_targets,
    targets,
    together,
)

Build = Callable[[int, int], Args]
"""An op's tensors for a number of rows and of classes."""

FLOATS = ("logits", "x", "weight", "bias", "class_weight")
SMOOTHING = {"label_smoothing": 0.2}
SOFTCAP = {"softcap": 1.5}
Z_LOSS = {"lse_square_scale": 0.1}
METRICS = {"return_token_accuracy": True, "return_predicted_tokens": True}
LARGE_VOCABULARY = 65539
"""Just past the largest tile that any kernel takes."""


def logits_args(rows: int, classes: int) -> Args:
    return {"logits": Floats((rows, classes)), "target": targets(rows, classes)}


def linear_args(rows: int, classes: int, width: int = 12) -> Args:
    # Packages take more chunks of rows the more classes there are for each hidden value. This width gives
    # most cases two or three chunks.
    width = 2 if classes > 4096 else width
    weight = Floats((classes, width), std=width**-0.5, extremes=False)
    return {"x": Floats((rows, width)), "weight": weight, "target": targets(rows, classes)}


def class_count(args: Args) -> int:
    return args["logits"].shape[-1] if "logits" in args else args["weight"].shape[0]


def row_count(args: Args) -> int:
    return args["target"].shape[0]


def sized(build: Build, rows: int, classes: int, reduction: str = "mean") -> Cases:
    return st.just({**build(rows, classes), "reduction": reduction})


def ordinary(build: Build, reductions: tuple[str, ...]) -> Cases:
    cases = together(st.builds(build, ROWS, CLASSES), one_of("reduction", reductions), ENTRY)
    cases = derived(cases, "target", lambda args: random_targets(row_count(args), class_count(args)))
    return together(cases, st.sampled_from([{}, SMOOTHING]))


def weighted(cases: Cases) -> Cases:
    return derived(cases, "class_weight", lambda args: class_weights(class_count(args)))


def biased(cases: Cases) -> Cases:
    return derived(cases, "bias", lambda args: shifts(class_count(args)))


def with_targets(cases: Cases, **how: Any) -> Cases:
    return derived(cases, "target", lambda args: targets(row_count(args), class_count(args), **how))


def without_ties(cases: Cases) -> Cases:
    """Where two logits are within a rounding of each other, either is a right prediction."""
    return altered(cases, FLOATS, dtype="float32", extremes=False)


def in_half(cases: Cases, dtype: str = "bfloat16") -> Cases:
    return altered(cases, FLOATS, dtype=dtype, extremes=False)


def shared_classes(build: Build, reductions: tuple[str, ...]) -> dict[str, Cases]:
    """Each option alone, and then in the largest groups that some package takes."""
    cases = few(build, reductions)
    large = sized(build, 2, LARGE_VOCABULARY)
    classes = {
        "no reduction": given(cases, reduction="none"),
        "no target ignored": with_targets(cases, ignore_index=None),
        "every target ignored": derived(cases, "target", lambda args: Data([IGNORED] * row_count(args))),
        "a class as the ignored index": given(with_targets(cases, ignore_index=2), ignore_index=2),
        "int32 targets": altered(cases, ["target"], dtype="int32"),
        "class weights": weighted(cases),
        "label smoothing": together(cases, one_of("label_smoothing", [0.2, 1.0])),
        "a soft cap": together(cases, one_of("softcap", [1.5, 30.0])),
        "a logit scale": together(cases, one_of("logit_scale", [0.5, 3.0])),
        "a z-loss": given(cases, **Z_LOSS),
        "the z-loss returned": given(cases, **Z_LOSS, return_z_loss=True),
        "token accuracy": given(without_ties(cases), return_token_accuracy=True),
        "predicted tokens": given(without_ties(cases), return_predicted_tokens=True),
        "class weights and smoothing": given(weighted(cases), **SMOOTHING),
        "a logit scale, smoothing and a soft cap": given(cases, logit_scale=0.5, **SMOOTHING, **SOFTCAP),
        "no gradient needed": given(altered(cases, FLOATS, grad=False), **SMOOTHING),
        "one row": sized(build, 1, 24, "none") | sized(build, 1, 24),
        "no rows": sized(build, 0, 24, "sum"),
        "hundreds of rows in bfloat16": in_half(sized(build, 600, 5)),
        "one class": sized(build, 3, 1),
        "a large vocabulary": with_targets(large, ignore_index=None),
        "a large vocabulary, smoothing and a soft cap": given(large, **SMOOTHING, **SOFTCAP),
        "a large vocabulary, weights and metrics": given(
            without_ties(weighted(large)), **SMOOTHING, **METRICS
        ),
    }
    for reduction in REDUCTIONS:
        combined = given(cases, reduction=reduction, **SMOOTHING, **SOFTCAP, **Z_LOSS)
        classes[f"smoothing, a soft cap and a z-loss, reduction {reduction}"] = combined
        classes[f"those with class weights, reduction {reduction}"] = given(
            weighted(combined), return_z_loss=True
        )
    classes["every output, no reduction"] = given(
        without_ties(cases), reduction="none", return_z_loss=True, **Z_LOSS, **METRICS
    )
    return classes


def invalid(build: Build) -> dict[str, Cases]:
    cases = few(build, ("mean", "sum"))

    def with_last_target(make: Callable[[int], int]) -> Cases:
        return derived(
            cases, "target", lambda args: Data([*args["target"].values[:-1], make(class_count(args))])
        )

    return {
        "a target past the last class": with_last_target(lambda classes: classes),
        "a negative target": with_last_target(lambda classes: -1),
        "too few targets": derived(
            cases, "target", lambda args: targets(row_count(args) - 1, class_count(args))
        ),
        "too few class weights": derived(
            cases, "class_weight", lambda args: class_weights(class_count(args) - 1)
        ),
        "an unknown reduction": sized(build, 3, 24, "average"),
    }


def logits_classes() -> dict[str, Cases]:
    cases = few(logits_args, REDUCTIONS)
    large = sized(logits_args, 1, LARGE_VOCABULARY)
    scaled = given(cases, logit_scale=0.5, return_z_loss=True, **SMOOTHING, **Z_LOSS)
    probabilities = derived(
        cases, "target", lambda args: Floats(args["logits"].shape, std=0.2, positive=True)
    )
    images = together(
        st.just({"logits": Floats((2, 5, 3, 4)), "target": Ints((2, 3, 4), [0, 1, 4, IGNORED])}),
        one_of("reduction", REDUCTIONS),
    )
    return {
        **shared_classes(logits_args, REDUCTIONS),
        "masked logits": given(with_targets(cases, least=2), masked=2),
        "a masked tile of logits": given(with_targets(large, least=65536), masked=65536),
        "in place": given(cases, in_place=True),
        "in place, no reduction": given(cases, in_place=True, reduction="none"),
        "a logit scale, smoothing and a z-loss": scaled,
        "a float32 loss of bfloat16 logits": given(in_half(cases), loss_dtype="float32"),
        "float32 class weights for bfloat16 logits": altered(
            in_half(weighted(cases)), ["class_weight"], dtype="float32"
        ),
        "probabilities as targets": given(
            weighted(altered(probabilities, ["target"], extremes=False)), **SMOOTHING
        ),
        "further dimensions": images,
        "no batch dimension": st.just({"logits": Floats((5,)), "target": Data(3), "reduction": "mean"}),
    }


def sequences(batch: int, length: int, classes: int, width: int) -> Args:
    flat = targets(batch * length, classes)
    rows = [flat.values[start : start + length] for start in range(0, batch * length, length)]
    return {
        **linear_args(batch * length, classes, width),
        "x": Floats((batch, length, width)),
        "target": Data(rows),
    }


def linear_classes() -> dict[str, Cases]:
    cases = few(linear_args, ("mean", "sum"))
    wide = st.sampled_from([linear_args(7, 24, 33), linear_args(3, 19, 130)])
    batches = st.sampled_from([sequences(2, 4, 24, 16), sequences(3, 5, 19, 16)])
    tiles = together(st.just(linear_args(131, 261, 40)), one_of("reduction", REDUCTIONS))
    return {
        **shared_classes(linear_args, ("mean", "sum")),
        "wide hidden states": given(wide, reduction="mean"),
        "a bias": biased(cases),
        "a bias, no reduction": given(biased(cases), reduction="none"),
        "a bias, smoothing and a soft cap": given(biased(cases), **SMOOTHING, **SOFTCAP),
        "a frozen weight": altered(biased(cases), ["weight"], grad=False),
        "frozen hidden states": altered(biased(cases), ["x"], grad=False),
        "token scaling": given(cases, use_token_scaling=True),
        "token scaling, a soft cap and a z-loss": given(
            biased(cases), use_token_scaling=True, return_z_loss=True, **SOFTCAP, **Z_LOSS
        ),
        "an L2 penalty": given(biased(cases), l2_penalty=0.3),
        "other chunks": together(biased(cases), one_of("chunking", [2, 1, 3])),
        "bfloat16 summed in float32": given(in_half(biased(cases)), float32_sums=True),
        "bfloat16 summed in bfloat16": given(in_half(biased(cases)), float32_sums=False),
        "a batch of sequences": together(batches, one_of("reduction", ("mean", "sum"))),
        # Some kernels have a backward pass only in half precision.
        "shifted targets in bfloat16": given(
            in_half(together(batches, one_of("reduction", REDUCTIONS))), shift=True
        ),
        "shifted targets and a soft cap in float16, no reduction": given(
            in_half(batches, "float16"), shift=True, reduction="none", **SOFTCAP
        ),
        "several tiles in float16": in_half(tiles, "float16"),
        "unfiltered gradients in float16": given(in_half(cases, "float16"), filter_gradients=False),
    }


def timed(args: Args) -> Args:
    return {**args, "target": Ints((row_count(args),), class_count(args)), "reduction": "mean"}


cross_entropy = Op(
    "cross_entropy",
    ordinary(logits_args, REDUCTIONS),
    oracles.cross_entropy,
    classes=logits_classes(),
    refuses=invalid(logits_args),
    overwrites=["logits"],
    workload=lambda rows, classes: timed(logits_args(rows, classes)),
    workloads=[
        Workload("small", {"rows": 16, "classes": 512}),
        Workload("large", {"rows": 8192, "classes": 128256}, dtype="bfloat16", large=True),
    ],
    deep=Deep({**timed(logits_args(3, 8191)), "reduction": "none"}, ["logits", "target"]),
)
linear_cross_entropy = Op(
    "linear_cross_entropy",
    ordinary(linear_args, ("mean", "sum")),
    oracles.linear_cross_entropy,
    classes=linear_classes(),
    refuses=invalid(linear_args),
    workload=lambda rows, classes, width: timed(
        {
            **linear_args(rows, classes),
            "x": Floats((rows, width)),
            "weight": Floats((classes, width), std=0.02),
        }
    ),
    workloads=[
        Workload("small", {"rows": 16, "classes": 128, "width": 64}),
        Workload("large", {"rows": 8192, "classes": 128256, "width": 2048}, dtype="bfloat16", large=True),
    ],
)
