"""A release's CUDA extensions in its own process: each is built and loaded when something first calls it.

`hooks` takes over the ways in which an extension is loaded, and hands out `stand_ins` for the `extension`.
`activity` tells which of its lines ran.
"""
