"""The modules and functions of `liger_kernel.transformers`, which is what liger-kernel's users call.

Up to 0.5.5 that folder's `__init__` imports transformers, which most of those releases do not declare. The
layers need only torch, so each one's file is loaded by itself.
"""

import importlib
import importlib.util
import sys
from pathlib import Path
from typing import Any

from harness import Unsupported


def liger_layer(file: str, name: str) -> Any:
    alias = f"liger_kernel_layer_{file}"
    if alias not in sys.modules:
        (package,) = importlib.import_module("liger_kernel").__path__
        path = Path(package, "transformers", f"{file}.py")
        spec = importlib.util.spec_from_file_location(alias, path)
        if not (path.exists() and spec and spec.loader):
            raise Unsupported(f"it has no liger_kernel.transformers.{file}")
        sys.modules[alias] = importlib.util.module_from_spec(spec)  # Its dataclasses look for it there.
        try:
            spec.loader.exec_module(sys.modules[alias])
        except Exception:
            del sys.modules[alias]
            raise
    if not hasattr(sys.modules[alias], name):
        raise Unsupported(f"it has no liger_kernel.transformers.{file}.{name}")
    return getattr(sys.modules[alias], name)
