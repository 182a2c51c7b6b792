"""The fused step. Importing these modules needs Triton, so the optimizers do it on first use."""
