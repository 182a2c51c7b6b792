"""These checks need a process of their own, since the device replaces Triton's driver and `torch.cuda`.

pytest tests/on_device/check_*.py
"""

import pytest

from harness.device.faults import Monitor


class Collector(Monitor):
    def __init__(self):
        self.faults = []

    def fault(self, fault):
        self.faults.append(fault)


@pytest.fixture(scope="session")
def device():
    from harness.device import cards, driver
    from harness.device.cuda import runtime

    collector = Collector()
    driver.install(cards.CARDS["sm_90"], collector)
    return collector, runtime.install(cards.CARDS["sm_90"], collector, poisons=True)


@pytest.fixture(autouse=True)
def faults(device):
    """Takes the faults that were reported so far. A check fails if it leaves any."""
    collector, mode = device

    def take():
        found, collector.faults = collector.faults, []
        return found

    with mode.active():
        yield take
    assert take() == []
