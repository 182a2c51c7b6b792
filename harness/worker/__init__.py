"""A release runs in a worker process and nowhere else.

`process` is the main process's handle on a worker; `wire` and `outcome` are what passes between
them. The other modules run in the worker.
"""
