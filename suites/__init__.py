"""One folder per op family: its ops, their oracles, and one binding per package."""

FAMILIES = ("blocksparse", "norms", "optim", "prefill", "losses", "activations", "positions", "sequences")
"""A new family goes last: where two have an op of one name, the bare name means the earlier one's.

Its bindings spell `family.name`, so that a user who already has an op of that name keeps it apart.
"""
