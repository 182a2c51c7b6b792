"""One folder per op family: its ops, their oracles, and one binding per package.

No two ops have the same name, so an op whose usual name is taken is declared as `family.name`.
"""
