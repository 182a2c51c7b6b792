"""What happened when a release was given a case."""

from msgspec import Struct, field

from harness.cases.option_values import Setting
from harness.cases.tensors import Tensors
from harness.changes.marks import Mark
from harness.model.states import Fault, State
from harness.suite.op import Args
from harness.worker.wire import Packed


class Gap(Exception):
    """This machine cannot run the call, whatever the release does."""


class Failure(Struct, frozen=True):
    """Why a call did not return."""

    state: State
    message: str
    exception: str = ""
    out_of_memory: bool = False


class LoggedComparison(Struct, frozen=True):
    """Two operands that the release held against each other. None stands for one that was not a scalar."""

    function: str
    """As `file::name`."""
    line: int
    text: str
    left: int | float | str | None
    right: int | float | str | None
    is_equality: bool
    is_of_values: bool
    """Whether an operand may come from the elements of a tensor."""


class PassResult(Struct):
    """The forward or the backward pass of an outcome."""

    state: State = State.SKIPPED
    failure: Failure | None = None
    tensors: Tensors = {}
    faults: dict[Fault, str] = {}
    """Each with where it was first seen."""
    aliases: list[str] = []
    """The inputs whose memory an output shares."""
    strided: list[str] = []
    """The outputs that are not contiguous."""
    overwritten: list[str] = []
    """The inputs that it wrote to, as an op's `overwrites` names them."""
    marks: list[Mark] = []
    """What was seen of the worker's watchlist."""
    comparisons: list[LoggedComparison] = []
    """Only if the request asked for them."""

    @staticmethod
    def failed(failure: Failure) -> "PassResult":
        return PassResult(failure.state, failure)


class Outcome(Struct):
    forward: PassResult = field(default_factory=PassResult)
    backward: PassResult = field(default_factory=PassResult)
    upstream: list[str] = []
    """The outputs that were given a gradient."""
    ran: list[str] = []
    """The release's functions and kernels that ran, as `file::name`."""
    options: list[Setting] = []
    """Those of the calls that the binding made into the release."""
    configs: int = 1
    """The most autotune configurations that any launch had to choose from."""
    emulated: bool = False
    """Whether a Triton kernel ran without a GPU."""
    kept_eager: bool = False
    """Whether code that the release gave to `torch.compile` ran without it."""
    drew_random: bool = False
    """Whether the call took numbers from torch's or Python's global generator."""
    tiles: list[int] = []
    """The whole numbers that its kernels were specialised on."""
    gradient_stops: int = 0
    """How often its own code called `detach` or entered `no_grad` while gradients were being recorded."""
    gradient_terms: Tensors = {}
    """For a gradient that autograd added up in 16 bits: the sum of its terms' sizes."""
    used_tf32: bool = False
    rounds_to: list[str] = []
    """The 16-bit dtypes that it converted other floats to, in a kernel or with torch."""
    was_too_costly: bool = False
    """Whether it was stopped at the request's limit of work or of time."""
    packed_defaults: Packed | None = None

    @property
    def defaults(self) -> Args:
        """What the package chose for the options that the case left out."""
        return self.packed_defaults.value() if self.packed_defaults else {}

    @property
    def died(self) -> bool:
        return any(each.state in (State.CRASHED, State.HUNG) for each in (self.forward, self.backward))

    @property
    def hung(self) -> bool:
        return State.HUNG in (self.forward.state, self.backward.state)

    def of(self, aspect: str) -> PassResult:
        return self.forward if aspect == "forward" else self.backward
