"""Runs a user's script or a package's own tests in a worker, and records their calls."""
