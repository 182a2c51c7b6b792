"""Importing this puts the CPU device under the process's Triton kernels, and makes each fault an error."""

from harness.device import cards
from harness.device.triton import driver
from harness.device.triton.kernel import TritonMonitor


class Strict(TritonMonitor):
    def fault(self, fault):
        raise AssertionError(fault)


driver.install(cards.CARDS[cards.DEFAULT], Strict())
