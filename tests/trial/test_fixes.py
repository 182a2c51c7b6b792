"""`fixed` and "safe" have to be earned: a law excuses only the difference that it explains."""

import pytest

pytestmark = pytest.mark.slow

INIT = "toy/__init__.py"


@pytest.fixture
def gate(pull_request):
    def run(package, edits, calls, *flags, settings=""):
        new = package
        for before, after in edits.items():
            assert new.count(before) == 1
            new = new.replace(before, after)
        files = {INIT: package, "train.py": f"import torch, toy\n{calls}"}
        return pull_request(files, {INIT: new}, *flags, settings=f'scripts = ["train.py"]\n{settings}')

    return run


def ops(done, status):
    return {
        f["op"].removeprefix("toy.")
        for f in done.found(status=status, kind="numerics", input_class="ordinary")
    }


REDUCTIONS = """
import torch, triton, triton.language as tl

@triton.jit
def _reduce(x, out, n, B: tl.constexpr, KIND: tl.constexpr):
    at = tl.arange(0, B)
    row = x + tl.program_id(0).to(tl.int64) * n + at
    if KIND == 0:
        y = tl.sum(tl.where(at < n, tl.load(row), 0.0)) / n
    elif KIND == 1:
        y = tl.sum(tl.load(row, at < n)) * 0.5
    elif KIND == 2:
        y = tl.max(tl.load(row, mask=at < n))
    else:
        y = tl.min(tl.load(row + 0))
    tl.store(out + tl.program_id(0), y)

def _launch(x, kind):
    x = x.contiguous()
    out = x.new_empty(len(x))
    _reduce[(len(x),)](x, out, x.shape[1], triton.next_power_of_2(x.shape[1]), kind)
    return out

mean, half_sum, largest, least = (lambda x, kind=kind: _launch(x, kind) for kind in range(4))

def head(x):
    out = torch.empty_like(x)
    out[:-1] = x[:-1] * 2
    return out
"""


@pytest.mark.parametrize(
    ("regressed", "fixed"),
    [
        ({"mean", "half_sum", "head"}, set()),
        pytest.param(set(), {"largest", "least"}, marks=pytest.mark.extended),
    ],
)
def test_a_memory_fault_excuses_only_the_values_that_depend_on_it(gate, regressed, fixed):
    pytest.importorskip("triton")
    edits = {
        "tl.load(row), 0.0)) / n": "tl.load(row, at < n, 0.0), 0.0)) / B",
        "(row, at < n)) * 0.5": "(row, at < n, 0.0)) * 0.6",
        "mask=at < n": "mask=at < n, other=-float('inf')",
        "(row + 0)": "(row, at < n, float('inf'))",
        "out[:-1] = x[:-1] * 2": "out[:] = x * 3",
    }
    calls = "x = -torch.rand(8, 24, device='cuda')\n" + "\n".join(f"toy.{op}(x)" for op in sorted(regressed | fixed))  # fmt: skip
    done = gate(REDUCTIONS, edits, calls)
    assert (ops(done, "regressed"), ops(done, "fixed")) == (regressed, fixed)
    assert not {f["op"] for f in done.found(status="fixed")} & {"toy.mean", "toy.half_sum", "toy.head"}


OTHER_LAWS = """
import torch
def flat(x):
    return x.as_strided((x.numel(),), (1,)) * 2
def total(x):
    return sum(x.unbind(-1))
def inverse(x):
    return 1 / x
"""


def test_other_laws_excuse_no_more_than_they_explain(gate):
    edits = {
        "x.as_strided((x.numel(),), (1,)) * 2": "x.flatten() * 2.2",
        "sum(x.unbind(-1))": "(x.float().sum(-1) * 0.9).to(x.dtype)",
        "1 / x": "(2 / x).nan_to_num(0, 0, 0)",
    }
    calls = """
toy.flat(torch.randn(8, 6).t())
toy.total(torch.ones(4, 900, dtype=torch.bfloat16))
x = torch.rand(4, 8) + 1
x[0, 0] = 0
toy.inverse(x)
"""
    done = gate(OTHER_LAWS, edits, calls)
    assert (ops(done, "regressed"), ops(done, "fixed")) == ({"flat", "total", "inverse"}, set())


GRADIENTS = """
import torch

def _with_gradient(forward, backward):
    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return forward(x)

        @staticmethod
        def backward(ctx, gradient):
            return backward(gradient, *ctx.saved_tensors)

    return Function.apply

def stopped(x, y):
    return x * y.detach()
def partly_stopped(x):
    return x * x.sin().detach()
def without_grad(x):
    with torch.no_grad():
        scale = x.cos()
    return x * scale
def reversed_(x):
    return _with_gradient(lambda x: 2 * x, lambda g, x: -0.6 * g)(x)
def clipped(x):
    return _with_gradient(torch.clone, lambda g, x: g.clamp(-0.1, 0.1))(x)
def square(x):
    return _with_gradient(torch.square, lambda g, x: g * x)(x)
"""


