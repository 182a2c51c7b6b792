"""Runs kernels on a GPU and on the CPU device from the same memory, and compares what they leave."""
