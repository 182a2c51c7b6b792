"""The API that suites are written with, along with `harness.strategies`.

Every other name is private, but for those of `harness.debug`. Importing it loads neither torch nor
Hypothesis, so that `harness report` starts quickly.

PYTEST_DONT_REWRITE, since `harness run -m pytest` has imported it before pytest starts.
"""

from harness.suite.binding import Binding, Defaulted, Unsupported, lookup
from harness.suite.op import Args, Deep, Op, Workload
from harness.suite.tensors import Data, Floats, Ints

__all__ = [
    "Args",
    "Binding",
    "Data",
    "Deep",
    "Defaulted",
    "Floats",
    "Ints",
    "Op",
    "Unsupported",
    "Workload",
    "lookup",
]
__version__ = "0.2.0"
