"""`adam_selection`: which Adam a set of options gets, on each kind of machine."""

from itertools import combinations
from typing import Any

from hypothesis import strategies as st

from harness import Op

MACHINES = {
    "no GPU": (False, False),
    "the fused kernel but no GPU": (False, True),
    "a GPU but no fused kernel": (True, False),
    "a GPU and the fused kernel": (True, True),
}
"""Whether there is CUDA, and whether the fused kernel is installed."""
SWITCHES = ("use_old_adam", "tpu", "fp16_adam_stats")


def chosen(
    can_fuse: bool,
    use_old_adam: bool = False,
    tpu: bool = False,
    fp16_adam_stats: bool = False,
    fallback: str = "adam",
    use_habana: bool = False,
    use_fused_adam: bool = False,
    habana_installed: bool = False,
) -> str:
    """From the weakest claim to the strongest, so that a later line overrules an earlier one."""
    name = "RAdam" if fallback == "radam" else "plain Adam"
    name = "fused Adam" if can_fuse and not use_old_adam else name
    name = "Habana's FusedAdamW" if use_habana and use_fused_adam else name
    name = "plain Adam" if tpu else name
    if name == "Habana's FusedAdamW" and not habana_installed:
        return "raises ImportError"
    if fp16_adam_stats:
        return "fused Adam with fp16 statistics" if name == "fused Adam" else "raises NotImplementedError"
    return name


def selection_oracle(**options: Any) -> dict[str, str]:
    return {machine: chosen(cuda and fused, **options) for machine, (cuda, fused) in MACHINES.items()}


def any_switches(**fixed: Any) -> st.SearchStrategy[dict[str, Any]]:
    drawn = st.sets(st.sampled_from(SWITCHES))
    return drawn.map(lambda names: {**dict.fromkeys(sorted(names), True), **fixed})


adam_selection = Op(
    "adam_selection",
    st.just({}),
    selection_oracle,
    classes={
        **{
            " and ".join(names): st.just(dict.fromkeys(names, True))
            for count in (1, 2, 3)
            for names in combinations(SWITCHES, count)
        },
        "RAdam as the fallback": any_switches(fallback="radam"),
        "use_habana alone": any_switches(use_habana=True, habana_installed=True),
        "Habana's Adam": any_switches(use_habana=True, use_fused_adam=True, habana_installed=True),
        "Habana's Adam, not installed": any_switches(use_habana=True, use_fused_adam=True),
    },
    dtypes=["float32"],
)
