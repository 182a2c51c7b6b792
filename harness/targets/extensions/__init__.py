"""Builds a release's CUDA extensions, each only when something calls it.

Installing a release compiles nothing: `capture` leaves a `recipe` where each extension's binary would be. A
worker that needs the extension has `building` compile its `units` with NVIDIA's `toolkit`, and link them.
"""
