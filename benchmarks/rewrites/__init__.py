"""Correct rewrites of common ops, none of which may raise an alarm."""
