"""Puts the checks together: one comparison, or a series of them."""
