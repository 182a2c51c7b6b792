"""The fixed vocabulary of a result: what a release did, what that means, and the verdict on a whole run."""

from enum import StrEnum


class Kind(StrEnum):
    NUMERICS = "numerics"
    MEMORY = "memory"
    PERFORMANCE = "performance"
    API = "api"


class Status(StrEnum):
    REGRESSED = "regressed"
    FIXED = "fixed"
    PRE_EXISTING = "pre-existing"
    CHANGED = "changed"
    SAME = "same"
    IMPROVED = "improved"
    INCONCLUSIVE = "inconclusive"
    NOT_CHECKED = "not-checked"


class Verdict(StrEnum):
    REGRESSED = "regressed"
    CLEAN = "clean"
    INCOMPLETE = "incomplete"


class State(StrEnum):
    """What one release did with one pass of one case."""

    RIGHT = "right"
    WRONG = "wrong"
    RETURNED = "returned"  # Not judged yet, so never in a report.
    REFUSED = "refused"  # The release itself raised an error about its input.
    RAISED = "raised"  # Any other exception.
    CRASHED = "crashed"
    HUNG = "hung"
    UNSUPPORTED = "unsupported"  # The binding says that the release lacks this.
    GAP = "gap"  # This machine cannot run it.
    SKIPPED = "skipped"  # A backward pass whose forward pass did not return, or that has nothing to do.


class Fault(StrEnum):
    """What a call can do wrong besides returning wrong values. The words are part of finding ids."""

    READS_OUTSIDE = "reads out of bounds"
    WRITES_OUTSIDE = "writes out of bounds"
    READS_UNINITIALISED = "reads uninitialised memory"
    OVERWRITES = "overwrites its input"
    CHANGES_SETTINGS = "changes torch's global settings"
    RACE = "has a race"
    DIVERGENT_BARRIER = "has a barrier that not every thread reaches"
    FALSE_HINT = "gives the compiler a false hint"
    FLAKY = "varies from run to run"
    GRAPH_BREAK = "breaks the graph"
    WRONG_FAKE = "has a wrong fake implementation"

    @property
    def kind(self) -> Kind:
        if self in (Fault.CHANGES_SETTINGS, Fault.FLAKY, Fault.GRAPH_BREAK, Fault.WRONG_FAKE):
            return Kind.NUMERICS
        return Kind.MEMORY
