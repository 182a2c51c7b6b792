"""Finds out which of the tensors that a call was given it wrote to."""

from dataclasses import dataclass

import torch

from harness.model.states import Fault
from harness.worker.guards import storage_bytes
from harness.worker.outcome import PassResult


@dataclass(frozen=True)
class Given:
    """A tensor that the release was handed."""

    key: str
    """As an op's `overwrites` names it."""
    name: str
    tensor: torch.Tensor
    may_change: bool


class Snapshot:
    """Storages on one device, end to end, so that one comparison shows that none has changed."""

    def __init__(self, given: list[Given]) -> None:
        self._given = given
        self._sizes = [each.tensor.untyped_storage().nbytes() for each in given]
        self._before = self._contents()

    def note_writes(self, result: PassResult) -> None:
        if not torch.equal(self._contents(), self._before):
            for each, before in zip(self._given, self._before.split(self._sizes), strict=True):
                _note_writes(each, before, result)

    def _contents(self) -> torch.Tensor:
        return torch.cat([storage_bytes(each.tensor) for each in self._given])


def snapshots_of(given: list[Given]) -> list[Snapshot]:
    devices = dict.fromkeys(each.tensor.device for each in given)
    return [Snapshot([each for each in given if each.tensor.device == device]) for device in devices]


def _note_writes(given: Given, before: torch.Tensor, result: PassResult) -> None:
    tensor = given.tensor
    now = storage_bytes(tensor)
    if now.shape != before.shape or torch.equal(now, before):
        return
    changed = (now != before).view(-1, tensor.element_size()).any(1)
    inside = torch.zeros_like(changed)
    inside.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).fill_(True)
    if bool((changed & ~inside).any()):
        result.faults.setdefault(Fault.WRITES_OUTSIDE, f"between the elements of {given.name}")
    if bool((changed & inside).any()):
        result.overwritten.append(given.key)
        if not given.may_change:
            result.faults.setdefault(Fault.OVERWRITES, given.name)
