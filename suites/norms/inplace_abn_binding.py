"""How inplace-abn spells its op. Its lower-level functions are private to its extension."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from harness import Binding, lookup

# 1.0.11 names its headers by a relative path, which ninja resolves from another folder.
binding = Binding(
    "inplace-abn",
    module="inplace_abn",
    build_requires=["setuptools_scm"],
    build_includes=["include"],
)


@binding.op("inplace_abn")
def inplace_abn(
    x: Tensor, running_mean: Tensor | None, running_var: Tensor | None, **options: Any
) -> Callable[[], Any]:
    function = lookup("inplace_abn.functions.inplace_abn")
    running = {"running_mean": running_mean, "running_var": running_var}

    def run() -> dict[str, Tensor | None]:
        result = function(x, **running, **options)
        # Before 1.1, the running statistics are returned too.
        return {"output": result[0] if isinstance(result, tuple) else result, **running}

    return run
