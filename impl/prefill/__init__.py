"""Chunked prefill with images: one cursor into the image embeddings for each row of the batch."""

from impl.prefill.boundaries import plan_boundaries
from impl.prefill.driver import Chunk, Step, chunked_prefill
from impl.prefill.merge import first_cursor, merge_image_embeddings

__all__ = ["Chunk", "Step", "chunked_prefill", "first_cursor", "merge_image_embeddings", "plan_boundaries"]
