# blksprs 1.10.2
# repeat, backward, gradient transposed: relative error 1.4 (before: relative error 3.2e-08)
import blksprs.ops
import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def test():
    actual = run()[0, 12, 14].item()
    expected = 1.7106404900550842  # A dense float64 reference gives this.
    assert abs(actual - expected) <= 1.1e-05, f"{actual} instead of {expected}"


def run():
    inputs = {
        'x': normal([1, 16, 16], seed=402037200).to(torch.float32).to(DEVICE).requires_grad_(),
        'layout': torch.tensor([[[True]]], dtype=torch.bool).to(DEVICE),
    }
    result = blksprs.ops.repeat(inputs['x'], inputs['layout'], (2, 1, 1), 16)
    upstream = [transposed(normal([2, 16, 16], seed=1304285851).to(torch.float32).to(DEVICE))]
    torch.autograd.backward([result[0]], upstream)
    return inputs['x'].grad


def normal(shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def transposed(t, fill=0):
    return t.mT.contiguous().mT


if __name__ == "__main__":
    test()
    print("passed")
