"""A first suite, of the public functions that take only tensors and are seen to run on them."""

import itertools
import tempfile
import time
from dataclasses import dataclass
from inspect import Parameter
from pathlib import Path

from harness.cases.case import Case
from harness.cases.input_class import InputClass
from harness.cases.tensors import input_values
from harness.checks.api.diff import is_promised
from harness.checks.api.surface import read_surface
from harness.common.errors import BrokenRelease
from harness.model.states import Fault
from harness.project.request import resolve_device
from harness.search.seeds.drawn import DrawnSeeds
from harness.suite.loading import load_suites
from harness.targets.release import Release
from harness.trial.execute import WorkerGroup
from harness.worker.messages import RunRequest
from harness.worker.names import SymbolKind
from harness.worker.process import Pool
from harness.worker.wire import Packed

SUITE = Path("harness_suite.py")
_MOST_FUNCTIONS = 30
_PROBES = 4
_SECONDS = 60.0
_SHAPES = ("shapes(rank=2)", "shapes(rank=1)", "shapes(rank=2, square=True)")

_HEAD = '''"""What kernel-harness checks in {package}.

An op without an oracle is compared old against new. Give it one, a line or two of plain torch such as
`oracle=lambda x, y: x + y`, and it is checked for being right as well.
"""

from harness import Binding, Op, Workload, lookup
from harness.strategies import alike, same_shape, shapes

binding = Binding("{package}", module="{module}")
'''
_OP = """

{name}_op = Op(
    "{op}",
    alike({names}, {shapes}),
    workload=lambda shape: same_shape({names}, shape),
    workloads=[Workload("small", {{"shape": {small}}}), Workload("large", {{"shape": {large}}}, large=True)],
)


@binding.op("{op}")
def call_{name}({arguments}):
    function = lookup("{path}")
    return lambda: function({keywords})
"""


@dataclass(frozen=True)
class _Function:
    path: str
    tensors: list[str]
    keywords: str

    def op(self, name: str, shapes: str) -> str:
        sizes = ([4096], [2**26]) if shapes == "shapes(rank=1)" else ([32, 32], [4096, 4096])
        names = repr(self.tensors).replace("'", '"')
        fields = {
            "arguments": ", ".join(self.tensors),
            "keywords": self.keywords,
            "small": sizes[0],
            "large": sizes[1],
        }
        return _OP.format(
            name=name.replace(".", "_"), op=name, names=names, shapes=shapes, path=self.path, **fields
        )


def _functions(release: Release) -> dict[str, _Function | None]:
    """The public functions by path; None for one that needs more than tensors."""
    surface = read_surface(release)
    seen = set()
    found = dict[str, _Function | None]()
    for path, symbol in sorted(surface.symbols.items(), key=lambda item: len(item[0])):
        public = (
            symbol.kind is SymbolKind.FUNCTION and symbol.reach != "imported" and is_promised(symbol, surface)
        )
        if not public or "." in symbol.name or (symbol.file, symbol.name) in seen:
            continue
        seen.add((symbol.file, symbol.name))
        ordered = [each for each in symbol.parameters or () if each.kind <= Parameter.POSITIONAL_OR_KEYWORD]
        required = [each for each in ordered if each.default is None]
        names = [each.name for each in required]
        tensors = all(not each.annotation or "Tensor" in each.annotation for each in required)
        found[path] = _Function(path, names, ", ".join(names)) if names and tensors else None
    return found


def _probe(head: str, functions: list[_Function], release: Release) -> dict[str, str]:
    """For each function, the first shapes that it really runs on."""
    if not functions:
        return {}
    trials = {
        f"probe{number}_{index}": (function, shapes)
        for number, function in enumerate(functions)
        for index, shapes in enumerate(_SHAPES)
    }
    working: dict[str, str] = {}
    with tempfile.TemporaryDirectory() as scratch:
        suite = Path(scratch, SUITE)
        suite.write_text(
            head + "".join(function.op(name, shapes) for name, (function, shapes) in trials.items())
        )
        suites = load_suites([suite])
        with Pool(suites.paths, resolve_device("auto")) as pool:
            needs_a_kernel = pool.device == "cpu" and _has_kernels(release)
            workers = WorkerGroup([pool.worker(release)])
            deadline = time.monotonic() + _SECONDS
            for name, (function, shapes) in trials.items():
                if time.monotonic() > deadline:
                    break
                seeds = DrawnSeeds(suites, suites.ops[name], seed=0, cases=1)
                cases = (seeds.case(InputClass(), args) for args in seeds.candidates(InputClass(), _PROBES))
                if function.path not in working and all(
                    _runs(workers, case, needs_a_kernel) for case in itertools.islice(cases, _PROBES)
                ):
                    working[function.path] = shapes
    return working


def _runs(workers: WorkerGroup, case: Case, needs_a_kernel: bool) -> bool:
    (outcome,) = workers.run([0], RunRequest(Packed(case), input_values(case), None))
    faults = outcome.forward.faults.keys() - {Fault.OVERWRITES}
    # Beside kernels, a function that launches none is a reference or a helper. Only the emulator can tell.
    is_idle = needs_a_kernel and not outcome.emulated
    return bool(outcome.forward.tensors) and not (faults or is_idle or outcome.backward.failure)


def _has_kernels(release: Release) -> bool:
    sources = (path for name, path in release.files().items() if name.endswith(".py"))
    return release.builds_cuda() or any(b"triton.jit" in path.read_bytes() for path in sources)


def first_suite(package: str, release: Release) -> tuple[str, str]:
    """Its text, which is empty if no function runs, and what it holds in words."""
    text = _HEAD.format(package=package, module=release.module)
    functions = _functions(release)
    candidates = [function for function in functions.values() if function][:_MOST_FUNCTIONS]
    try:
        working = _probe(text, candidates, release)
    except BrokenRelease:
        return "", "the package does not import"
    # A built-in op of the same name has other arguments, and other packages bound to it.
    taken = set(load_suites().ops)
    for function in (each for each in candidates if each.path in working):
        short = function.path.rpartition(".")[2].lower()
        name = function.path.lower() if short in taken else short
        taken.add(name)
        text += function.op(name, working[function.path])
    summary = f"{len(working)} of {len(functions)} public functions run as ops on guessed arguments"
    return text if working else "", summary
