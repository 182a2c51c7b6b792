"""Importing this puts the CPU device under the process's Triton kernels, and makes each fault an error."""

from harness.device import cards, faults
from harness.device.triton import driver


class Strict(faults.Monitor):
    def fault(self, fault):
        raise AssertionError(fault)


driver.install(cards.CARDS[cards.DEFAULT], Strict())
