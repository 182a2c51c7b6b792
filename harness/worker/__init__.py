"""A release runs in a worker process and nowhere else.

`process` is the main process's handle on a worker. `messages` and `outcome` are what passes between them,
and `wire` carries it. The other modules run in the worker.
"""
