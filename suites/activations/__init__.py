"""Activations: the gated units SwiGLU and GeGLU, and dense softmax."""
