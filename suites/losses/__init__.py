"""Losses: cross entropy, alone and fused with its projection, and the KL and Jensen-Shannon divergences."""
