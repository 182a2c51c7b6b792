"""Everything that the main process and a worker say to each other.

A worker gets one `Setup` and answers `Ready`. It then answers each request with the reply that the request
names, or with `Failed`. `Mistake` can come at any time.
"""

import math
from enum import StrEnum
from typing import NamedTuple

from msgspec import Struct

from harness.cases.tensors import Tensors
from harness.changes.marks import Mark, Watchlist
from harness.recording.model import Use
from harness.worker.extensions.settings import Settings
from harness.worker.names import ObservedName
from harness.worker.outcome import Failure, Outcome
from harness.worker.script_messages import Instructions
from harness.worker.wire import Packed


class Message(Struct, tag=True):
    pass


class WorkerOptions(Struct, frozen=True):
    """How a worker differs from the usual one."""

    gpu: str = ""
    """The UUID of the GPU to use, if not the first."""
    architecture: str = ""
    """The card that the CPU device answers as, if not the run's."""
    core: int | None = None
    """The core to stay on while it is measured."""
    heap_seed: int = 0
    compile_cache: str = ""
    runs_programs: bool = False
    """Whether it runs scripts and tests, which may start processes, and give kernels the host's tensors."""
    leaves_the_import: bool = False
    """Whether a script imports the release itself, after whatever it sets up first."""
    imports_only_the_package: bool = False
    """Whether to leave out the submodules that a suite names, which are otherwise imported at the start."""


class Setup(Message):
    package: str
    device: str
    architecture: str
    """The card that the CPU device answers as."""
    wants_cuda: bool
    root: str
    module: str
    on_path: bool
    focus: tuple[str, ...]
    options: WorkerOptions
    watchlist: Watchlist = Watchlist()
    recording: str = ""
    """The file that recorded ops come from."""
    dependencies: tuple[str, ...] = ()
    extensions: Settings | None = None


class Ready(Message):
    libraries: dict[str, str]
    shims: list[str]
    settings: list[str]
    """The global settings of torch's that the import changed."""
    slow_imports: tuple[str, ...]


class Failed(Message):
    """The release did not import, or a request raised. The worker cannot be used again."""

    failure: Failure


class Mistake(Message):
    """In a suite, and so no outcome."""

    message: str


class Obstacle(Message):
    """On this machine, and so no fault of the release's."""

    message: str


class Done(Message):
    pass


class Poison(NamedTuple):
    """Which of the two poisons fills fresh memory, and which the guard bands."""

    fresh: int = 0
    outside: int = 0
    lanes: float | None = None
    """If set, what the CPU device loads for a stray lane, and for a masked one without `other`."""


class RunRequest(Message):
    """Answered by `Ran`, after a `ForwardRan` if there is a backward pass."""

    case: Packed
    inputs: Tensors
    upstream: Tensors | None
    """None where the outputs' shapes are not known yet: the worker then draws the gradients."""
    poison: Poison = Poison()
    draw: int = 0
    """Added to the seed of torch's generator."""
    most_work: float = math.inf
    """Past it the CPU device gives up. See `Monitor.work_left`."""
    most_seconds: float = math.inf
    """Of processor time, compiling included. Past it the worker ends by SIGPROF."""
    logs_comparisons: bool = False


class ForwardRan(Message):
    """So that a crash in the backward pass does not take the forward one along."""

    outcome: Outcome


class Ran(Message):
    outcome: Outcome
    needs_restart: bool


class Compile(Message):
    """Answered by `Compiled`."""

    case: Packed
    only: list[str] | None = None
    """The kernels to compile, if not all. The others still get their digest."""


class KernelBuild(Struct):
    resources: dict[str, int] = {}
    problem: str = ""
    """Why it does not compile, or does not fit the card."""
    digest: str = ""


class Compiled(Message):
    kernels: dict[str, KernelBuild]
    stopped: str = ""
    """Why the call may not have reached all of its kernels."""


class DescribeCall(Message):
    """Answered by `DirectCall`."""

    case: Packed


class DirectCall(Message):
    """The one call into the package that a binding makes for a case, if it is that simple."""

    module: str = ""
    source: str = ""
    """An expression. The case's tensors are in the dictionary `inputs`."""
    outputs: dict[str, str] = {}
    """For each of the op's outputs, an expression in the call's `result`."""
    upstream: dict[str, list[int]] = {}
    """The shapes of the outputs that take a gradient."""
    complex_outputs: list[str] = []


class RunReproducer(Message):
    """Answered by `Ran`, with the whole script as the forward pass."""

    source: str


class DescribeModule(Message):
    """Answered by `ObservedModule`."""

    module: str
    only: list[str] = []
    """Names to look up, in place of those that the module shows."""


class ObservedModule(Message):
    names: dict[str, ObservedName]
    listed: list[str] | None = None
    """Its `__all__`."""
    failure: str = ""


class RecordTo(Struct):
    """Where a program's calls go."""

    journal: str
    first_number: int


