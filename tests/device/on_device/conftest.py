"""These checks need a process of their own, since the device replaces Triton's driver and `torch.cuda`.

test_checks.py starts it, and reports each check as a test. To debug one, run it here directly:

    pytest tests/device/on_device/check_faults.py -k NAME
"""

import pytest

from harness.device.ptx.launch import CudaMonitor
from harness.device.triton.kernel import TritonMonitor


class Collector(TritonMonitor, CudaMonitor):
    def __init__(self):
        self.faults = []

    def fault(self, fault):
        self.faults.append(fault)


@pytest.fixture(scope="session")
def device():
    from harness.device import cards, installing
    from harness.device.backend import library
    from harness.device.triton import driver
    from harness.targets import cache

    collector = Collector()
    driver.install(cards.CARDS["sm_90"], collector)
    installing.install(cards.CARDS["sm_90"], collector, cache.devices()).set_fresh(
        library.FreshMemory.TRACEABLE_NANS
    )
    return collector


@pytest.fixture(autouse=True)
def faults(device):
    """Takes the faults that were reported so far. A check fails if it leaves any."""

    def take():
        found, device.faults = device.faults, []
        return found

    yield take
    assert take() == []
