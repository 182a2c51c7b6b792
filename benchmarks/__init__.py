"""Measurements of the harness and of impl, each beside its peers."""
