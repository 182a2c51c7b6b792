"""Positions: rotary embeddings."""
