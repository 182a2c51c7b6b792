"""Where two runs of a script part, and when they do not."""

import pytest

pytestmark = pytest.mark.slow

CACHE = """
    class Cache:
        def __init__(self):
            self._rows, self._at = torch.zeros(16, 8), 0
        def append(self, k):
            self._rows[self._at:self._at + len(k)] = k
            self._at += len(k)
        def total(self):
            return self._rows.sum(0)
"""
SGD = """
    class Sgd(torch.optim.Optimizer):
        def __init__(self, params):
            super().__init__(params, {})
            self.count = 0
        @torch.no_grad()
        def step(self):
            self.count += 1
            for p in self.param_groups[0]["params"]:
                p -= 0.1 * min(self.count / 10, 1.0) * p.grad
"""
STEPS = """
    w = torch.nn.Parameter(torch.randn(4, 8)); optimizer = toy.Sgd([w])
    while True:
        w.grad = torch.randn(4, 8); optimizer.step()
"""
CUBE = """
    class _Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x ** 3
        @staticmethod
        def backward(ctx, g):
            return 3 * g * ctx.saved_tensors[0] ** 2
    def cube(x):
        return _Cube.apply(x)
"""
PENALTY = """
    x = torch.randn(64, requires_grad=True)
    (g,) = torch.autograd.grad((toy.cube(x) + x * x).sum(), x, create_graph=True)
    g.square().sum().backward()
"""
TWICE = "def twice(x):\n    return x + x\n"
IN_A_LOADER = """
    class Data(torch.utils.data.Dataset):
        def __len__(self): return 4
        def __getitem__(self, i): return toy.twice(torch.randn(40) + i)
    if __name__ == "__main__":
        for batch in torch.utils.data.DataLoader(Data(), num_workers=1, multiprocessing_context="{}"):
            pass
"""
LAYER = """
    class Dense(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.randn(32, 32) * 0.02)
        def forward(self, x):
            return x @ self.weight
"""
QUANTISED = """
    class Packed(torch.Tensor):
        def __new__(cls, steps, scale):
            return cls._make_wrapper_subclass(cls, steps.shape, dtype=torch.bfloat16)
        def __init__(self, steps, scale):
            self.steps, self.scale = steps, scale
        @classmethod
        def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
            return operator(*((a.steps * a.scale).bfloat16() if isinstance(a, cls) else a for a in args))
    def pack(model):
        weight = model._parameters.pop("weight").detach().float()
        scale = weight.abs().amax(1, keepdim=True) / 127
        model.register_buffer("weight", Packed((weight / scale).round().char(), scale))
"""
QUANTISING = "m = torch.nn.Linear(64, 64).bfloat16()\ntoy.pack(m)\nm(torch.randn(4, 64).bfloat16())"
FAULTS = {
    "scales in a narrower dtype": (QUANTISED, {".char(), scale)": ".char(), scale.bfloat16())"}, QUANTISING, "toy.pack", "forward", "train.py:3"),
    "state across calls": (CACHE, {"_at += len": "_at = len"}, "c = toy.Cache()\nfor _ in range(3): c.append(torch.randn(2, 8))\nc.total()", "toy.Cache.total", "forward", "train.py:4"),
    "a warm-up that never ends": (SGD, {"min(self.count / 10, 1.0)": "self.count / 10"}, STEPS, "toy.Sgd", "forward", "train.py:5"),
    "a running mean": ("class Mean(torch.nn.Module):\n    _mean = None\n    def forward(self, x):\n        self._mean = 0.9 * (x if self._mean is None else self._mean) + 0.1 * x\n        return self._mean", {"0.9 *": "0.1 *", "0.1 * x": "0.9 * x"}, "mean = toy.Mean()\nfor _ in range(3): mean(torch.randn(64))", "toy.Mean", "forward", "train.py:3"),
    "the package's own switch": ("MODE = []\ndef fuse():\n    MODE.append(1)\ndef f(x):\n    return x * 2 if MODE else x + x", {"x * 2": "x * 4"}, "toy.fuse()\ntoy.f(torch.randn(8))", "toy.f", "forward", "train.py:3"),
    "NaNs in the last row": ("def total(x):\n    return x.nansum(-1)", {"nansum": "sum"}, "x = torch.randn(64, 1024)\nx[-1, -8:] = torch.nan\ntoy.total(x)", "toy.total", "forward", "train.py:4"),
    "an environment variable": ("import os\ndef f(x):\n    return x * 2 if os.environ.get('FUSED') else x + x", {"x * 2": "x * 3"}, "import os; os.environ['FUSED'] = '1'\ntoy.f(torch.randn(8))", "toy.f", "forward", "train.py:3"),
    "one that is read at import": ("import os\nFUSED = os.environ.get('FUSED')\ndef f(x):\n    return x * 2 if FUSED else x + x", {"x * 2": "x * 3"}, "import os; os.environ['FUSED'] = '1'\nimport toy\ntoy.f(torch.randn(8))", "toy.f", "forward", "train.py:4"),
    "one element of a million": (TWICE, {"return x + x": "y = x + x; y[-1, -1] = 9; return y"}, "toy.twice(torch.randn(1000, 1000).bfloat16())", "toy.twice", "forward", "train.py:2"),
    "a gradient": (CUBE, {"3 * g": "3.06 * g"}, "toy.cube(torch.randn(64, 64).bfloat16().requires_grad_()).sum().backward()", "toy.cube", "backward", "train.py:2"),
    "a second-order gradient": (CUBE, {"saved_tensors[0]": "saved_tensors[0].detach()"}, PENALTY, "train.py", "results", "train.py"),
    "a result that is now its input": ("def copy(x):\n    return x.clone()", {".clone()": ""}, "x = torch.randn(8)\ny = toy.copy(x)\ny += 1\nprint(x.sum().item())", "toy.copy", "forward", "train.py:3"),
    "a result that is no longer a view": ("def row(x):\n    return x[0]", {"[0]": "[0].clone()"}, "x = torch.randn(2, 8)\ntoy.row(x).zero_()\nprint(x)", "toy.row", "forward", "train.py:3"),
    "a buffer that is handed out twice": ("OUT = torch.zeros(8)\ndef f(x):\n    return x * 2", {"x * 2": "torch.mul(x, 2, out=OUT)"}, "kept = [toy.f(torch.randn(8)) for _ in range(3)]", "toy.f", "forward", "train.py:2"),
    "initial weights": (LAYER, {"0.02": "0.025"}, "layer = toy.Dense()\nlayer(torch.randn(4, 32))", "toy.Dense", "constructor", "train.py:2"),
    "a model's changed forward": ("def patch(m):\n    m.forward = lambda x: x @ m.weight.T + m.bias", {" + m.bias": ""}, "m = torch.nn.Linear(8, 8)\ntoy.patch(m)\nm(torch.randn(4, 8))", "train.py", "results", "train.py:4"),
    "a call inside one that takes the model": ("def _loss(y):\n    return y.square().mean(0)\ndef run(model, x):\n    return _loss(model(x))", {"mean": "sum"}, "toy.run(torch.nn.Linear(8, 40), torch.randn(4, 8))", "toy._loss", "forward", "train.py:2"),
    "a forked worker": (TWICE, {"x + x": "x * 2.1"}, IN_A_LOADER.format("fork"), "toy.twice", "forward", "train.py:5"),
    "a spawned worker": (TWICE, {"x + x": "x * 2.1"}, IN_A_LOADER.format("spawn"), "toy.twice", "forward", "train.py:5"),
    "a constant": ("RATE = 0.5", {"0.5": "0.6"}, "print((torch.rand(9) * toy.RATE).sum().item())", "train.py", "results", "train.py:2"),
    "an error that the script catches": (TWICE, {"return x + x": "raise ValueError"}, "try: toy.twice(torch.ones(2))\nexcept ValueError: pass", "toy.twice", "forward", "train.py:2"),
    "a result that cannot be viewed": ("def swap(x):\n    return x.T.contiguous()", {".contiguous()": ""}, "y = toy.swap(torch.ones(2, 3))\ny.view(-1)", "train.py", "ending", "train.py:3"),
    "a saved result that is overwritten": (CUBE, {"ctx.save_for_backward(x)\n        return x ** 3": "ctx.save_for_backward(x, y := x ** 3)\n        return y"}, "y = toy.cube(torch.ones(2, requires_grad=True))\ny += 1\ny.sum().backward()", "train.py", "ending", "train.py:4"),
    "a named tuple that lost its names": ("def stats(x):\n    return x.max(0)", {"x.max(0)": "tuple(x.max(0))"}, "toy.stats(torch.ones(2)).values", "train.py", "ending", "train.py:2"),
    "a call that raises": (TWICE, {"return x + x": "raise KeyError(1)"}, "toy.twice(torch.ones(2))", "toy.twice", "ending", "train.py:2"),
    "a crash": (TWICE, {"return x + x": "import os; os.abort()"}, "toy.twice(torch.ones(2))", "train.py", "ending", "train.py"),
}  # fmt: skip


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_found_where_it_begins(compared, name):
    package, edits, script, *expected = FAULTS[name]
    findings, _ = compared(package, edits, script, steps=14)
    assert [(f.status, f.op, f.aspect, f.place) for f in findings] == [("regressed", *expected)], findings


