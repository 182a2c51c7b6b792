"""Which release a history recommends."""

import pytest

from harness.model.report import Run
from harness.report.history import tracks
from harness.report.history.record import BugPlace, History, OpChange, Presence, ReleasePair


def advice(*releases):
    """Each release is a text in which `ax` means that op a is wrong in class x."""

    def bugs(release, op):
        return [BugPlace("forward", bug[1]) for bug in releases[release].split() if bug[0] == op]

    names = [str(number) for number in range(len(releases))]
    steps = [
        ReleasePair(names[n], names[n + 1], {op: OpChange(Presence.CHECKED, Presence.CHECKED, bugs(n, op), bugs(n + 1, op)) for op in "ab"})
        for n in range(len(releases) - 1)
    ]  # fmt: skip
    history = History(1, "toy", names, Run(ops=["a", "b"]), False, steps)
    return tracks.conclusion(history, tracks.tracks(history))


@pytest.mark.parametrize(
    ("releases", "best"),
    [
        (["ax", "ax ay"], 0),
        (["ax", "ax", "ax ay", "ax ay"], 1),
        (["ax bx", "ax ay"], 0),
        (["ax", "ax ay", "ax"], 2),
        (["ax bx", "ax", "ax bx"], 1),
        (["ax", "", "bx"], 1),
    ],
)
def test_a_release_that_is_worse_than_an_earlier_one_is_never_recommended(releases, best):
    assert f" is {best}" in advice(*releases).rpartition("The newest")[2]


def test_a_bug_that_only_a_later_pair_tried_is_not_blamed_on_a_release():
    old, late = BugPlace("forward", "x"), BugPlace("forward", "sizes at a threshold")
    steps = [
        ReleasePair("0", "1", {"a": OpChange(Presence.CHECKED, Presence.CHECKED, [old], [old])}),
        ReleasePair("1", "2", {"a": OpChange(Presence.CHECKED, Presence.CHECKED, [old, late], [old, late])}),
    ]
    history = History(1, "toy", ["0", "1", "2"], Run(ops=["a"]), False, steps)
    (track,) = tracks.tracks(history)
    assert "from 1 or earlier: forward, with sizes at a threshold" in track.bugs(2)
    assert not any(cell.came for cell in track.cells.values())
    assert "an earlier one is 2 " in tracks.conclusion(history, [track])


@pytest.mark.parametrize(("is_cleared", "words"), [(False, "not tried since 1"), (True, "gone in 2")])
def test_a_bug_is_gone_only_when_a_pair_saw_it_go(is_cleared, words):
    rare = BugPlace("forward", "bfloat16, input sliced")
    steps = [
        ReleasePair("0", "1", {"a": OpChange(Presence.CHECKED, Presence.CHECKED, [], [rare], cleared=[])}),
        ReleasePair(
            "1",
            "2",
            {"a": OpChange(Presence.CHECKED, Presence.CHECKED, cleared=[rare] if is_cleared else [])},
        ),
    ]
    history = History(1, "toy", ["0", "1", "2"], Run(ops=["a"]), False, steps)
    (track,) = tracks.tracks(history)
    assert track.bugs(2)[0].startswith(f"from 1, {words}: ")
    assert tracks.conclusion(history, [track]).endswith(" is 2." if is_cleared else " is 0.")
