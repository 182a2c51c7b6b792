"""Runs torch's operators on meta tensors, which have shapes and no values."""

import contextlib
import sys
import types
from collections.abc import Iterator

import torch

_DYNAMO = "torch._dynamo"


@contextlib.contextmanager
def without_importing_dynamo() -> Iterator[None]:
    """A meta kernel that is written in Python imports Dynamo, only to ask not to be traced by it.

    That takes seconds in each worker, and brings in modules that a release may have forgotten to import.
    """
    if _DYNAMO in sys.modules:
        yield
        return
    stand_in = types.ModuleType(_DYNAMO)
    vars(stand_in)["disable"] = lambda function, *_, **__: function
    sys.modules[_DYNAMO] = stand_in
    vars(torch)["_dynamo"] = stand_in
    try:
        yield
    finally:
        del sys.modules[_DYNAMO]
        del vars(torch)["_dynamo"]