def test_a_script_without_an_end_is_stopped_and_the_step_is_named(compared):
    (finding,), run = compared(SGD, {"min(self.count / 10, 1.0)": "self.count / 10"}, STEPS, steps=14)
    assert (finding.step, run.steps, run.was_stopped) == (11, 14, True)


def test_what_follows_from_a_fault_is_not_blamed_and_another_fault_is(compared):
    package = TWICE + "def half(x):\n    return x / 2\ndef negated(x):\n    return -x"
    script = "toy.half(toy.twice(torch.randn(64)))\ntoy.negated(torch.randn(64))"
    findings, _ = compared(package, {"x + x": "x * 3", "-x": "x"}, script)
    assert [finding.op for finding in findings] == ["toy.twice", "toy.negated"]


HARMLESS = {
    "another layout inside a subclass": (QUANTISED, {".char(), scale)": ".char().neg(), -scale.double())"}, QUANTISING),
    "a sum that cancels": ("def total(x):\n    return x.sum()", {"x.sum()": "x.flip(0).cumsum(0)[-1]"}, "x = torch.randn(4096)\nprint(toy.total(x - x.mean()).item())"),
    "a tight assertion": (TWICE, {"x + x": "x * 3 - x"}, "x = torch.randn(99)\nassert (toy.twice(x) - 2 * x).abs().max() < 1e-6\nprint(toy.twice(x + 1))"),
    "an import that draws numbers": (TWICE, {"def twice": "TABLE = torch.randn(9)\ndef twice"}, "toy.twice(torch.randn(64))"),
    "tensors that have no values": (TWICE, {"x + x": "2 * x"}, "x = torch.randn(3, 3)\ntorch.autograd.functional.jacobian(toy.twice, x, vectorize=True)\ntorch.vmap(torch.func.grad(lambda v: toy.twice(v).sum()))(x)\nfor each in (x.to('meta'), x.to_sparse(), x[:0], list(range(99)), x.numpy(), 2**99, 'a'): toy.twice(each)"),
    "a copy that nothing needs": ("def copy(x):\n    return x.clone()", {".clone()": ""}, "print(toy.copy(torch.randn(8)))"),
    "weights that are loaded anyway": (LAYER, {" * 0.02": ""}, "layer = toy.Dense()\nlayer.load_state_dict({'weight': torch.eye(32)})\nprint(layer(torch.ones(32)))"),
    "an output from torch.empty": ("def fill(x, out):\n    out[:4] = x * 2", {"out[:4] = x * 2": "junk = [torch.randn(999) for _ in range(9)]; out[:4] = x + x"}, "toy.fill(torch.ones(4), torch.empty(999))\nout = torch.empty(999)\ntoy.fill(torch.ones(4), out)"),
    "a second-order gradient by plain torch": (CUBE, {"_Cube.apply(x)": "x * x * x"}, PENALTY),
    "rounding in what the package gave the script": ("def scaler():\n    return lambda x: x / 3", {"x / 3": "x * (1 / 3)"}, "x = toy.scaler()(torch.randn(999))\nprint((x - x.mean()).sum().item())"),
}  # fmt: skip


