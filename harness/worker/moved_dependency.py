"""Tells from a failed import that another library is to blame, and how to pin the right version of it."""

import importlib.metadata
import sys
from types import ModuleType


def advice_on(error: BaseException, module: str) -> str:
    """A sentence to add to the error, or nothing. `module` is the release's own."""
    owner = getattr(error, "obj", None)
    name = getattr(error, "name", None) if isinstance(error, ImportError) else None
    name = name or (owner.__name__ if isinstance(owner, ModuleType) else "")
    top = name.partition(".")[0]
    if not top or top == module.partition(".")[0] or top in sys.stdlib_module_names:
        return ""
    distributions = importlib.metadata.packages_distributions().get(top)
    if not distributions:
        if isinstance(error, ModuleNotFoundError) and name == top:
            return ". The release does not declare it: pass its package to --old-with and --new-with"
        return ""
    package = distributions[0]
    version = importlib.metadata.version(package)
    return (
        f". It was written for another {package} than {version}. "
        f"Pin one for that side, as in --old-with '{package}<{version.partition('+')[0]}' or --new-with"
    )
