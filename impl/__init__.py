"""Our own implementation of every op: Triton kernels on CUDA, vectorised torch elsewhere."""
