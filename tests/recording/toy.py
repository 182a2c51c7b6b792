"""A package and a program that use every kind of call and of argument."""

PACKAGE = """
import dataclasses, enum, functools, random, typing
import torch

class Mode(enum.Enum):
    PLAIN = 1
    HALVED = 2

@dataclasses.dataclass
class Options:
    scale: float
    mode: Mode

class Parts(typing.NamedTuple):
    total: torch.Tensor
    extra: dict

def _helper(x):
    return x * 1

def nested(pair, *, options, table, dtype, generator, rows=None, activation=None, last=torch.clone):
    noise = torch.rand(pair[0].shape, generator=generator)
    total = (_helper(pair[0]) + pair[1] + noise) * options.scale / options.mode.value
    return Parts(last(total).to(dtype), {"first": activation(table[0] * table["b"].weight)[rows], "none": None})

def is_shared(x, y, flat):
    return torch.tensor([x is y, x.data_ptr() == flat.data_ptr()]), x + y

def add_into(x, out):
    out.add_(x.detach())

def dropout(x):
    return x * (torch.rand(x.shape, generator=torch.Generator().manual_seed(random.randrange(999))) > 0.5)

def apply(function, x):
    return function(x)

def version():
    return 1

class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * _helper(ctx.saved_tensors[0]) * gradient

class Norm(torch.nn.Module):
    def __init__(self, width, eps=1e-5):
        super().__init__()
        self.eps = eps
        self.weight = torch.nn.Parameter(torch.ones(width))
        self.register_buffer("seen", torch.zeros(width))
        self.register_buffer("ramp", torch.linspace(1, 2, width), persistent=False)

    def forward(self, x):
        if self.training:
            self.seen += x.detach().flatten(0, -2).mean(0)
        return x * torch.rsqrt(Square.apply(x).mean(-1, keepdim=True) + self.eps) * self.weight * self.ramp

class Momentum(torch.optim.Optimizer):
    def __init__(self, params, lr=0.1, beta=0.9):
        super().__init__(params, {"lr": lr, "beta": beta})

    @torch.no_grad()
    def step(self, closure=None):
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            for p in group["params"]:
                if p.grad is not None:
                    moment = self.state[p].setdefault("moment", torch.zeros_like(p))
                    p -= group["lr"] * moment.mul_(group["beta"]).add_(p.grad)
        return loss
"""
SCRIPT = """
import copy, dataclasses, sys
import torch, toy

@dataclasses.dataclass
class Holder:
    weight: torch.Tensor

x = torch.randn(6, 8, requires_grad=True)
toy.nested(
    (x, torch.randn(8, 6).t()), options=toy.Options(2.0, toy.Mode.HALVED), table={0: x, "b": Holder(torch.randn(8))},
    dtype=torch.float32, generator=torch.Generator().manual_seed(3), rows=slice(0, 2), activation=torch.nn.functional.silu,
    last=torch.nn.LeakyReLU(0.3),
)
toy.is_shared(x, x, x.view(-1))
toy.add_into(x, torch.ones(6, 8))
toy.dropout(x)
toy.apply(lambda t: t + 1, x)
toy.version()
toy.Square.apply(x).sum().backward()

layer = copy.deepcopy(toy.Norm(8))
layer.eps = 0.5
optimizer = toy.Momentum(layer.parameters(), lr=0.5)
for step in range(int(sys.argv[1]) if sys.argv[1:] else 3):
    optimizer.zero_grad()
    optimizer.step(lambda: layer(torch.randn(4, 8)).square().mean().backward())
    optimizer.param_groups[0]["lr"] *= 0.9
layer.eval()(x)
"""
OPS = {f"toy.{name}" for name in ("nested", "is_shared", "add_into", "dropout", "Square", "Norm", "Momentum")}
