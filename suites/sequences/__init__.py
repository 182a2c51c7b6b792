"""Ops along a sequence: causal convolution, linear attention, the gated delta rule and softmax attention."""
