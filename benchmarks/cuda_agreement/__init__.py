"""Whether CUDA kernels give the same results on the emulator as on a GPU."""
