"""One folder per op family: its ops, their oracles, and one binding per package."""
