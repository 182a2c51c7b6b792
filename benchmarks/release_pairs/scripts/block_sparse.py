"""Block-sparse attention scores with blksprs."""

import blksprs as bs
import torch

layout = torch.tensor([[[1, 0], [1, 1]]], device="cuda", dtype=torch.bool)
dense = torch.randn(1, 32, 32, device="cuda", requires_grad=True)
sparse = bs.ops.to_sparse(dense, layout, 16)
transposed, flipped = bs.ops.transpose(sparse, layout, 16)
scores = bs.ops.matmul(sparse, layout, transposed, flipped, layout, 16)
bs.ops.to_dense(bs.ops.softmax(scores, layout, 16), layout, 16).square().mean().backward()
