"""Optimizers: Adam and its kin over whole trajectories, and the choice between Adam's implementations."""
