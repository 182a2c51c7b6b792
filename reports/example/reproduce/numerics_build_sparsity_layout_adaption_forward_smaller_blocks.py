# blksprs 1.10.2
# build_sparsity_layout_adaption, forward, smaller blocks: gives [[[True, False], [False, False]]],
# expected [[[True, True], [True, True]]] in both
import blksprs.layouting
import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def test():
    actual = run()[0, 0, 1].item()
    expected = 1.0  # A dense float64 reference gives this.
    assert abs(actual - expected) <= 0, f"{actual} instead of {expected}"


def run():
    inputs = {
        'x': normal([1, 32, 32], seed=2546797718).to(torch.float32).to(DEVICE),
        'layout': torch.tensor([[[True]]], dtype=torch.bool).to(DEVICE),
    }
    result = blksprs.layouting.build_sparsity_layout_adaption(inputs['x'], inputs['layout'], 32, 16)
    return result


def normal(shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


if __name__ == "__main__":
    test()
    print("passed")
