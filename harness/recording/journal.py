"""What a recorder writes as it goes, so that a program that crashes or is killed loses nothing."""

from pathlib import Path

import msgspec

from harness.recording.model import Call, Entry, Recording, Sample, Unrecorded, Use

_LENGTH_BYTES = 4


class Journal:
    def __init__(self, path: Path) -> None:
        self._file = path.open("ab", buffering=0)

    def append(self, entry: Entry) -> None:
        """A call replaces an earlier one of its number."""
        data = msgspec.msgpack.encode(entry)
        self._file.write(len(data).to_bytes(_LENGTH_BYTES) + data)


def read_into(recording: Recording, path: Path) -> None:
    data = memoryview(path.read_bytes())
    calls = {call.number: call for call in recording.calls}
    samples = {sample.digest: sample for sample in recording.samples}
    while len(data) > _LENGTH_BYTES:
        end = _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES])
        if end > len(data):
            break  # The program died while it wrote this entry.
        try:
            entry = msgspec.msgpack.decode(data[_LENGTH_BYTES:end], type=Call | Sample | Use | Unrecorded)
        except msgspec.ValidationError as error:
            entry = Unrecorded("a call", f"the format cannot hold it: {error}"[:300], "")
        data = data[end:]
        if isinstance(entry, Call):
            calls[entry.number] = entry
        elif isinstance(entry, Sample):
            samples[entry.digest] = entry
        elif isinstance(entry, Use):
            recording.uses.append(entry)
        else:
            recording.unrecorded.append(entry)
    recording.calls = list(calls.values())
    recording.samples = list(samples.values())
