"""Changes to the C++ of a CUDA extension: which statements changed, what shows that they ran, and what they reach."""
