"""Messages between processes: JSON followed by raw tensor bytes. Nothing is ever pickled."""

import json
import socket
import struct
from typing import Any

import torch

_LENGTH = struct.Struct("!Q")


def send(channel: socket.socket, message: Any) -> None:
    buffers: list[bytes] = []

    def describe(tensor: Any) -> dict[str, Any]:
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"cannot send a {type(tensor).__name__}")
        flat = torch.empty(tensor.numel(), dtype=tensor.dtype)
        flat.view(tensor.shape).copy_(tensor.detach())
        buffers.append(flat.view(torch.uint8).numpy().tobytes() if flat.numel() else b"")
        return {"$tensor": [str(tensor.dtype).removeprefix("torch."), list(tensor.shape)]}

    head = json.dumps(message, default=describe).encode()
    channel.sendall(b"".join([_LENGTH.pack(len(head)), head, *buffers]))


def receive(channel: socket.socket) -> Any:
    """The next message; `EOFError` if the other end has gone."""

    def revive(item: dict[str, Any]) -> Any:
        if "$tensor" not in item:
            return item
        name, shape = item["$tensor"]
        tensor = torch.empty(shape, dtype=getattr(torch, name))
        if tensor.numel():
            _fill(channel, tensor.view(-1).view(torch.uint8).numpy().data)
        return tensor

    length = bytearray(_LENGTH.size)
    _fill(channel, memoryview(length))
    head = bytearray(_LENGTH.unpack(length)[0])
    _fill(channel, memoryview(head))
    return json.loads(head, object_hook=revive)


def _fill(channel: socket.socket, buffer: memoryview) -> None:
    while len(buffer):
        if not (count := channel.recv_into(buffer)):
            raise EOFError
        buffer = buffer[count:]
