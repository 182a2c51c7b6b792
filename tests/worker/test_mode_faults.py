"""Faults in compiling, capturing and stream order, each with a correct twin.

The verdicts are the same on the emulator and on a GPU: run this file on both.
"""

import textwrap

import pytest

pytestmark = pytest.mark.slow
pytest.importorskip("triton")

HEAD = """
import torch, triton, triton.language as tl

@triton.jit
def _double(x, out, count):
    at = tl.program_id(0).to(tl.int64) * 64 + tl.arange(0, 64)
    tl.store(out + at, 2 * tl.load(x + at, at < count), at < count)

def doubled(x):
    out = torch.empty_like(x)
    _double[(triton.cdiv(x.numel(), 64),)](x, out, x.numel())
    return out

def operator(name, fake=torch.empty_like):
    @torch.library.custom_op(f"toy::{name}", mutates_args=())
    def made(x: torch.Tensor) -> torch.Tensor:
        return doubled(x)
    made.register_fake(lambda x: fake(x))
    return made

def in_place(name, mutates):
    @torch.library.custom_op(f"toy::{name}", mutates_args=mutates)
    def made(x: torch.Tensor) -> None:
        x.copy_(doubled(x))
    return made

right, narrow = operator("right"), operator("narrow", lambda x: torch.empty_like(x, dtype=torch.half))
flat = operator("flat", lambda x: x.new_empty(x.numel(), 1, 1))
declared, undeclared = in_place("declared", ["x"]), in_place("undeclared", [])

def on(stream, x, waits=True, is_awaited=True):
    mine = torch.cuda.current_stream()
    if waits:
        stream.wait_stream(mine)
    with torch.cuda.stream(stream):
        torch.cuda._sleep(0 if is_awaited else 20_000_000)
        out = doubled(x)
    if is_awaited:
        mine.wait_stream(stream)
    return out
"""
# The body of each op with its fault, and that of its twin. In the old release it is `return doubled(x)`.
FAULTS = {
    "compile": {
        "prints": ("print('called')\nreturn right(x)", "if not torch.compiler.is_compiling(): print('called')\nreturn right(x)"),
        "branches": ("return right(x) if x.isfinite().all() else x", "return torch.where(x.isfinite().all(), right(x), x)"),
        "fake_dtype": ("return narrow(x)", "return right(x)"),
        "fake_shape": ("return flat(x)", "return right(x) + 0"),
        "hidden_write": ("x = x.clone()\nundeclared(x)\nreturn x", "x = x.clone()\ndeclared(x)\nreturn x"),
        "other_path": ("return x * 3 if torch.compiler.is_compiling() else doubled(x)", "return x * 2 if torch.compiler.is_compiling() else doubled(x)"),
    },
    "graph": {
        "reads_a_number": ("x.sum().item()\nreturn doubled(x)", "x.sum()\nreturn doubled(x)"),
        "masks": ("x[x > 0]\nreturn doubled(x)", "torch.where(x > 0, x, 0)\nreturn doubled(x)"),
        "uploads": ("return x * torch.tensor(2.0, device=x.device)", "return x * torch.full((), 2.0, device=x.device)"),
        "escapes": ("return on(torch.cuda.default_stream(), x, False, torch.cuda.current_stream() == torch.cuda.default_stream())", "return on(torch.cuda.Stream(), x)"),
    },
    "stream": {
        "starts_early": ("return on(torch.cuda.Stream(), x, waits=False)", "return on(torch.cuda.Stream(), x)"),
        "default_stream": ("return on(torch.cuda.default_stream(), x, waits=False)", "return on(torch.cuda.default_stream(), x)"),
        "not_awaited": ("return on(torch.cuda.Stream(), x, is_awaited=False) + 0", "return on(torch.cuda.Stream(), x) + 0"),
    },
}  # fmt: skip
SUITE = """
from hypothesis import strategies
from harness import Binding, Floats, Op, lookup

binding = Binding("toy")
for name in {names}:
    globals()[name] = Op(name, strategies.just({{"x": Floats((4, 33), grad=False)}}), lambda x: 2 * x, dtypes=["float32"])

    def call(x, name=name):
        function = lookup(f"toy.{{name}}")
        return lambda: function(x.contiguous())

    binding.op(name)(call)
"""


def package(bodies):
    functions = (f"\ndef {name}(x):\n{textwrap.indent(body, '    ')}\n" for name, body in bodies.items())
    return HEAD + "".join(functions)


@pytest.mark.parametrize("mode", [pytest.param("compile", marks=pytest.mark.extended), "graph", "stream"])
def test_each_fault_is_a_regression_and_its_twin_is_not(cli, write, tmp_path, mode):
    bodies = {name: fault for name, (fault, _) in FAULTS[mode].items()}
    bodies |= {f"{name}_twin": twin for name, (_, twin) in FAULTS[mode].items()}
    files = {
        "old/toy/__init__.py": package(dict.fromkeys(bodies, "return doubled(x)")),
        "new/toy/__init__.py": package(bodies),
        "suite.py": SUITE.format(names=list(bodies)),
    }
    flags = ["--suite", "suite.py", "--modes", mode, "--cases", 1, "--no-causes", "--only", "numerics"]
    done = cli("gate", "old", "new", *flags, cwd=write(tmp_path, files))
    assert {each["op"] for each in done.found(status="regressed")} == set(FAULTS[mode]), done.out + done.err
    in_mode = {"compile": "torch.compile", "graph": "a CUDA graph", "stream": "a side stream"}[mode]
    checked = {each["op"] for each in done.found(status="same", input_class=in_mode)}
    assert checked >= {f"{name}_twin" for name in FAULTS[mode]}, done.out
