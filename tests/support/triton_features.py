"""What only some of the supported versions of Triton have."""

import pytest
from packaging.version import Version


def skip_without_block_pointers(kernel_source):
    triton = pytest.importorskip("triton")
    if "make_block_ptr" in kernel_source and Version(triton.__version__).release >= (3, 9):
        pytest.skip("Triton 3.9 removed block pointers")
