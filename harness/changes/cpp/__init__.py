"""Changes to the C++ of a CUDA extension: its statements, what shows that they ran, and what they reach."""
