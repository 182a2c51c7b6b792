"""Optimizers: Adam and its variants over whole trajectories, and the choice of an implementation."""
