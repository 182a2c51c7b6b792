"""Times `impl` beside its peers and the floor of the card."""