@pytest.mark.extended
def test_a_gradient_that_differs_from_the_derivative_on_purpose_is_not_fixed_by_losing_that(gate):
    edits = {"y.detach()": "y", "sin().detach()": "sin()", "no_grad": "enable_grad", "-0.6 * g": "2 * g", "g.clamp(-0.1, 0.1)": "g", "g * x": "2 * g * x"}  # fmt: skip
    deliberate = {"partly_stopped", "without_grad", "reversed_", "clipped"}
    calls = "x, y = (torch.randn(4, 8, requires_grad=True) for _ in range(2))\ntoy.stopped(x, y).sum().backward()\n"
    calls += "\n".join(f"toy.{op}(x).sum().backward()" for op in sorted({*deliberate, "square"}))
    done = gate(GRADIENTS, edits, calls)
    assert (ops(done, "regressed"), ops(done, "fixed")) == ({*deliberate, "stopped"}, {"square"})


LEAVING = """
def through_data(x):
    return x * x.data.abs().mean()
def through_a_number(x):
    return x * x.square().mean().item()
def bounded(x):
    return _with_gradient(lambda x: 2 * x, lambda g, x: (2 * g).clamp(-0.2, 0.2))(x)
"""


def test_a_gradient_can_be_stopped_or_clipped_in_other_ways(gate):
    names = {"through_data", "through_a_number", "bounded"}
    calls = "".join(f"\ntoy.{op}(x).square().sum().backward()" for op in sorted(names))
    edits = {"x.data": "x", ".item()": "", ".clamp(-0.2, 0.2)": ""}
    done = gate(GRADIENTS + LEAVING, edits, "x = torch.randn(4, 8, requires_grad=True)" + calls)
    assert (ops(done, "regressed"), ops(done, "fixed")) == (names, set())


STATEFUL = """
_SEEN = set()
_SCALES = {}
def fussy(x):
    if (x.shape, x.dtype) in _SEEN:
        raise KeyError("a second call")
    _SEEN.add((x.shape, x.dtype))
    return x * 2
def cached(x):
    return x * _SCALES.setdefault(x.shape, x.shape[-1])
"""


def test_state_between_calls_raises_no_alarm_and_hides_no_fault(gate):
    edits = {"setdefault(x.shape,": "setdefault(x.dtype,"}
    done = gate(STATEFUL, edits, "toy.fussy(torch.randn(4, 8))\ntoy.cached(torch.randn(4, 8))", "--full")
    assert {(f["op"], f["status"]) for f in done.found() if f["status"] in ("fixed", "regressed")} == {("toy.cached", "regressed")}  # fmt: skip


PROGRAM = """
import torch
class _Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x
    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0]
def square(x):
    return _Square.apply(x)
def shift(x):
    return x + 1
def rate(step):
    return 0.1 * step
"""
X = "x = torch.randn(4, 8, requires_grad=True)\n"
ACCEPT = '[[tool.harness.accept]]\nfinding = "*"\nreason = "meant"'
ONCE = "        assert torch._C._current_graph_task_id() >= 0 and hasattr(torch, 'in_the_script')\n        return gradient *"


@pytest.mark.parametrize(
    ("package", "edits", "calls", "settings", "verdict"),
    [
        (PROGRAM, {"x + 1": "1 + x"}, "toy.shift(x).sum().backward()", "", "is safe for"),
        (PROGRAM, {"return gradient *": "return 2 * gradient *"}, "toy.square(x).sum().backward()", "", "changes the results of"),
        (PROGRAM, {"x + 1": "x + 2"}, "toy.shift(x)", ACCEPT, "changes the results of"),
        (PROGRAM.replace("        return gradient *", ONCE), {"x * x": "x.square()"}, "torch.in_the_script = 1\ntoy.square(x).sum().backward()", "", "is safe for"),
        (PROGRAM, {"x + 1": "1 + x"}, "toy.shift(x) * toy.rate(3)", "", "is safe for"),
        (PROGRAM + "1 / 0", {"1 / 0": ""}, "toy.shift(x)", "", "not known to be safe"),
        (PROGRAM + "BASE = 0.1\nRATE = BASE / 2", {"BASE = 0.1": "BASE = 0.2"}, "toy.shift(x) * toy.RATE", "", "not known to be safe"),
        (PROGRAM + "BASE = 0.1\nRATE = 3", {"BASE = 0.1": "BASE = 0.2"}, "toy.shift(x) * toy.RATE", "", "is safe for"),
    ],
    ids=["checked", "a fix", "an accepted change", "a backward pass that cannot be replayed", "a call without tensors", "a broken base", "a constant that changed", "one that did not"],
)  # fmt: skip
def test_safe_is_said_only_of_what_was_checked_and_is_the_same(
    gate, package, edits, calls, settings, verdict
):
    done = gate(package, edits, X + calls, settings=settings)
    assert verdict in done.words, done.out


def test_replay_judges_a_recorded_call_s_values(gate, cli, tmp_path):
    done = gate(PROGRAM, {"x + 1": "x + 2"}, X + "toy.shift(x)")
    arguments = ["replay", "--report", done.folder, "numerics.toy.shift.forward.ordinary"]
    assert [cli(*arguments, target, cwd=tmp_path).status for target in ("git:HEAD", ".")] == [0, 1]
