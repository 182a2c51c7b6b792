# blksprs 1.10.2
# softmax, backward, gradient transposed: relative error 1.2 in both
import blksprs.ops
import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def test():
    actual = run()[0, 7, 3].item()
    expected = -0.16112829955796004  # A dense float64 reference gives this.
    assert abs(actual - expected) <= 3.1e-06, f"{actual} instead of {expected}"


def run():
    inputs = {
        'x': normal([1, 16, 16], seed=4040269974).to(torch.float32).to(DEVICE).requires_grad_(),
        'layout': torch.tensor([[[True]]], dtype=torch.bool).to(DEVICE),
    }
    result = blksprs.ops.softmax(inputs['x'], inputs['layout'], 16)
    upstream = [transposed(normal([1, 16, 16], seed=2037343302).to(torch.float32).to(DEVICE))]
    torch.autograd.backward([result], upstream)
    return inputs['x'].grad


def normal(shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def transposed(t, fill=0):
    return t.mT.contiguous().mT


if __name__ == "__main__":
    test()
    print("passed")
