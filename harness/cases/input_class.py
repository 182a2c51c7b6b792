"""The way in which a case departs from the ordinary one. Findings are filed, and named, by it."""

import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from harness.cases import values
from harness.cases.option_values import Setting

ORDINARY = "ordinary"
OTHER_SIZES = "other sizes"
UNEQUAL_WIDTHS = "unequal widths"
THRESHOLD = "sizes at a threshold"
ONE_LONG_SIZE = "one long size"
"""Each in place of one of an op's own classes."""
AS_RECORDED = "as recorded"
"""In place of a layout of the upstream gradients: the ones that the recorded program sent."""
_FILLED = "filled with "
_ON_CARD = "on "
_FIELDS_OF_FACTOR = {
    "values": ("values", "number"),
    "gradient": ("gradient", "gradient_fill"),
    "mode": ("mode", "card"),
}


@dataclass(frozen=True)
class InputClass:
    """An empty field is the ordinary choice."""

    kind: str = ""
    """One of the op's own `classes` or `refuses`, or a way to derive other arguments from those."""
    dtype: str = ""
    values: str = ""
    inputs: str = ""
    """The memory layout of the inputs."""
    gradient: str = ""
    """The memory layout of the upstream gradients."""
    mode: str = ""
    """The execution mode."""
    form: str = ""
    """One of the binding's other code paths."""
    option: Setting | None = None
    """What the binding's call into the package gets in place of its own, such as `split(dim=1)`."""
    number: float | None = None
    """For the value classes that are built around a number."""
    gradient_fill: float | None = None
    """The value of every element of the upstream gradients."""
    card: str = ""
    """What the CPU device answers as, in place of the run's card."""

    @functools.cached_property
    def factors(self) -> dict[str, str]:
        """Each way in which it departs, in words. Finding ids and saved cases are made of these."""
        words = {
            "kind": self.kind,
            "dtype": self.dtype,
            # An id keeps no sign, so a negative number is spelled out.
            "values": self.values
            if self.number is None
            else f"{self.values} {self.number}".replace(" -", " minus "),
            "inputs": self.inputs,
            "gradient": self.gradient if self.gradient_fill is None else f"{_FILLED}{self.gradient_fill}",
            "mode": _ON_CARD + self.card if self.card else self.mode,
            "form": self.form,
            "option": str(self.option or ""),
        }
        return {factor: text for factor, text in words.items() if text}

    @staticmethod
    def from_factors(factors: Mapping[str, str]) -> "InputClass":
        fields: dict[str, Any] = dict(factors)
        if factors.get("gradient", "").startswith(_FILLED):
            fields["gradient_fill"] = float(fields.pop("gradient").removeprefix(_FILLED))
        if factors.get("mode", "").startswith(_ON_CARD):
            fields["card"] = fields.pop("mode").removeprefix(_ON_CARD)
        for name in values.AROUND_A_NUMBER:
            if factors.get("values", "").startswith(f"{name} "):
                number = factors["values"].removeprefix(f"{name} ").replace("minus ", "-")
                fields |= {"values": name, "number": float(number)}
        if "option" in factors:
            fields["option"] = Setting.parse(factors["option"])
        return InputClass(**fields)

    @property
    def name(self) -> str:
        prefixes = {"inputs": "input ", "gradient": "gradient ", "option": "option "}
        return ", ".join(prefixes.get(name, "") + value for name, value in self.factors.items()) or ORDINARY

    @property
    def is_ordinary(self) -> bool:
        """On whichever code path."""
        return self.factors.keys() <= {"form"}

    @property
    def is_unvaried(self) -> bool:
        """Whether its arguments are used as they are, with no other dtype, values, layout or mode."""
        return self.factors.keys() <= {"kind", "form"}

    @property
    def is_beyond_oracles(self) -> bool:
        """Whether only the old release can say what is right."""
        return bool(self.option) or self.has_masked_rows

    @property
    def has_masked_rows(self) -> bool:
        return self.values == values.MASKED_ROW

    @property
    def exact_value(self) -> float | None:
        return self.number if self.values == values.EXACTLY else None

    @property
    def has_ties(self) -> bool:
        return self.values in values.TIED

    @property
    def gradient_layout(self) -> str:
        """Empty where `gradient` chooses the values instead."""
        return "" if self.gradient == AS_RECORDED else self.gradient

    @property
    def chooses_gradient_values(self) -> bool:
        return (
            self.gradient == AS_RECORDED
            or self.gradient_fill is not None
            or self.values == values.TINY_GRADIENTS
        )

    @property
    def is_strided(self) -> bool:
        return bool(self.inputs or self.gradient_layout)

    def includes(self, simpler: "InputClass") -> bool:
        return simpler.factors.items() <= self.factors.items()

    def without(self, factor: str) -> "InputClass":
        names = _FIELDS_OF_FACTOR.get(factor, (factor,))
        return dataclasses.replace(self, **{name: getattr(InputClass, name) for name in names})

    def combined_with(self, other: "InputClass") -> "InputClass":
        """Where both depart in the same way, the other one's choice holds."""
        return InputClass.from_factors(self.factors | other.factors)
