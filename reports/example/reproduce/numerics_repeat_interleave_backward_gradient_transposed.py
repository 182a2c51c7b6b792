# blksprs 1.10.2
# repeat_interleave, backward, gradient transposed: relative error 1.2 (before: relative error
# 4.7e-08)
import blksprs.ops
import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def test():
    actual = run()[0, 10, 5].item()
    expected = 2.800097107887268  # A dense float64 reference gives this.
    assert abs(actual - expected) <= 1.4e-05, f"{actual} instead of {expected}"


def run():
    inputs = {
        'x': normal([1, 16, 16], seed=2222552153).to(torch.float32).to(DEVICE).requires_grad_(),
        'layout': torch.tensor([[[True]]], dtype=torch.bool).to(DEVICE),
    }
    result = blksprs.ops.repeat_interleave(inputs['x'], inputs['layout'], 2, 16)
    upstream = [transposed(normal([2, 16, 16], seed=1559816585).to(torch.float32).to(DEVICE))]
    torch.autograd.backward([result[0]], upstream)
    return inputs['x'].grad


def normal(shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def transposed(t, fill=0):
    return t.mT.contiguous().mT


if __name__ == "__main__":
    test()
    print("passed")
