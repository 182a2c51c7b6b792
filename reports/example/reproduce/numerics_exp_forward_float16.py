# blksprs 1.10.2
# exp, forward, float16: raises CompilationError: at 19:10: ValueError: Expected dtype ['fp32',
# 'fp64'] but got fp16 in both
import blksprs.ops.misc
import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def test():
    run()


def run():
    inputs = {
        'x': normal([1, 16, 16], seed=1841875273).to(torch.float16).to(DEVICE).requires_grad_(),
    }
    result = blksprs.ops.misc.exp(inputs['x'], 16)


def normal(shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


if __name__ == "__main__":
    test()
    print("passed")