@pytest.mark.parametrize("name", HARMLESS)
def test_a_harmless_change_is_the_same(compared, name):
    findings, run = compared(*HARMLESS[name])
    assert ([finding.status for finding in findings], run.limit) == (["same"], ""), findings


def test_the_same_bits_take_one_run_on_each_side(compared):
    _, run = compared(TWICE, {"x + x": "2 * x"}, "import random\ntoy.twice(torch.randn(8) * random.random())")
    assert (run.runs, run.calls, run.limit) == (2, 1, "")


def test_other_random_numbers_change_the_results_and_are_no_regression(compared):
    edits = {"torch.randn(32, 32)": "torch.randn(32, 32).T"}
    findings, _ = compared(LAYER, edits, "print(toy.Dense()(torch.randn(4, 32)))")
    assert [(f.status, f.op) for f in findings] == [("changed", "toy.Dense")]


@pytest.mark.parametrize("source", ["time.time_ns() % 10**7", "numpy.random.default_rng().random()"])
@pytest.mark.parametrize(("edit", "expected"), [("-1 * x", "same"), ("x", "regressed")])
def test_a_script_that_does_not_repeat_itself_is_compared_where_it_does(compared, source, edit, expected):
    package = TWICE + "def negated(x):\n    return -x"
    script = (
        f"import numpy, time\nprint(toy.twice(torch.randn(64) * ({source})))\ntoy.negated(torch.randn(64))"
    )
    findings, run = compared(package, {"-x": edit}, script)
    assert [finding.status for finding in findings] == [expected]
    assert "does not repeat itself from train.py:3" in run.limit
