"""Prints the detection score."""

import tomllib
from collections.abc import Sequence
from pathlib import Path

from benchmarks.mutants import edits
from benchmarks.mutants.trying import Result

LEAST_SHARE = 0.97
_NO_EFFECT = Path(__file__).with_name("no_effect.toml")


def score(found: Sequence[Result]) -> bool:
    """Whether it meets the goal."""
    labels = tomllib.loads(_NO_EFFECT.read_text())
    other_order = labels.pop("another_order_of_additions")
    planted = [each for each in found if each.is_fault]

    def has_no_effect(result: Result) -> bool:
        # A label names no line, so it may be meant for a like edit in the same function.
        if result.label_key in other_order:
            return not result.regressed
        return result.label_key in labels and not result.differs

    faults = [each for each in planted if not has_no_effect(each)]
    print(f"{'':26}planted  with an effect  reported  right cause")
    for group in (*edits.FAULTS, *dict.fromkeys(each.release for each in found), "all"):
        print(f"{group:26}{len(_among(planted, group)):7}{_counts(_among(faults, group))}")

    caught = [each for each in faults if each.regressed]
    harmless = [each for each in found if not each.is_fault]
    alarms = [each for each in harmless if each.regressed]
    with_oracle = [each for each in faults if each.peer_fails is not None]
    print(
        f"\n{len(caught)} of {len(faults)} faults that change behaviour were reported. Of {len(harmless)} "
        f"harmless edits, {sum(each.differs for each in harmless)} of which change bits, {len(alarms)} were "
        f"reported. assert_close caught {sum(bool(each.peer_fails) for each in with_oracle)} of the "
        f"{len(with_oracle)} faults in ops with an oracle, and failed "
        f"{sum(bool(each.peer_fails) for each in harmless)} harmless edits."
    )
    missed = [each for each in faults if not each.regressed]
    for title, results in (
        ("Missed, and named as never run", [each for each in missed if each.is_unchecked]),
        ("Missed", [each for each in missed if not each.is_unchecked]),
        ("Other cause", [each for each in caught if not each.right_cause]),
        ("False alarm", alarms),
    ):
        for result in results:
            print(f"{title}: {result.release}, {result.edit}\n    {result.said or 'same'}")
    return bool(faults) and not alarms and len(caught) >= LEAST_SHARE * len(faults)


def _among(results: Sequence[Result], group: str) -> list[Result]:
    return [each for each in results if group in (each.kind, each.release, "all")]


def _counts(faults: Sequence[Result]) -> str:
    reported = sum(each.regressed for each in faults)
    return f"{len(faults):16}{reported:10}{sum(each.right_cause for each in faults):13}"
