"""The CUDA runtime that an extension is linked to on the emulated GPU.

The linker gives each CUDA function that the extension uses a stub, which `forward.cpp` sends to `calls`.
`runtime` and `cublas` answer there, and any other function is refused by name. `torch_cuda.cpp` stands in for
torch's own CUDA libraries, and `include` for the headers of NVIDIA's that torch's headers name.
"""
