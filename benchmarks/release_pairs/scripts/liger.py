"""A decoder layer's worth of liger-kernel, called as its README shows."""

import torch
from liger_kernel.ops.geglu import LigerGELUMulFunction
from liger_kernel.ops.swiglu import LigerSiLUMulFunction
from liger_kernel.transformers import (
    LigerCrossEntropyLoss,
    LigerLayerNorm,
    LigerRMSNorm,
    liger_rotary_pos_emb,
)

x = torch.randn(2, 8, 32, device="cuda", requires_grad=True)
hidden = LigerRMSNorm(32).cuda()(x)
angles = torch.randn(1, 8, 8, device="cuda").repeat(1, 1, 2)
q, k = (each.view(2, 8, 2, 16).transpose(1, 2) for each in (hidden * 2, hidden + 1))
q, k = liger_rotary_pos_emb(q, k, angles.cos(), angles.sin())
hidden = LigerLayerNorm(32, bias=True).cuda()((q + k).transpose(1, 2).reshape(2, 8, 32))
hidden = LigerSiLUMulFunction.apply(hidden * 2, hidden + 1) + LigerGELUMulFunction.apply(
    hidden * 2, hidden + 1
)
LigerCrossEntropyLoss()(hidden.flatten(0, 1) * 1, torch.randint(32, (16,), device="cuda")).backward()