class RunScript(Message):
    """Answered by `Done`, unless the run is stopped, which ends the process."""

    command: list[str]
    source: str | None
    """What to run in place of the file's content, for a notebook."""
    scratch: str
    """An empty folder for whatever the script writes."""
    instructions: Instructions
    record: RecordTo | None = None


class ProgramEnded(Message):
    failure: str = ""


class CheckUses(Message):
    """Answered by `UseProblems`."""

    module: str
    uses: list[Use]


class UseProblems(Message):
    problems: list[str]
    """One for each use, and empty where there is none."""


class CheckAttributes(Message):
    """Answered by `MissingAttributes`."""

    module: str
    uses: list[Use]


class MissingAttributes(Message):
    paths: list[str]
    """For the first uses. The rest need a fresh process."""


class RunTests(Message):
    """Answered by `TestsCollected`, a `TestEvent` as each test starts and ends, and `ProgramEnded`."""

    arguments: list[str]
    folder: str
    """Where pytest is started."""
    saves_time: bool
    """Whether to stop, or leave out, tests that cost too much on the CPU device."""
    skip: list[str] = []
    only: list[str] | None = None
    """These are run whatever the others have cost."""
    record: RecordTo | None = None
    tolerates_lost_names: bool = False
    """Whether the tests were written for another release, and may use names that this one lacks."""
    imports_again: bool = False
    """Whether to forget the release's modules first, so that they are imported after the project's set-up."""
    unreached: dict[str, list[str]] = {}
    """Top-level functions and classes that are not to be collected, by their file's path from `folder`."""
    first_files: list[str] = []
    required: list[str] = []
    """These too are run whatever the others have cost."""
    traces: bool = False


class TestsCollected(Message):
    digests: dict[str, str]
    """Each test that the project's options select, with a digest of its function's source."""
    dropped_options: list[str]
    """Those of the project's `addopts` that no installed plugin knows."""
    sets_environment: bool = False
    """Whether collecting changed an environment variable, after the release had been imported."""
    root: str = "."
    """The folder that node ids start at, from the one where pytest was started."""
    unreached: dict[str, dict[str, int]] = {}
    """Those of the request's that hold tests, each with its number of test functions."""
    import_marks: list[Mark] = []


class TestState(StrEnum):
    STARTED = "started"
    PASSED = "passed"
    FAILED = "failed"
    SKIPPED = "skipped"
    CANNOT_RUN = "could not run here"
    NOT_COLLECTED = "could not be collected"
    LEFT_OUT = "was left out for its cost"
    MISSING = "did not run"


class TestEvent(Message):
    test: str
    """A node id. That of a file or a folder stands for the tests in it."""
    state: TestState
    message: str = ""
    marks: list[Mark] = []
    subtests: dict[str, bool] = {}
    """Whether each passed."""
    lacks_module: bool = False
    """Whether it could not run for want of another library, as it could not under plain pytest."""
    ran: list[str] | None = None
    """If it was traced: the release's functions that it ran, as `file::name`."""


class Load(Message):
    """Hold this workload ready. Answered by `Done`, as is every request that names no other reply."""

    case: Packed
    aspect: str


class Unload(Message):
    pass


class Count(Message):
    """Answered by `WorkloadFacts`."""


class WorkloadFacts(Message):
    """Everything about a workload's call that is not a sampled time."""

    counts: dict[str, float]
    emulated: bool
    tunes: bool
    uses_device: bool
    ran: list[str]
    first_call: float
    least_work: tuple[float, float]
    split_costs: dict[str, float] = {}
    """The part of each count that serves to combine the pieces of split reductions."""
    marks: list[Mark] = []


class TimeWall(Message):
    """Answered by `Seconds`."""

    loops: int
    on_device: bool
    warm_up: bool = False


class Seconds(Message):
    seconds: float


class StartCuda(Message):
    """Start CUDA, or its profiler. Each takes a second or more, which workers can spend at once."""

    profiler: bool


class StartClock(Message):
    pass


class Tick(Message):
    """One call under the device's clock."""


class StopClock(Message):
    """Answered by `DeviceTimes`."""


class DeviceTimes(Message):
    calls: list[list[float]]
    """For each call, the seconds of each thing that it launched."""


class DescribeLaunches(Message):
    """Answered by `Launches`."""


class Launches(Message):
    digest: str
    """Empty if some could not be seen."""


class MeasureCeilings(Message):
    """Answered by `Ceilings`."""


class Ceilings(Message):
    rates: dict[str, float]


Request = (
    RunRequest | Compile | DescribeCall | RunTests | RunScript | CheckUses
    | Load | Unload | Count | TimeWall | StartCuda | StartClock | Tick | StopClock | MeasureCeilings
    | DescribeLaunches | DescribeModule | CheckAttributes | RunReproducer
)  # fmt: skip
Reply = (
    Ready | Failed | Mistake | Obstacle | Done | ForwardRan | Ran | Compiled | DirectCall
    | TestsCollected | TestEvent | ProgramEnded | UseProblems | WorkloadFacts | Seconds | DeviceTimes
    | Ceilings | Launches | ObservedModule | MissingAttributes
)  # fmt: skip
