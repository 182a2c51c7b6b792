"""A recording's file: a line that names the format, a checksum, and MessagePack."""

import json
import math
import re
import zlib
from pathlib import Path
from typing import Any

import msgspec
import torch

from harness.cases import samples
from harness.cases.case import decode, encode, specs
from harness.common.errors import UsageError
from harness.common.files import read_bytes
from harness.recording import activations, model
from harness.recording.model import DETAILS, KIND, Call, Node, Recording, Sample
from harness.suite.op import Args
from harness.suite.tensors import Recorded

VERSION = 1
MOST_BYTES = 256 * 2**20
MOST_CALLS = 20_000
MOST_DEPTH = 24
MOST_VALUES = 20_000
"""In the arguments of one call."""
MOST_RANK = 8
_MOST_ELEMENTS = 2**40
_HEADER = re.compile(rb"kernel-harness recording (\d{1,9})\n")
_DETAILS: dict[str, Any] = {
    Node.DTYPE: model.Name | None,
    Node.DEVICE: bool,
    Node.GENERATOR: int,
    Node.SLICE: None,
    Node.MAPPING: None,
    Node.ENUM: model.DottedName,
    Node.FUNCTION: model.DottedName,
    Node.ACTIVATION: model.Name,
    Node.RECORD: model.Record,
    Node.OBJECT: model.Object,
    Node.ALIAS: model.Alias,
}


def to_bytes(recording: Recording) -> bytes:
    body = msgspec.msgpack.encode(recording)
    return b"kernel-harness recording %d\n" % VERSION + zlib.crc32(body).to_bytes(4) + body


def load(path: Path, checked: bool = True) -> Recording:
    """`checked` is for any file that this run did not write."""
    data = read_bytes(path, MOST_BYTES) if checked else path.read_bytes()
    header = _HEADER.match(data)
    if header is None:
        raise UsageError(
            f"{path} is not a kernel-harness recording. Give a file that `harness record` wrote."
        )
    if int(header[1]) > VERSION:
        raise UsageError(
            f"{path} has format {int(header[1])}, and this version reads up to {VERSION}. "
            "Upgrade kernel-harness."
        )
    checksum = data[header.end() : header.end() + 4]
    body = memoryview(data)[header.end() + 4 :]
    if zlib.crc32(body).to_bytes(4) != checksum:
        raise UsageError(f"{path} was cut short or changed. Record it again, or copy it as a binary file.")
    try:
        recording = msgspec.msgpack.decode(body, type=Recording)
        if checked:
            _check(recording)
    except (
        msgspec.MsgspecError,
        ArithmeticError,
        LookupError,
        RecursionError,
        TypeError,
        ValueError,
    ) as error:
        raise UsageError(f"{path} is damaged: {str(error)[:200]}. Record it again.") from None
    return recording


def args_of(call: Call) -> Args:
    return decode(json.loads(call.args))


def as_text(args: Args) -> str:
    return json.dumps(encode(args))


def dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"{name!r} is no dtype of this torch")
    return dtype


def _check(recording: Recording) -> None:
    """Whatever is wrong with it shows here, and not later as a release's fault."""
    if len(recording.calls) > MOST_CALLS:
        raise ValueError(f"it holds more than {MOST_CALLS} calls")
    by_digest = {sample.digest: sample for sample in recording.samples}
    for sample in recording.samples:
        if math.prod(sample.shape) * dtype_named(sample.dtype).itemsize != len(sample.content):
            raise ValueError("a tensor's shape does not match its content")
        if samples.digest_of(sample.dtype, sample.shape, sample.content) != sample.digest:
            raise ValueError("a tensor does not match its digest")
    is_optimizer: dict[str, bool] = {}
    for call in recording.calls:
        args = args_of(call)
        check_arguments(args, by_digest)
        steps = model.invocation_of(args).is_optimizer
        if is_optimizer.setdefault(call.op, steps) != steps:
            raise ValueError("an op is an optimizer in only some of its calls")


def check_arguments(args: Args, by_digest: dict[str, Sample]) -> None:
    invocation = model.invocation_of(args)
    if not {*invocation.positional, *(["self"] if invocation.method else [])} <= args.keys():
        raise ValueError("a call lacks an argument")
    if invocation.is_optimizer:
        steps = msgspec.convert(args["steps"], list[dict[str, Any]])
        if not steps or not all(step.keys() >= {"gradients", "options"} for step in steps):
            raise ValueError("an optimizer lacks its steps")
    if not set(invocation.upstream.values()) <= by_digest.keys():
        raise ValueError("a gradient's values are missing")
    if _count_values(args, 0) > MOST_VALUES:
        raise ValueError(f"a call holds more than {MOST_VALUES} values")
    for spec in specs(args).values():
        if not isinstance(spec, Recorded):
            raise ValueError("a tensor has no recorded values")
        msgspec.convert(vars(spec), type(spec))
        dtype_named(spec.dtype or invocation.dtype)
        sample = by_digest.get(spec.sample)
        if sample is None or len(sample.shape) != len(spec.shape) or (0 in sample.shape) != (0 in spec.shape):
            raise ValueError("a tensor's values are missing")
        if len(spec.shape) > MOST_RANK or math.prod(spec.shape) > _MOST_ELEMENTS:
            raise ValueError("a tensor is past the limits of size")
        dimensions = [dimension for dimension, _ in spec.strides or ()]
        gaps = [spec.offset, *(gap for _, gap in spec.strides or ())]
        is_order = len(set(dimensions)) == len(dimensions) and set(dimensions) <= set(range(len(spec.shape)))
        if not is_order or not all(0 <= gap <= samples.WIDEST_GAP for gap in gaps):
            raise ValueError("a tensor's strides do not fit it")


def _count_values(value: Any, depth: int) -> int:
    if depth > MOST_DEPTH:
        raise ValueError(f"a call's arguments are nested past {MOST_DEPTH} levels")
    if isinstance(value, dict):
        if KIND in value:
            msgspec.convert(value[DETAILS], _DETAILS[value[KIND]])
            if value[KIND] == Node.ACTIVATION:
                activations.named(value[DETAILS])
        value = list(value.values())
    if isinstance(value, list | tuple):
        return 1 + sum(_count_values(item, depth + 1) for item in value)
    return 1
