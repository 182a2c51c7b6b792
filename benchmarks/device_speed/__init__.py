"""The speed of the CPU device beside other ways to run Triton kernels without a GPU."""
