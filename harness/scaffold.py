"""`harness init`: a first suite, the configuration and a workflow for the project in this folder."""

import ast
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from harness.checks.api.diff import is_promised
from harness.checks.api.surface import read_surface
from harness.comparison.plan import make_plan
from harness.comparison.run import compare
from harness.config import read_table
from harness.errors import BrokenRelease, UsageError
from harness.files import write_text
from harness.report.model import Status
from harness.request import Request, Side
from harness.suite.loading import load_suites
from harness.targets.index import Index
from harness.targets.install import Installer, package_named_by
from harness.targets.release import Release
from harness.targets.spec import parse_target

SUITE = Path("harness_suite.py")
WORKFLOW = Path(".github/workflows/kernel-harness.yml")
_MOST_FUNCTIONS = 30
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
_WORKFLOW = """name: kernel-harness
on: pull_request
permissions:
  contents: read
jobs:
  gate:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
          persist-credentials: false
      # Set this to the repository and release that you installed kernel-harness from.
      - uses: {action}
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
    surface, seen, found = read_surface(release), set(), dict[str, _Function | None]()
    for path, symbol in sorted(surface.symbols.items(), key=lambda item: len(item[0])):
        public = symbol.kind == "function" and symbol.reach != "imported" and is_promised(symbol, surface)
        if not public or "." in symbol.name or (symbol.file, symbol.name) in seen or not symbol.arguments:
            continue
        seen.add((symbol.file, symbol.name))
        ordered = [*symbol.arguments.posonlyargs, *symbol.arguments.args]
        required = ordered[: len(ordered) - len(symbol.arguments.defaults)]
        names = [each.arg for each in required]
        tensors = all(
            each.annotation is None or "Tensor" in ast.unparse(each.annotation) for each in required
        )
        found[path] = _Function(path, names, ", ".join(names)) if names and tensors else None
    return found


def _probe(
    head: str, functions: list[_Function], package: str, index: Index, progress: Callable[[str], None]
) -> dict[str, str]:
    """For each function, the first shapes that it really runs on."""
    trials = {
        f"probe{n}_{k}": (function, shapes)
        for n, function in enumerate(functions)
        for k, shapes in enumerate(_SHAPES)
    }
    if not trials:
        return {}
    with tempfile.TemporaryDirectory() as scratch:
        suite = Path(scratch, SUITE)
        suite.write_text(
            head + "".join(function.op(name, shapes) for name, (function, shapes) in trials.items())
        )
        sides = [Side("."), Side(".")]
        request = Request(
            sides,
            package=package,
            suites=[suite],
            ops=["probe*"],
            checks=["numerics"],
            cases=1,
            index=index,
            out=Path(scratch),
            explain=False,
            machine_code=False,
            reproducers=False,
        )
        report = compare(make_plan(request), progress).report
    if report.new.broken:
        raise BrokenRelease(report.new.broken)
    ordinary = [f for f in report.findings if (f.aspect, f.input_class) == ("forward", "ordinary")]
    working = {f.op for f in ordinary if f.cases} - {f.op for f in ordinary if f.status is not Status.SAME}
    return {function.path: shapes for name, (function, shapes) in reversed(trials.items()) if name in working}


def initialise(package: str | None, index: Index, action: str, progress: Callable[[str], None]) -> list[str]:
    """Returns what was done, in words. No file that is already there is overwritten."""
    spec, config = parse_target("."), Path("pyproject.toml")
    if not (package := package or package_named_by(spec)):
        raise UsageError(
            "Cannot tell which package is here. Run this in its project folder, or pass --package NAME."
        )
    if SUITE.exists() or (config.exists() and read_table(config)):
        raise UsageError(
            f"This project already has {SUITE} or [tool.harness]. Edit them, or remove them to start again."
        )
    release = Installer(load_suites().package(package), index).install(spec)
    text = _HEAD.format(package=package, module=release.module)
    functions = _functions(release)
    candidates = [function for function in functions.values() if function][:_MOST_FUNCTIONS]
    working = _probe(text, candidates, package, index, progress)
    # A built-in op of the same name has other arguments, and other packages bound to it.
    taken = set(load_suites().ops)
    for function in (each for each in candidates if each.path in working):
        short = function.path.rpartition(".")[2].lower()
        taken.add(name := function.path.lower() if short in taken else short)
        text += function.op(name, working[function.path])
    if rest := [path for path in functions if path not in working]:
        text += "\n\n# These need arguments that could not be guessed:\n" + "".join(
            f"#   {path}\n" for path in rest
        )
    write_text(SUITE, text)
    with config.open("a", encoding="utf-8") as file:
        file.write(f'\n[tool.harness]\npackage = "{package}"\nsuites = ["{SUITE}"]\n')
    done = [
        f"{SUITE}: {len(working)} of {len(functions)} public functions run as ops",
        f"{config}: added [tool.harness]",
    ]
    if WORKFLOW.exists():
        return [*done, f"{WORKFLOW}: kept as it was"]
    write_text(WORKFLOW, _WORKFLOW.format(action=action))
    return [*done, f"{WORKFLOW}: gates pull requests with {action}; check that line"]
