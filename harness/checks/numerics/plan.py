"""Which input classes an op is checked on. Each varies one thing, so that a finding names its trigger."""

from collections.abc import Sequence

from hypothesis import strategies as st

from harness.cases import modes
from harness.cases.case import Case, InputClass
from harness.cases.layouts import GRADIENT_LAYOUTS, INPUT_LAYOUTS
from harness.cases.tensors import seed_for
from harness.cases.values import NON_FINITE, VALUE_CLASSES
from harness.suite.op import Args, Op


def factors(op: Op) -> dict[str, list[str]]:
    return {
        "kind": list(op.classes),
        "gradient": list(GRADIENT_LAYOUTS),
        "inputs": list(INPUT_LAYOUTS),
        "dtype": list(op.dtypes[1:]),
        "values": [name for name in VALUE_CLASSES if op.nonfinite or name != NON_FINITE],
    }


def classes(op: Op, form: str, opted: Sequence[str] = ()) -> list[InputClass]:
    varied = [{factor: choice} for factor, choices in factors(op).items() for choice in choices]
    varied += [{"kind": name} for name in op.refuses]
    varied += [{"mode": mode} for mode in (modes.INTERLEAVED, *opted)]
    return [InputClass(**factor, form=form) for factor in [{}, *varied]]


def mixtures(op: Op, form: str) -> st.SearchStrategy[Args]:
    """Cases that vary several things at once, for faults that need two triggers."""
    chosen = {name: st.sampled_from(["", *choices]) for name, choices in factors(op).items()}

    def with_arguments(input_class: InputClass) -> st.SearchStrategy[Args]:
        return strategy(op, input_class).map(lambda args: {"class": input_class, "args": args})

    return st.builds(InputClass, form=st.just(form), **chosen).flatmap(with_arguments)


def strategy(op: Op, input_class: InputClass) -> st.SearchStrategy[Args]:
    return {"": op.cases, **op.classes, **op.refuses}[input_class.kind]


def make_case(op: Op, input_class: InputClass, args: Args, seed: int, config: int = 0) -> Case:
    config = modes.TUNE if input_class.mode == modes.AUTOTUNING else config if input_class.mode else 0
    return Case(
        op.name, args, input_class, input_class.dtype or op.dtypes[0], seed_for(seed, op.name), config
    )
