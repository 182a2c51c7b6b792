"""A small regression, fitted with each of four of pytorch-optimizer's optimizers."""

import torch
from pytorch_optimizer import AdaBelief, AdamP, Lamb, Lion

inputs, targets = torch.randn(16, 8), torch.randn(16, 4)
for kind in (AdaBelief, AdamP, Lamb, Lion):
    model = torch.nn.Linear(8, 4)
    optimizer = kind(model.parameters(), lr=0.01, weight_decay=0.01)
    for _ in range(10):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
