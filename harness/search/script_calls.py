"""Whether a script's own calls of an op gave other results when they were made again, and why."""

from dataclasses import dataclass

from harness.cases.input_class import AS_RECORDED, InputClass
from harness.model.states import Kind, Status
from harness.recording.model import invocation_of
from harness.recording.ops import RecordedOp
from harness.suite.op import Op
from harness.trial.record import Trial

FIXED = "the call was fixed"
_AS_THE_SCRIPT_MADE_IT = (InputClass(), InputClass(gradient=AS_RECORDED))


@dataclass
class ScriptCalls:
    op: RecordedOp
    changed: bool = False
    """Whether any gave other results, by more than rounding."""
    excuse: str = ""
    """Why other results in the script's run would be no regression, if that is known."""

    @staticmethod
    def of(op: Op) -> "ScriptCalls | None":
        return ScriptCalls(op) if isinstance(op, RecordedOp) and op.in_scripts else None

    def note(self, trial: Trial) -> None:
        number = invocation_of(trial.case.args).number
        if trial.case.input_class not in _AS_THE_SCRIPT_MADE_IT or number not in self.op.in_scripts:
            return
        if trial.is_random:
            self.excuse = self.excuse or "the call draws random numbers, from the same distribution"
        for topic, result in trial.results.items():
            is_alike = result.alike or (result.only_bits and not topic.detail)
            if result.status is Status.FIXED:
                self.excuse = FIXED
            elif result.status is Status.PRE_EXISTING and not is_alike:
                self.excuse = self.excuse or "the call was already wrong in the old release"
            self.changed |= (
                topic.kind is Kind.NUMERICS and result.status is not Status.NOT_CHECKED and not is_alike
            )
