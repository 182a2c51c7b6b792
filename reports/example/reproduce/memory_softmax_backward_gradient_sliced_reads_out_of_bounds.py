# blksprs 1.10.2
# softmax, backward, gradient sliced: reads out of bounds, and its result depends on that in both
import blksprs.ops
import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def test():
    run(fill=None)
    torch.testing.assert_close(run(fill=1000), run(fill=-7), msg="it reads outside its inputs")


def run(fill):
    inputs = {
        'x': padded(normal([1, 16, 16], seed=4040269974).to(torch.float32).to(DEVICE), fill).requires_grad_(),
        'layout': torch.tensor([[[True]]], dtype=torch.bool).to(DEVICE),
    }
    result = blksprs.ops.softmax(inputs['x'], inputs['layout'], 16)
    upstream = [padded(sliced(normal([1, 16, 16], seed=2037343302).to(torch.float32).to(DEVICE), fill or 0), fill)]
    torch.autograd.backward([result], upstream)
    return [inputs['x'].grad]


def normal(shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def padded(t, fill):
    """The same strides, with `fill` all around, so that a stray read finds it and a stray write spoils it."""
    if fill is None:
        return t
    size = t.untyped_storage().nbytes() // t.element_size()
    margin = max(t.numel(), 1024) // 128 * 128 + 128
    whole = t.new_full((size + 2 * margin,), fill)
    whole[margin:-margin] = t.as_strided([size], [1], 0)
    return whole.as_strided(t.shape, t.stride(), margin + t.storage_offset())


def sliced(t, fill=0):
    """Every second element of wider rows."""
    return t.new_full((*t.shape[:-1], 2 * t.shape[-1] + 1), fill)[..., :-1:2].copy_(t)


if __name__ == "__main__":
    test()
    print("passed")
