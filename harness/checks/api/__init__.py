"""Public names and signatures: `observed` imports them, `surface` reads them, and `diff` compares them."""
