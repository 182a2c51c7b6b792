# blksprs 1.10.2
# repeat, backward, gradient expanded: NaN or infinite values (before: relative error 1)
import blksprs.ops
import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def test():
    actual = run()[0, 0, 0].item()
    expected = -1.307804822921753  # A dense float64 reference gives this.
    assert abs(actual - expected) <= 1.1e-05, f"{actual} instead of {expected}"


def run():
    inputs = {
        'x': normal([1, 16, 16], seed=402037200).to(torch.float32).to(DEVICE).requires_grad_(),
        'layout': torch.tensor([[[True]]], dtype=torch.bool).to(DEVICE),
    }
    result = blksprs.ops.repeat(inputs['x'], inputs['layout'], (2, 1, 1), 16)
    upstream = [summed(normal([2, 16, 16], seed=1304285851).to(torch.float32).to(DEVICE))]
    torch.autograd.backward([result[0]], upstream)
    return inputs['x'].grad


def normal(shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def summed(t, fill=0):
    """One element, broadcast everywhere: the gradient that `.sum().backward()` sends."""
    return t.flatten()[0].clone().expand(t.shape)


if __name__ == "__main__":
    test()
    print("passed")
