"""Public names and signatures: `surface` reads them from source, and `diff` compares them."""
