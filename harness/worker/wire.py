"""Messages between processes: JSON followed by raw tensor bytes. Nothing is ever pickled."""

import json
import socket
import struct
from collections.abc import Callable
from typing import Any

import torch

_LENGTH = struct.Struct("!Q")
Reader = Callable[[memoryview], int]


def send(channel: socket.socket, message: Any) -> None:
    channel.sendall(packed(message))


def receive(channel: socket.socket) -> Any:
    """The next message; `EOFError` if the other end has gone."""
    return unpacked(channel.recv_into)


def packed(message: Any) -> bytes:
    buffers: list[bytes] = []

    def describe(tensor: Any) -> dict[str, Any]:
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"cannot send a {type(tensor).__name__}")
        flat = torch.empty(tensor.numel(), dtype=tensor.dtype)
        flat.view(tensor.shape).copy_(tensor.detach())
        buffers.append(flat.view(torch.uint8).numpy().tobytes() if flat.numel() else b"")
        return {"$tensor": [str(tensor.dtype).removeprefix("torch."), list(tensor.shape)]}

    head = json.dumps(message, default=describe).encode()
    return b"".join([_LENGTH.pack(len(head)), head, *buffers])


def unpacked(read_into: Reader) -> Any:
    def revive(item: dict[str, Any]) -> Any:
        if "$tensor" not in item:
            return item
        name, shape = item["$tensor"]
        tensor = torch.empty(shape, dtype=getattr(torch, name))
        if tensor.numel():
            _fill(read_into, tensor.view(-1).view(torch.uint8).numpy().data)
        return tensor

    length = bytearray(_LENGTH.size)
    _fill(read_into, memoryview(length))
    head = bytearray(_LENGTH.unpack(length)[0])
    _fill(read_into, memoryview(head))
    return json.loads(head, object_hook=revive)


def _fill(read_into: Reader, buffer: memoryview) -> None:
    while len(buffer):
        if not (count := read_into(buffer)):
            raise EOFError
        buffer = buffer[count:]
