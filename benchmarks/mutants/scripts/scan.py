"""A gated recurrence with accelerated-scan, as a model's layer would call it."""

import torch
from accelerated_scan.scalar import scan

gates = torch.rand(2, 4, 32, device="cuda", requires_grad=True)
tokens = torch.randn(2, 4, 32, device="cuda", requires_grad=True)
scan(gates, tokens).square().mean().backward()
